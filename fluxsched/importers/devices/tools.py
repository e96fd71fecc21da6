"""Runs vendors' tools."""

import shutil
import subprocess

from fluxsched.formats.errors import FluxschedError, quoted

TIMEOUT = 60


def run_tool(command: list[str], absent: tuple[str, ...]) -> str:
    """Its output; empty where it is not installed, or says in an `absent` way that it has no GPUs."""
    if not shutil.which(command[0]):
        return ""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as fault:
        raise FluxschedError(f"cannot run {command[0]}: {fault}; check the GPU driver") from None
    output = done.stdout.decode(errors="replace")
    said = (output + done.stderr.decode(errors="replace")).strip()
    if any(words in said.lower() for words in absent):
        return ""
    if done.returncode:
        raise FluxschedError(f"{command[0]} failed with status {done.returncode}: {quoted(said, 200)}")
    return output

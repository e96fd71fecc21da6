"""Runs vendors' tools."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

from fluxsched.formats.errors import FluxschedError, quoted

TIMEOUT = 15.0


class ToolFailed(FluxschedError):
    pass


def run_tool(tool: str, *arguments: str) -> str:
    """Its output; empty where it is not installed."""
    if not shutil.which(tool):
        return ""
    try:
        process = subprocess.Popen(
            [tool, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
            encoding="utf-8",
            errors="replace",
        )
        output, errors = process.communicate(timeout=TIMEOUT)
    except OSError as fault:
        raise ToolFailed(f"cannot run {tool}: {fault.strerror}") from None
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver, it cannot die
            process.communicate(timeout=1)
        raise ToolFailed(f"{tool} gave no answer in {TIMEOUT:g} s: check the GPU driver") from None
    if process.returncode:
        said = quoted((output + errors).strip(), 200)
        raise ToolFailed(f"{tool} failed with status {process.returncode}: {said}")
    return output

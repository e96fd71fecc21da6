"""Brings back a daemon of the start-up task's that was killed. Flux restarts no subprocess by itself.

A shell in a session of its own waits on a pipe from the daemon. A daemon that stops writes a line to it.
If the pipe closes without one, the shell runs this module, which has the broker start the daemon again.
"""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fluxsched.fluxion.broker import Refusal, open_broker
from fluxsched.formats.errors import FluxschedError

LABEL = "fluxsched"  # for `flux sproc`

_PAUSE = 0.25  # seconds; the broker frees the label once it has reaped the daemon
_TRIES = 40


@contextmanager
def revived_if_killed(uri: str) -> Iterator[None]:
    revive = [sys.executable, "-P", "-m", __name__, uri, *sys.orig_argv]
    watcher = subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line || exec "$@"', "fluxsched-watcher", *revive],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # `flux sproc kill` signals the daemon's whole group
    )
    try:
        yield
    finally:
        watcher.communicate(b"stopped\n")


async def _revive(uri: str, *command: str) -> None:
    broker = await open_broker(uri)
    process = {"cmdline": command, "cwd": "/", "label": LABEL, "env": dict(os.environ)}
    for _ in range(_TRIES):
        await asyncio.sleep(_PAUSE)
        with suppress(Refusal):
            await broker.ask("rexec.exec", {"cmd": process | {"opts": {}, "channels": []}, "flags": 0})
            return


if __name__ == "__main__":
    with suppress(FluxschedError):  # the instance has gone too
        asyncio.run(_revive(*sys.argv[1:]))

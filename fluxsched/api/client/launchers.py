"""Finds this host in a daemon's inventory, and starts the user's launcher for it on demand."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from fluxsched.api.schema.messages import Resources
from fluxsched.api.transport.locations import state_home
from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.hostlist import expand_hostlist

_RESTARTING = "while {}; [ $? = 137 ]; do sleep 0.1; done &"  # in the background, and again after SIGKILL


def find_host(resources: Resources, named: str | None, remote: bool) -> str:
    """A daemon on this host that has only one node means this one, whatever it calls it."""
    listed = ",".join(resources.inventory.execution.nodelist) if resources.inventory else ""
    hosts, own = expand_hostlist(listed), named or os.uname().nodename
    if own in hosts:
        return own
    if not named:
        short = own.partition(".")[0].lower()
        alike = [host for host in hosts if host.partition(".")[0].lower() == short]
        if len(alike) == 1:
            return alike[0]
        if len(hosts) == 1 and not remote:
            return hosts[0]
    raise FluxschedError(
        f"this host, {quoted(own)}, is none of the daemon's nodes {quoted(listed)}: "
        "run the command on one of them, or say which one this is with --host"
    )


class Post(Struct, frozen=True):
    """A daemon and a host, for which a user has one launcher."""

    address: str  # an absolute state directory, or an endpoint
    host: str
    key: str | None = None
    server_key: str | None = None
    insecure: bool = False
    owner: int | None = None  # of a local daemon. Whoever else listens there is not obeyed

    @property
    def folder(self) -> Path:
        """It has the launcher's lock and log, and the results that the daemon has yet to hear."""
        name = hashlib.sha256(os.fsencode(f"{os.uname().nodename} {self.address} {self.host}")).hexdigest()[
            :16
        ]
        with suppress(OSError):
            if "://" not in self.address and os.stat(self.address).st_uid == os.getuid():
                return Path(self.address, "launchers", name)
        return state_home() / "fluxsched-launchers" / name

    @property
    def is_gone(self) -> bool:
        return "://" not in self.address and not os.path.exists(self.address)

    @property
    def command(self) -> list[str]:
        flags = {
            "--connect" if "://" in self.address else "--state-dir": self.address,
            "--host": self.host,
            "--owner": None if self.owner is None else str(self.owner),
            "--key": self.key,
            "--server-key": self.server_key,
        }
        given = [f"{flag}={value}" for flag, value in flags.items() if value] + ["--insecure"] * self.insecure
        return [sys.executable, "-m", "fluxsched", "launcher", *given]

    def open(self, name: str, flags: int = 0) -> int:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            return os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | flags, 0o600)
        except OSError as fault:
            raise FluxschedError(f"the launcher cannot use {self.folder}: {fault.strerror}") from None


def try_lock(fd: int, patience: float = 0.0) -> bool:
    deadline = time.monotonic() + patience
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)


def summon(post: Post, patience: float = 0.0) -> None:
    """Call it once the work is on disk. A launcher that is leaving looks last at the time of `wanted`."""
    with open(post.open("wanted"), "wb") as wanted:
        os.utime(wanted.fileno(), (time.time(),) * 2)  # the kernel's own stamp lags
    with open(post.open("lock"), "wb") as lock:
        if not try_lock(lock.fileno(), patience):
            return
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FLUXSCHED_")}
        script = _RESTARTING.format(shlex.join([*post.command, f"--on-demand={lock.fileno()}"]))
        with open(post.open("log", os.O_APPEND), "wb") as log:
            subprocess.run(
                ["/bin/sh", "-s", "fluxsched-restarter"], input=os.fsencode(script), stdout=log, stderr=log,
                cwd="/", env=environment, pass_fds=[lock.fileno()], start_new_session=True,
            )  # fmt: skip

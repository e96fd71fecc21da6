"""Finds this host in the inventory, and starts the command on what a lease holds of it."""

import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress

from fluxsched.api.client.async_client import AsyncClient
from fluxsched.api.client.lease import LeaseView
from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.hostlist import expand_hostlist
from fluxsched.importers.discovery import cpus_of_cores, job_environment
from fluxsched.runner.order import NOT_EXECUTABLE, NOT_FOUND, Order
from fluxsched.runner.processes import die_with_parent


class CannotExecute(FluxschedError):
    def __init__(self, program: str, fault: OSError) -> None:
        missing = isinstance(fault, FileNotFoundError)
        check = (
            "the interpreter on its #! line" if missing and shutil.which(program) else "its path and its mode"
        )
        super().__init__(f"cannot run {quoted(program)}: {fault.strerror}; check {check}")
        self.code = NOT_FOUND if missing else NOT_EXECUTABLE


async def find_host(client: AsyncClient, order: Order) -> str:
    """A daemon on this host that has only one node means this one, whatever it calls it."""
    inventory = (await client.resources()).inventory
    listed = ",".join(inventory.execution.nodelist) if inventory else ""
    hosts, own = expand_hostlist(listed), order.host or os.uname().nodename
    if own in hosts:
        return own
    if not order.host:
        short = own.partition(".")[0].lower()
        alike = [host for host in hosts if host.partition(".")[0].lower() == short]
        if len(alike) == 1:
            return alike[0]
        if len(hosts) == 1 and not (order.address or "").startswith("tcp://"):
            return hosts[0]
    raise FluxschedError(
        f"this host, {quoted(own)}, is none of the daemon's nodes {quoted(listed)}: "
        "run the command on one of them, or say which one this is with --host"
    )


def _plain_script(program: str) -> str | None:
    """The path of a text file with no #! line, which shells and `env` hand to sh."""
    with suppress(OSError), open(path := shutil.which(program) or program, "rb") as file:
        return None if b"\0" in file.read(256) else path
    return None


def launch(order: Order, lease: LeaseView, group: int, mask: Iterable[int]) -> int:
    """Start the command in the process group `group`, with this signal mask. Returns its pid."""
    assert lease.R
    (cores,) = lease.cores.values()
    environment = os.environ | job_environment(lease.R, os.environ, order.warn, lease.id)
    environment["FLUXSCHED_JOB_ID"] = str(lease.id)
    environment.pop("FLUXSCHED_RESUMING", None)
    if lease.job.resuming:
        environment["FLUXSCHED_RESUMING"] = "1"

    def prepare() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
        try:
            return subprocess.Popen(
                command, env=environment, close_fds=False, process_group=group, preexec_fn=prepare
            )
        except OSError as fault:
            if fault.errno == errno.ENOEXEC and (path := _plain_script(command[0])):
                return start(["/bin/sh", path, *command[1:]])
            raise CannotExecute(command[0], fault) from None

    own_cpus = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cpus_of_cores(cores))  # which the command inherits
    except (FluxschedError, OSError) as fault:
        order.warn(f"the command is not bound to its cores ({fault}): compare with `fluxsched discover`")
    try:
        child = start(order.command)
    finally:
        os.sched_setaffinity(0, own_cpus)
    child.returncode = 0  # the keeper reaps all children itself, so Popen must not
    return child.pid

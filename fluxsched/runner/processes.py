"""This process's descendants, from Linux's /proc. As their subreaper it loses none, in any session."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fluxsched.formats.errors import FluxschedError
from fluxsched.runner.order import SIGNALLED

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STILL = frozenset("TtZX")  # stopped, traced or dead
_libc = ctypes.CDLL(None)


class Process(NamedTuple):
    pid: int
    state: str
    parent: int
    group: int


def _prctl(option: int, value: int) -> bool:
    return hasattr(_libc, "prctl") and _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) == 0


def adopt_orphans() -> None:
    if not _prctl(_PR_SET_CHILD_SUBREAPER, 1) or read_process(os.getpid()) is None:
        raise FluxschedError("`fluxsched run` needs Linux and its /proc; elsewhere use `fluxsched submit`")


@contextmanager
def not_adopting() -> Iterator[None]:
    _prctl(_PR_SET_CHILD_SUBREAPER, 0)
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def read_process(pid: int, folder: str = "/proc") -> Process | None:
    with suppress(OSError, ValueError), open(f"{folder}/{pid}/stat", "rb", buffering=0) as file:
        state, parent, group, _ = file.read().rpartition(b") ")[2].split(b" ", 3)
        return Process(pid, state.decode(), int(parent), int(group))
    return None


def _read_all(folder: str) -> list[Process]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [found for name in names if name.isdigit() and (found := read_process(int(name), folder))]


def descendants(but: Container[int] = ()) -> list[Process]:
    """Parents come before their children. `but` leaves out some, with their own descendants."""
    own = os.getpid()
    return families(lambda process: process.parent == own, but)


def families(is_head: Callable[[Process], bool], but: Container[int] = ()) -> list[Process]:
    """Some processes, and then their descendants."""
    found: list[Process] = []
    children: dict[int, list[Process]] = {}
    for process in _read_all("/proc"):
        if process.pid not in but:
            (found if is_head(process) else children.setdefault(process.parent, [])).append(process)
    for process in found:
        found += children.pop(process.pid, ())
    return found


def send(processes: Iterable[Process], signum: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signum)


def exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return SIGNALLED - code if code < 0 else code


def reap() -> tuple[dict[int, int], bool]:
    """The wait statuses of the children that have ended, and whether any is left."""
    ended: dict[int, int] = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = found[1]
    except ChildProcessError:
        return ended, False
    return ended, True


def kill_all(but: Container[int] = ()) -> None:
    """Returns when they have gone."""
    while reap()[1] and (left := descendants(but)):
        send(left, signal.SIGKILL)
        time.sleep(0.01)


class Stopper:
    """Stops all descendants. Some may fork meanwhile, so it looks until two looks in a row agree."""

    def __init__(self) -> None:
        self._stopped: set[int] | None = None
        self._signalled: set[int] = set()

    def step(self) -> bool:
        """Whether every thread of every process has stopped."""
        processes = descendants()
        stopped_child = {each.parent for each in processes if each.state == "T"}
        moving = [each for each in processes if not self._is_still(each, each.pid in stopped_child)]
        send(moving, signal.SIGSTOP)
        self._signalled = {each.pid for each in processes}
        before, self._stopped = self._stopped, None if moving else self._signalled
        return not moving and before == self._stopped

    def _is_still(self, process: Process, has_stopped_child: bool) -> bool:
        states = {thread.state for thread in _read_all(f"/proc/{process.pid}/task")}
        if has_stopped_child and process.pid in self._signalled:
            states.discard("D")  # in vfork, it cannot stop until that child goes on
        return states <= _STILL

"""Signals a job's processes without killing those that a program needs while it acts on the signal.

A trainer cannot save its state once its data loaders are dead, or the `tee` that it prints through.
"""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf

from fluxsched.runner.processes import Process, descendants, send

_SHELLS = frozenset(("sh", "ash", "bash", "dash", "fish", "ksh", "zsh"))
_DRAIN = 5.0  # seconds for the rest of a pipeline to end by itself, once the program has


def _handles(pid: int, signum: int) -> bool:
    """Whether it is a program with a handler. A shell is none, since its traps wait for its children."""
    with suppress(OSError, ValueError), open(f"/proc/{pid}/status", "rb") as file:
        caught = int(file.read().partition(b"\nSigCgt:")[2].partition(b"\n")[0], 16)
        return bool(caught >> signum - 1 & 1) and not _is_shell(pid)
    return False


def _is_shell(pid: int) -> bool:
    return os.path.basename(os.readlink(f"/proc/{pid}/exe")).removesuffix(" (deleted)") in _SHELLS


def _pipes(pid: int) -> tuple[set[int], set[int]]:
    """The pipes and FIFOs that it reads, and those that it writes."""
    read: set[int] = set()
    written: set[int] = set()
    with suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with suppress(OSError):
                if stat.S_ISFIFO((target := entry.stat()).st_mode):
                    mode = entry.stat(follow_symlinks=False).st_mode
                    (written if mode & stat.S_IWUSR else read).add(target.st_ino)
    return read, written


def _with_descendants(pids: Iterable[int], processes: list[Process]) -> set[int]:
    found = set(pids)
    for process in processes:  # parents come first
        if process.parent in found:
            found.add(process.pid)
    return found


def _pipelines(programs: set[int], processes: list[Process]) -> set[int]:
    """Whatever their output flows to, and whatever their input comes from."""
    pipes = {process.pid: _pipes(process.pid) for process in processes}
    partners: set[int] = set()
    for near, far in ((1, 0), (0, 1)):
        reached, front = set(programs), programs
        while front:
            ends = {pipe for pid in front for pipe in pipes[pid][near]}
            front = {pid for pid in pipes.keys() - reached if ends & pipes[pid][far]}
            reached |= front
        partners |= reached - programs
    return _with_descendants(partners, processes)


class SparingSignal:
    """The first `step` sends it. Those that it spares get it at a later one, when they are not needed."""

    def __init__(self, signum: int, spare_workers: bool = True) -> None:
        self._signum, self._spare_workers = signum, spare_workers
        self._spared: set[int] | None = None
        self._piped_until: dict[int, float] = {}

    def step(self) -> float:
        """Returns when the next step is due, if no process ends before."""
        if self._spared is not None and not self._spared:
            return inf
        processes, now = descendants(), time.time()
        programs = {each.pid for each in processes if _handles(each.pid, self._signum)}
        workers = _with_descendants(programs, processes) - programs
        piped = (_pipelines(programs, processes) if programs else set()) - programs - workers
        self._piped_until |= dict.fromkeys(piped, inf)
        for pid in self._piped_until.keys() - piped:
            self._piped_until[pid] = min(self._piped_until[pid], now + _DRAIN)
        needed = {pid for pid, until in self._piped_until.items() if until > now}
        needed |= workers if self._spare_workers else set()
        due = [each for each in processes if self._spared is None or each.pid in self._spared]
        send((each for each in due if each.pid not in needed), self._signum)
        self._spared = {each.pid for each in due} & needed
        return min((self._piped_until.get(pid, inf) for pid in self._spared), default=inf)

"""The process that the user started: it forks the keeper, passes signals to it, and exits as it does."""

import asyncio
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from fluxsched.formats.errors import FluxschedError
from fluxsched.runner import processes
from fluxsched.runner.keeper import FROM_TERMINAL, Keeper
from fluxsched.runner.order import FAILED, SIGNALLED, Order
from fluxsched.runner.programs import CannotExecute, check_program
from fluxsched.runner.supervisor import ENDING_SIGNALS

_PASSED_ON = (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGCONT)
_SI_KERNEL = 0x80


def run_job(order: Order) -> int:
    """The exit code. It forks, so call it before any thread is started."""
    order = replace(order, warn=_harmless(order.warn), inform=_harmless(order.inform))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit codes are lost
    return _reporting(order, lambda: _detach(order) if order.detach else _front(order, lambda job_id: None))


def _harmless(say: Callable[[object], None]) -> Callable[[object], None]:
    """A closed terminal or a full disk must not end the job."""

    def attempt(text: object) -> None:
        with suppress(OSError):
            say(text)

    return attempt


def _reporting(order: Order, work: Callable[[], int]) -> int:
    try:
        return work()
    except FluxschedError as fault:
        order.warn(fault)
        return fault.code if isinstance(fault, CannotExecute) else FAILED


def _fork(order: Order, work: Callable[[], int]) -> int:
    if pid := os.fork():
        return pid
    code = FAILED
    try:
        code = _reporting(order, work)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(code)


def _front(
    order: Order, on_submitted: Callable[[int], None], on_forked: Callable[[], None] = lambda: None
) -> int:
    check_program(order.command[0])
    processes.adopt_orphans()
    strangers = {each.pid for each in processes.descendants()}  # from a shell that exec'd this
    awaited = [each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN] + [signal.SIGCHLD]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    front, group = os.getpid(), os.getpgrp()
    reading, writing = os.pipe()

    def keep() -> int:
        os.close(writing)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU, signal.SIGTSTP])
        os.setpgid(0, 0)
        processes.adopt_orphans()
        return asyncio.run(Keeper(order, front, group, reading, mask).run(on_submitted))

    keeper = _fork(order, keep)
    os.close(reading)
    on_forked()
    typed_interrupt = False
    while not (ended := os.waitpid(keeper, os.WNOHANG))[0]:
        info = signal.sigwaitinfo(awaited)
        typed = info.si_code == _SI_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT)
        typed_interrupt |= typed and info.si_signo == signal.SIGINT
        if info.si_signo != signal.SIGCHLD:
            with suppress(BrokenPipeError):
                os.write(writing, bytes([info.si_signo | FROM_TERMINAL * typed]))
    if os.WIFSIGNALED(ended[1]):
        processes.kill_all(but=strangers)
        order.warn("the process that held the job was killed, and so the command was too")
    code = processes.exit_code(ended[1])
    if typed_interrupt and code == SIGNALLED + signal.SIGINT:  # only so does a shell's loop stop too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
    return code


def _open_log(path: Path) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY, 0o666)
    except OSError as fault:
        raise FluxschedError(f"cannot write the log {path}: {fault.strerror}; give another --log") from None


def _redirect(output: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)


def _detach(order: Order) -> int:
    """Returns once the job is submitted. Until then errors go to the terminal."""
    reading, writing = os.pipe()

    def on_submitted(job_id: int) -> None:
        path = order.log or Path(f"fluxsched-{job_id}.log")
        log = _open_log(path)
        order.inform(f"job {job_id} writes to {path}")
        _redirect(log)
        with suppress(BrokenPipeError):
            os.write(writing, b"%d\n" % job_id)

    def on_forked() -> None:
        os.close(writing)
        _redirect(os.open(os.devnull, os.O_WRONLY))

    def in_background() -> int:
        os.setsid()
        return _front(order, on_submitted, on_forked)

    front = _fork(order, in_background)
    os.close(writing)
    try:
        if job_id := os.read(reading, 64):
            sys.stdout.write(job_id.decode())
            return 0
    except KeyboardInterrupt:
        os.kill(front, signal.SIGTERM)
        raise
    return processes.exit_code(os.waitpid(front, 0)[1])

"""Keeps the command's processes as the job's record says that they should be.

It acts on the record, not on events, so it misses nothing while the daemon restarts.
"""

import os
import signal
import time
from collections.abc import Callable
from math import inf
from typing import Literal

from fluxsched.api.schema.messages import FINISHED, Exit, Job
from fluxsched.runner import processes
from fluxsched.runner.order import FAILED, SIGNALLED, TIMED_OUT, Conduct
from fluxsched.runner.processes import Stopper, descendants, send
from fluxsched.runner.sparing import SparingSignal

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_GRACE = 10.0  # from SIGTERM to SIGKILL, where the daemon sets no deadline
_MARGIN = 1.0  # the processes must be gone before the daemon takes their resources
_SOON, _WHILE_PAUSED = 0.01, 1.0


class Supervisor:
    def __init__(
        self, order: Conduct, front: int, launch: Callable[[], int], confirm: Callable[[Job], None]
    ) -> None:
        self.exit_code: int | None = None  # set once it is over and no process is left
        self._order, self._front, self._launch, self._confirm = order, front, launch, confirm
        self._pid = 0  # the command's, from its start until its last process has gone
        self._t_start: float | None = None  # tells one grant from the next
        self.exit: Exit | None = None  # the command's own
        self._stopper: Stopper | None = None
        self._heeded = ""  # the notice whose signal has been sent
        self._signal: SparingSignal | None = None
        self._margin = _MARGIN
        self._kill_at = inf
        self.interrupt = 0  # the user's last signal of those that end a command
        self._said = ""

    @property
    def heeded(self) -> Literal["", "end", "hibernate"]:
        """The notice that the command was told of."""
        return "hibernate" if self._heeded == "hibernate" else "end" if self._heeded else ""

    def pass_on(self, signum: int, from_terminal: bool) -> None:
        """A signal to the front. One from the terminal has reached the command already."""
        if signum == signal.SIGCONT:
            if not self._stopper:
                self._go_on()
            return
        if signum not in ENDING_SIGNALS:
            SparingSignal(signum).step()
        else:
            if not from_terminal:
                send(descendants(), signum)
            self.interrupt = signum
            if self._stopper:  # it could not act on the signal, and must not run long on lent cores
                self._kill_at = min(self._kill_at, time.time() + _GRACE)
                self._go_on()

    def abort(self) -> None:
        self.interrupt, self._kill_at = signal.SIGKILL, 0.0

    def step(self, job: Job) -> float:
        """Returns the most seconds until the next step. Any change of the job or the processes needs one."""
        if self._pid:
            ended, any_left = processes.reap()
            if (status := ended.get(self._pid)) is not None:
                self.exit = Exit(processes.exit_code(status), os.WTERMSIG(status) * os.WIFSIGNALED(status))
            if any_left:
                return self._supervise(job)
            self._pid, self._stopper, self._kill_at = 0, None, inf
            hibernated = self._heeded == "hibernate" or (self._heeded == "requeued" and job.resuming)
            if not hibernated or self.interrupt or self._order.once:
                self._finish(job, self.exit.code if self.exit else 0)
                return 0
        self._await_turn(job)
        return inf

    def _say(self, text: str) -> None:
        if text != self._said:
            self._order.inform(text)
        self._said = text

    def _finish(self, job: Job, code: int) -> None:
        if self._heeded in ("end", "ended"):
            how = job.note or "it was cancelled"
            self._order.warn(f"job {job.id} {'was denied' if job.state == 'denied' else 'has ended'}: {how}")
            code = TIMED_OUT if job.cause == "timeout" else code or SIGNALLED + signal.SIGTERM
        elif code and self._order.detach:  # nobody else gets the code
            self._order.warn(f"job {job.id} failed with exit code {code}")
        self.exit_code = code

    def _await_turn(self, job: Job) -> None:
        if self.interrupt:
            self.exit_code = SIGNALLED + self.interrupt
        elif job.state in FINISHED or (job.notice and job.notice.action == "end"):
            self._heeded = "ended"
            self._finish(job, FAILED)
        elif job.state == "pending":
            if job.reason_pending and not self._said.startswith(waits := f"job {job.id} waits"):
                self._say(f"{waits}: {job.reason_pending}")
        elif job.state in ("pausing", "resuming"):
            self._confirm(job)
        elif job.state == "running":
            if self._said:
                self._say(f"job {job.id} starts{' again' * job.resuming}")
            self._t_start, self.exit, self._heeded = job.t_start, None, ""
            self._pid = self._launch()

    def _supervise(self, job: Job) -> float:
        now, kill_at, look_at = time.time(), inf, inf
        if job.R is None or job.t_start != self._t_start:  # its resources may be another's already
            self._heeded, kill_at = "ended" if job.state in FINISHED else "requeued", now
        elif job.notice:
            look_at = self._heed_notice(job, now)
            kill_at = job.notice.deadline - self._margin
        elif self.exit:
            self._mind_leftovers(job, now)
        if (kill_at := min(kill_at, self._kill_at)) <= now:
            send(descendants(), signal.SIGKILL)
            return _SOON
        if kill_at < inf:
            return max(0.0, min(kill_at, look_at) - now)
        if job.state in ("pausing", "paused"):
            return self._pause(job)
        if self._stopper:
            self._say(f"job {job.id} goes on")
            self._go_on(leave_suspended=True)
        if job.state == "resuming":
            self._confirm(job)
        return inf

    def _heed_notice(self, job: Job, now: float) -> float:
        """Returns when to look again."""
        assert job.notice
        if self._heeded == job.notice.action and self._signal:
            return self._signal.step()
        self._heeded = job.notice.action
        self._signal = SparingSignal(job.notice.signal or signal.SIGTERM, self._heeded == "hibernate")
        self._margin = min(_MARGIN, (job.notice.deadline - now) / 4)
        if self._heeded == "hibernate":
            self._say(f"job {job.id} hibernates: {job.note}")
            if self.interrupt != signal.SIGTERM and self._kill_at == inf:
                self.interrupt = 0  # it lived on after that one, so it is to be started again
        look_at = self._signal.step()
        self._go_on()
        return look_at

    def _mind_leftovers(self, job: Job, now: float) -> None:
        """The command has exited, and processes that it started have not."""
        if not (self.interrupt or self._order.kill_leftovers):
            if not self._stopper:
                self._say(f"job {job.id} is kept until the command's other processes end; Ctrl-C ends them")
        elif self._kill_at == inf:
            self._kill_at = now + _GRACE
            send(descendants(), signal.SIGTERM)
            self._go_on()

    def _pause(self, job: Job) -> float:
        self._stopper = self._stopper or Stopper()
        if not self._stopper.step():
            return _SOON
        self._say(f"job {job.id} is paused")
        if job.state == "pausing":
            self._confirm(job)
        return _WHILE_PAUSED  # somebody may continue a process

    def _go_on(self, leave_suspended: bool = False) -> None:
        """Children go first, so that no shell among them sees a stopped child."""
        self._stopper = None
        front = processes.read_process(self._front)
        suspended = front.group if leave_suspended and front and front.state == "T" else None  # by Ctrl-Z
        send((each for each in reversed(descendants()) if each.group != suspended), signal.SIGCONT)

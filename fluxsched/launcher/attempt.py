"""One start of a batch job's command, with its log."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import msgspec

from fluxsched.api.schema.batch_messages import Program, Report, log_path
from fluxsched.api.schema.messages import Exit, Job
from fluxsched.formats.errors import FluxschedError
from fluxsched.launcher.remains import KEEPER_VARIABLE, keeper_of
from fluxsched.runner.command import start_command
from fluxsched.runner.order import FAILED, SIGNALLED, Conduct
from fluxsched.runner.programs import CannotExecute
from fluxsched.runner.supervisor import Supervisor

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY


@lru_cache(maxsize=1)  # an array's tasks come one after another
def read_program(sent: bytes) -> Program:
    """With its text as this process passes it to the system."""
    program = msgspec.json.decode(sent, type=Program)

    def text(written: str) -> str:
        return os.fsdecode(written.encode("latin-1" if program.latin1 else "utf-8"))

    environment = {text(name): text(value) for name, value in program.environment.items()}
    return Program(
        list(map(text, program.command)), text(program.cwd), environment, text(program.log), program.umask
    )


class Attempt:
    def __init__(self, job: Job, program: Program, claim: str, confirm: Callable[[Job], None]) -> None:
        self._job, self._program, self._claim = job, program, claim
        self._log = -1
        self._failure: Exit | None = None
        conduct = Conduct(warn=self._note, inform=self._note, kill_leftovers=True, once=True)
        self.supervisor = Supervisor(conduct, 0, self._start, confirm)

    def _note(self, text: object) -> None:
        with suppress(OSError):  # a full disk must not end the job
            os.write(self._log, f"fluxsched: {text}\n".encode(errors="replace"))

    def _start(self) -> int:
        program = self._program
        os.umask(program.umask)
        if not os.path.isdir(program.cwd):
            raise FluxschedError(f"its folder {program.cwd} is gone")
        path = os.path.join(program.cwd, log_path(program.log, self._job))
        try:
            if not os.path.isdir(folder := os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            self._log = os.open(path, _APPEND, 0o666)
        except OSError as fault:
            raise FluxschedError(f"cannot write its log {path}: {fault.strerror}") from None
        environment = program.environment | {KEEPER_VARIABLE: keeper_of(self._claim)}
        return start_command(
            self._job, program.command, environment, self._note,
            cwd=program.cwd, stdout=self._log, stderr=self._log, process_group=0,
        )  # fmt: skip

    def step(self, job: Job) -> float | None:
        """The most seconds until the next step, or None when it is over."""
        try:
            seconds = self.supervisor.step(job)
        except FluxschedError as fault:
            self._note(fault)
            note = str(fault).encode(errors="replace").decode()[:1000]
            self._failure = Exit(fault.code if isinstance(fault, CannotExecute) else FAILED, note=note)
            return None
        return seconds if self.supervisor.exit_code is None else None

    def close(self, host: str) -> Report:
        if self._log >= 0:
            os.close(self._log)
        supervisor = self.supervisor
        exit = self._failure or supervisor.exit
        if supervisor.interrupt and exit and not exit.code:  # it may only have saved its state
            exit = Exit(SIGNALLED + supervisor.interrupt, note="its keeper was told to stop")
        return Report(host, self._claim, exit, supervisor.heeded)

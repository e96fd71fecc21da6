"""The methods for batch work: those of its users, and those of the launchers that execute it."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, field

from fluxsched.api.schema.messages import (
    DEFAULT_PRIORITY,
    Done,
    Exit,
    Job,
    JobId,
    Key,
    Name,
    Progress,
    Restarts,
)
from fluxsched.api.schema.rpc import Method, Params, Result
from fluxsched.protocol.payloads import Priority

MAX_TASKS = 2**20
DEFAULT_LOG = "fluxsched-logs/{id}.{attempt}.log"

Path = Annotated[str, Meta(max_length=4096)]
Patience = Annotated[float, Meta(ge=0, le=86400)]

_LOG_FIELD = re.compile(r"\{(id|index|attempt)\}")


def log_path(pattern: str, job: Job) -> str:
    return _LOG_FIELD.sub(lambda found: str(getattr(job, found[1]) or 0), pattern)


class Program(Params):
    """What is executed. Only the job's own user is ever given it."""

    command: Annotated[list[str], Meta(min_length=1)]
    cwd: Annotated[str, Meta(max_length=4096, pattern="^/")]
    environment: dict[str, str] = field(default_factory=dict)
    log: Path = DEFAULT_LOG  # from `cwd`
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    latin1: bool = False  # each character stands for one byte, for what is not UTF-8


class Batch(Params):
    """Queues a command for its user's launcher on `host`, which may be left out if there is only one."""

    jobspec: Raw
    program: Program
    host: Name = ""
    array: str = ""  # an idset: one task for each of these indices
    max_running: Annotated[int, Meta(ge=0, le=MAX_TASKS)] = 0  # of the array's tasks; 0: any number
    retries: Restarts = 0
    priority: Priority = DEFAULT_PRIORITY
    key: Key | None = None
    hold: bool = False
    end_together: bool = False
    hibernate_at_limit: Restarts = 0


class Batched(Result, omit_defaults=False):
    """The jobs have `count` ids in a row, from `id`. Without a `launcher` they will not start."""

    id: JobId
    count: int
    host: str
    launcher: bool


class JobSet(Params):
    """`ids` is an idset, such as "3,8-47". Or else the tasks of one job's `array`, or the caller's `gang`."""

    ids: str = ""
    array: JobId | None = None
    gang: Name = ""


class Changed(Result, omit_defaults=False):
    ids: str  # of the jobs that the request applied to
    unserved: list[str] = field(default_factory=list)  # the hosts on which the caller needs a launcher


class Join(JobSet):
    timeout: Patience | None = None


class Joined(Result, omit_defaults=False):
    progress: Progress
    failures: list[Job]  # the first few
    unserved: list[str]  # the hosts on which the caller needs a launcher


# Launchers


class Poll(Params):
    """Makes this connection the caller's launcher on `host`. It is answered at any news."""

    host: Name = ""
    timeout: Patience = 0


class Demand(Result, omit_defaults=False):
    host: str
    keepers: int  # so many more jobs hold resources, and need a keeper to take them
    orphans: list[str]  # the claims of running jobs whose keeper is not connected
    idle_at: float | None  # now, if no batch job of the caller waits or runs there


class Take(Params):
    """Claims a job that holds resources, and attaches to it. The same `claim` again gives the same job."""

    host: Name
    claim: Key
    timeout: Patience = 0


class Taken(Result):
    id: JobId | None = None
    program: Raw = Raw()


class Report(Params):
    """How a claim ended. Without an `exit` its keeper was lost. One that is not open is ignored."""

    host: Name
    claim: Key
    exit: Exit | None = None
    heeded: Literal["", "end", "hibernate"] = ""  # the notice that the command was told of
    started: bool = True


BATCH = Method("batch", Batch, Batched)
JOIN = Method("join", Join, Joined)
RETRY = Method("retry", JobSet, Changed)
CANCEL_MANY = Method("cancel_many", JobSet, Changed)
HOLD_MANY = Method("hold_many", JobSet, Changed)
UNHOLD_MANY = Method("unhold_many", JobSet, Changed)
POLL = Method("launcher_poll", Poll, Demand)
TAKE = Method("launcher_take", Take, Taken)
REPORT = Method("launcher_report", Report, Done)

METHODS: list[Method[Any, Any]] = [value for value in list(globals().values()) if isinstance(value, Method)]

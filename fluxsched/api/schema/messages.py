"""The job manager's methods, with their parameters and results. Times are seconds since the epoch."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, field

from fluxsched.api.schema.rpc import Method, Params, Result
from fluxsched.formats.attributes import MAX_NAME
from fluxsched.formats.resource_set import R as ResourceSetJson
from fluxsched.protocol.payloads import Priority

DEFAULT_PRIORITY = 16
MAX_SUBMIT = 2**16
MAX_RESTARTS = 10_000

JobId = Annotated[int, Meta(ge=0, lt=2**53)]
AnyJobId = Annotated[int, Meta(ge=0)]  # Flux's ids go past 2^53
Name = Annotated[str, Meta(max_length=MAX_NAME)]
Key = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
Restarts = Annotated[int, Meta(ge=0, le=MAX_RESTARTS)]
UserId = Annotated[int, Meta(ge=0, lt=2**32)]
State = Literal["pending", "running", "pausing", "paused", "resuming", "done", "cancelled", "denied"]
FINISHED = frozenset(("done", "cancelled", "denied"))


class Notice(Result):
    """Tells a job's holder to give up its resources. At `deadline` they are taken."""

    action: Literal["end", "hibernate"]
    deadline: float
    signal: int = 0  # for hibernate


class Exit(Params):
    """How a job's command ended. After a signal the code is 128 plus its number."""

    code: Annotated[int, Meta(ge=0, le=255)]
    signal: Annotated[int, Meta(ge=0, le=127)] = 0
    note: Annotated[str, Meta(max_length=1000)] = ""  # why it could not be executed


class Attempt(Result):
    """An earlier start of a job."""

    attempt: int
    t_start: float
    t_end: float
    cause: str = ""  # as a job's, or hibernate
    exit_code: int | None = None
    signal: int = 0
    log: str = ""


class Rendezvous(Result, omit_defaults=False):
    """A gang member's place among those that ran when it started, and where they meet."""

    rank: int
    world_size: int
    master_addr: str
    master_port: int


class Job(Result):
    """A job record. A field at its default is left out on the wire."""

    id: AnyJobId
    state: State
    user: int
    priority: int
    t_submit: float
    R: ResourceSetJson | None = None  # while it holds resources
    name: str = ""
    queue: str = ""
    gang: str = ""
    role: str = ""
    duration: float = 0.0  # its time limit; after hibernation, what is left of it. 0: none
    t_start: float | None = None
    t_end: float | None = None
    expiration: float | None = None  # absent while it is paused
    nodes: int = 0  # these three are what it was granted, or until then the least that it asks for
    cores: int = 0
    gpus: int = 0
    hosts: str = ""  # an RFC 29 hostlist, kept after the job's end
    held: bool = False
    tied: bool = False
    resuming: bool = False  # it has hibernated, and should go on from its saved state
    reason_pending: str = ""
    t_estimate: float | None = None
    notice: Notice | None = None
    step: int = 0  # counts the requests to pause, resume and hibernate; `confirm` names one
    cause: str = ""  # why it ended badly: failed, timeout, preempt, lost, gang, dependency, cancel and so on
    note: str = ""
    team: str = ""  # the one that it names
    gpu_share: float = 0.0  # of each of its GPUs, where it has only a part
    rendezvous: Rendezvous | None = None
    array: str = ""  # the ids of all of its array's tasks, as in "8-47"
    index: int | None = None  # in its array
    batch: bool = False  # its user's launcher executes it
    unexecuted: bool = False  # its jobspec has a command, and nothing executes it
    command: tuple[str, ...] = ()  # only where one is executed; cut where it is long
    log: str = ""
    attempt: int = 0  # how often its command has been started
    attempts: tuple[Attempt, ...] = ()  # the earlier ones, up to 100
    retries: int = 0  # that are left
    exit_code: int | None = None
    signal: int = 0


def succeeded(job: Job) -> bool:
    return job.state == "done" and not job.cause


def has_failed(job: Job) -> bool:
    """It ran, and ended badly without anybody asking for its end."""
    return job.state in FINISHED and job.t_start is not None and job.cause not in ("", "cancel", "scale")


class Nothing(Params):
    pass


class Done(Result):
    pass


class JobRef(Params):
    id: AnyJobId


class Execution(Params):
    """A holder's word that it executes the job's command, and where the output goes."""

    log: Annotated[str, Meta(max_length=4096)] = ""  # {id} stands for the job's id


class Submit(Params):
    """`attach` makes this connection the job's holder. `tie` also ends the job when it closes."""

    jobspec: Raw
    priority: Priority = DEFAULT_PRIORITY
    key: Key | None = None
    hold: bool = False
    attach: bool = False
    tie: bool = False
    end_together: bool = False  # its failure ends the other members of its gang
    hibernate_at_limit: Restarts = 0  # so many times it hibernates at its time limit, and gets a new one
    executes: Execution | None = None


class Submitted(Result):
    id: JobId


class Copies(Params):
    jobspec: Raw
    count: Annotated[int, Meta(ge=1, le=MAX_SUBMIT)] = 1
    priority: Priority | None = None  # in place of the request's


class SubmitMany(Params):
    """All of the jobs are taken, or none."""

    jobs: Annotated[list[Copies], Meta(min_length=1, max_length=MAX_SUBMIT)]
    priority: Priority = DEFAULT_PRIORITY
    key: Key | None = None
    hold: bool = False
    attach: bool = False
    tie: bool = False
    end_together: bool = False
    hibernate_at_limit: Restarts = 0


class SubmittedMany(Result):
    ids: list[JobId]


class JobFilter(Params):
    """The active jobs, and up to `finished` of those that ended last. With `failed`, only such of these."""

    user: UserId | None = None
    finished: Annotated[int, Meta(ge=0, le=10**6)] = 0
    failed: bool = False


class Progress(Result, omit_defaults=False):
    """How many jobs of a set are at each stage."""

    waiting: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0  # or were cancelled or denied


class ArrayRecord(Result):
    ids: str
    indices: str
    progress: Progress
    task: Job  # what its tasks have in common
    max_running: int = 0


class Jobs(Result):
    """A waiting task is among `jobs` only once it is near its turn. `arrays` count them all."""

    jobs: list[Job]
    arrays: list[ArrayRecord] = field(default_factory=list)


class WithheldWish(Params):
    limit: Annotated[int, Meta(ge=0, le=MAX_SUBMIT)] = 100


class Withheld(Result):
    """Waiting jobs that a hold, a dependency or the like keeps from the scheduler, and so out of its plan."""

    count: int
    jobs: list[Job]


class Release(Params):
    """`final` ends the job in any state, even while it hibernates. A `failed` gang member is replaced."""

    id: JobId
    final: bool = False
    failed: bool = False
    exit: Exit | None = None


class Confirm(Params):
    """The holder has paused, resumed or saved its work. With an outdated `step` nothing happens."""

    id: JobId
    step: int | None = None


class Extend(Params):
    """Adds to the time limit: seconds, or an RFC 23 duration."""

    id: JobId
    duration: float | str


class Targets(Params):
    """An idset of execution targets, or a hostlist."""

    targets: str
    reason: Name = ""


class Resources(Result):
    """Idsets of execution targets. `reasons` gives the targets that were drained for each reason."""

    up: str
    down: str
    busy: str
    shrunk: str = ""
    reasons: dict[str, str] = field(default_factory=dict)
    inventory: ResourceSetJson | None = None
    allocated: ResourceSetJson | None = None


class UserUsage(Result, omit_defaults=False):
    user: int
    core_hours: float
    gpu_hours: float
    jobs: int  # started so far
    share: float  # of everybody's decayed usage, from 0 to 1
    nodes: int  # these three are held now
    cores: int
    gpus: int


class Usage(Result):
    users: list[UserUsage]


class Scale(Params):
    """Sets how many members a role has. `user` is the gang's, by default the caller.

    New members are copies of a member, or else of `jobspec`, with which the gang need not exist yet.
    """

    gang: Name
    count: Annotated[int, Meta(ge=0, le=MAX_SUBMIT)]
    role: Name = ""
    user: int | None = None
    tie: bool = False
    jobspec: Raw = Raw()
    priority: Priority = DEFAULT_PRIORITY  # for `jobspec`


class GangRef(Params):
    """One of the caller's gangs."""

    gang: Name


class Scaled(Result, omit_defaults=False):
    members: list[JobId]
    added: list[JobId]
    removed: list[JobId]


class Watch(Params):
    """Asks for `event` notifications: of these jobs alone, or else of all jobs and of the resources."""

    ids: list[JobId] | None = None


class Event(Result):
    """The parameters of an `event` notification."""

    type: Literal["job", "resources"]
    job: Job | None = None
    resources: Resources | None = None


EVENT = "event"

SUBMIT = Method("submit", Submit, Submitted)
SUBMIT_MANY = Method("submit_many", SubmitMany, SubmittedMany)
JOB = Method("job", JobRef, Job)
JOBS = Method("jobs", JobFilter, Jobs)
WITHHELD = Method("withheld", WithheldWish, Withheld)
WAIT = Method("wait", JobRef, Job)
RELEASE = Method("release", Release, Job)
CANCEL = Method("cancel", JobRef, Job)
ATTACH = Method("attach", JobRef, Job)
CONFIRM = Method("confirm", Confirm, Job)
EXTEND = Method("extend", Extend, Job)
HOLD = Method("hold", JobRef, Job)
UNHOLD = Method("unhold", JobRef, Job)
SCALE = Method("scale", Scale, Scaled)
ATTACH_GANG = Method("attach_gang", GangRef, Jobs)
USAGE = Method("usage", Nothing, Usage)
WATCH = Method("watch", Watch, Done)
RESOURCES = Method("resources", Nothing, Resources)
DRAIN = Method("drain", Targets, Resources, owner_only=True)
UNDRAIN = Method("undrain", Targets, Resources, owner_only=True)
SHRINK = Method("shrink", Targets, Resources, owner_only=True)

METHODS: list[Method[Any, Any]] = [value for value in list(globals().values()) if isinstance(value, Method)]

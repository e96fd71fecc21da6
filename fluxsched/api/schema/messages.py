"""The job manager's methods, with their parameters and results. Times are seconds since the epoch."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, field

from fluxsched.api.schema.rpc import Method, Params, Result
from fluxsched.formats.attributes import MAX_NAME
from fluxsched.formats.resource_set import R as ResourceSetJson
from fluxsched.protocol.payloads import Priority

DEFAULT_PRIORITY = 16
MAX_SUBMIT = 2**16

JobId = Annotated[int, Meta(ge=0, lt=2**53)]
AnyJobId = Annotated[int, Meta(ge=0)]  # Flux's ids go past 2^53
Name = Annotated[str, Meta(max_length=MAX_NAME)]
State = Literal["pending", "running", "pausing", "paused", "resuming", "done", "cancelled", "denied"]
FINISHED = frozenset(("done", "cancelled", "denied"))


class Notice(Result):
    """Tells a job's holder to give up its resources. At `deadline` they are taken."""

    action: Literal["end", "hibernate"]
    deadline: float
    signal: int = 0  # for hibernate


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
    cause: str = ""  # what ended it: timeout, preempt, cancel, scale, disconnect, failed or inventory
    note: str = ""


class Nothing(Params):
    pass


class Done(Result):
    pass


class JobRef(Params):
    id: AnyJobId


class Submit(Params):
    """`attach` makes this connection the job's holder. `tie` also ends the job when it closes."""

    jobspec: Raw
    priority: Priority = DEFAULT_PRIORITY
    key: Annotated[str, Meta(min_length=1, max_length=MAX_NAME)] | None = None
    hold: bool = False
    attach: bool = False
    tie: bool = False


class Submitted(Result):
    id: JobId


class Copies(Params):
    jobspec: Raw
    count: Annotated[int, Meta(ge=1, le=MAX_SUBMIT)] = 1


class SubmitMany(Params):
    """All of the jobs are taken, or none."""

    jobs: Annotated[list[Copies], Meta(min_length=1, max_length=MAX_SUBMIT)]
    priority: Priority = DEFAULT_PRIORITY
    key: Annotated[str, Meta(min_length=1, max_length=MAX_NAME)] | None = None
    hold: bool = False
    attach: bool = False
    tie: bool = False


class SubmittedMany(Result):
    ids: list[JobId]


class JobFilter(Params):
    """The active jobs, and up to `finished` of those that ended last."""

    user: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    finished: Annotated[int, Meta(ge=0, le=10**6)] = 0


class Jobs(Result):
    jobs: list[Job]


class WithheldWish(Params):
    limit: Annotated[int, Meta(ge=0, le=MAX_SUBMIT)] = 100


class Withheld(Result):
    """Waiting jobs that a cap or a hold keeps from the scheduler, and so out of its plan."""

    count: int
    jobs: list[Job]


class Release(Params):
    """`final` ends the job in any state, even while it hibernates. A `failed` gang member is replaced."""

    id: JobId
    final: bool = False
    failed: bool = False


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
    """Sets how many members a role has. `user` is the gang's, by default the caller."""

    gang: Name
    count: Annotated[int, Meta(ge=0, le=MAX_SUBMIT)]
    role: Name = ""
    user: int | None = None
    tie: bool = False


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
USAGE = Method("usage", Nothing, Usage)
WATCH = Method("watch", Watch, Done)
RESOURCES = Method("resources", Nothing, Resources)
DRAIN = Method("drain", Targets, Resources, owner_only=True)
UNDRAIN = Method("undrain", Targets, Resources, owner_only=True)
SHRINK = Method("shrink", Targets, Resources, owner_only=True)

METHODS: list[Method[Any, Any]] = [value for value in list(globals().values()) if isinstance(value, Method)]

"""The scheduler's methods, which work beside any job manager. Times are seconds since the epoch."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from fluxsched.api.schema.messages import AnyJobId, Done, Name, Nothing
from fluxsched.api.schema.rpc import Method, Params, Result

Limit = Annotated[int, Meta(ge=0, le=2**16)]
IdStyle = Literal["decimal", "f58", "name"]


class AnyJob(Params):
    id: AnyJobId


class NamesWish(Params):
    """Jobs by id, or by name: on Kubernetes a pod's NAMESPACE/NAME."""

    ids: Annotated[list[AnyJobId], Meta(max_length=2**16)] = field(default_factory=list)
    names: Annotated[list[str], Meta(max_length=2**16)] = field(default_factory=list)


class JobNames(Result):
    """How the job manager shows its jobs' ids. With the style `name`, the names of those jobs, by id."""

    style: IdStyle
    names: dict[int, str] = field(default_factory=dict)


class NodeCounts(Result, omit_defaults=False):
    """Each node counts once, under the first cause that rules it out. `free` are those that none does."""

    total: int
    constraint: int
    size: int
    down: int
    busy: int
    reserved: int
    free: int


class Variant(Result, omit_defaults=False):
    """The job with `count` of its outermost resource and this time limit (0: none) would start now."""

    type: str
    count: int
    duration: float


class Why(Result):
    """For a job that does not wait, only `id`, `state` and `reason` are given."""

    id: AnyJobId
    state: str
    reason: str
    needs: str = ""
    nodes: NodeCounts | None = None
    t_estimate: float | None = None
    running: list[int] = field(default_factory=list)  # up to 20 running jobs that it waits for
    ahead: list[int] = field(default_factory=list)  # up to 20 waiting jobs that it waits for
    largest: Variant | None = None
    longest: Variant | None = None
    t_likely: float | None = None  # sooner than `t_estimate`, where jobs here tend to end before their limits
    partial: bool = False  # looking ahead took too long: the estimate may be an earlier one, or missing


class Reservation(Result):
    """With no `users` it is for maintenance."""

    name: str
    start: float
    end: float
    targets: str
    hosts: str
    nodes: int
    users: list[int]
    running: list[int] = field(default_factory=list)  # from `reserve`: the jobs that may run into it


class Reserve(Params):
    """Give `targets` (an idset or a hostlist) or `nodes`, and `end` or `duration`. No `start`: now."""

    name: Name = ""
    start: float | None = None
    end: float | None = None
    duration: float | str | None = None
    targets: str = ""
    nodes: Annotated[int, Meta(ge=0)] = 0
    users: list[Annotated[int, Meta(ge=0, lt=2**32)]] = field(default_factory=list)
    force: bool = False  # even over running jobs, which run on


class ReservationRef(Params):
    name: Name


class Reservations(Result):
    reservations: list[Reservation]


class PlanWish(Params):
    limit: Limit = 100  # of the running jobs that end first, and of the waiting ones that go first


class Shares(Result, omit_defaults=False):
    """Cores and GPUs, where a share of one counts as that share."""

    cores: float
    gpus: float


class Planned(Result):
    """A job, or a waiting gang under the id of its first member. An absent time is unknown or never."""

    id: AnyJobId
    state: str
    user: int
    priority: int
    nodes: int
    cores: int
    gpus: int
    start: float | None = None
    end: float | None = None
    gang: str = ""
    queue: str = ""
    shares: Shares | None = None  # where it has only shares of some of those cores or GPUs
    likely_start: float | None = None  # as `t_likely` of `why`
    array: str = ""  # the ids of all of its array's tasks, as in "8-47"


class Plan(Result):
    now: float
    running: list[Planned]
    waiting: list[Planned]
    reservations: list[Reservation]
    partial: bool = False  # as in `why`, for the later of the waiting jobs


class GangRole(Result, omit_defaults=False):
    name: str
    min: int
    max: int | None
    running: int
    waiting: int


class Gang(Result, omit_defaults=False):
    name: str
    user: int
    phase: Literal["withheld", "assembling", "queued", "preempting", "running", "ending"]
    min: int
    running: list[int]
    waiting: list[int]
    roles: list[GangRole]
    waits_for: str
    deadline: float | None  # when it is denied if it has not assembled
    kept_cores: int  # these two are kept for members still to come
    kept_gpus: int


class Gangs(Result):
    gangs: list[Gang]


class Domain(Result):
    """A socket or other locality. Ids are idsets."""

    type: str
    cores: str
    gpus: str = ""
    memory: int = 0  # MiB
    children: "list[Domain]" = field(default_factory=list)


class GpuLink(Result):
    first: int
    second: int
    type: str


class NodeKind(Result):
    targets: str
    node: Domain
    links: list[GpuLink] = field(default_factory=list)
    cards: list[str] = field(default_factory=list)  # the GPUs of each card that is split into several
    counts: dict[str, int] = field(default_factory=dict)


class Holder(Result):
    id: AnyJobId | None  # null: kept for a job that is about to start
    cores: str
    gpus: str = ""
    memory: int = 0
    paused: bool = False
    core_shares: dict[int, float] = field(default_factory=dict)  # by id, where it has only a share
    gpu_shares: dict[int, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)


class Node(Result):
    target: int
    host: str
    up: bool
    kind: int  # its place in `kinds`
    groups: dict[str, str] = field(default_factory=dict)  # its rack and so on, by level
    properties: list[str] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    drained_gpus: dict[int, str] = field(default_factory=dict)  # each one's reason, by id


class GraphWish(Params):
    targets: str = ""  # an idset or a hostlist; by default all
    limit: Limit = 256


class Graph(Result):
    levels: list[str]  # the smallest groups first
    kinds: list[NodeKind]
    nodes: list[Node]
    omitted: int = 0  # nodes past the limit


class Amounts(Result, omit_defaults=False):
    nodes: int
    cores: int
    gpus: int


class Count(Result, omit_defaults=False):
    """A named amount, summed over the nodes, groups or cluster that have it."""

    total: int
    usable: int
    held: int


class Status(Result, omit_defaults=False):
    """The node sets are idsets. `busy` nodes are wholly or partly held, and `partial` ones partly."""

    policy: str
    waiting: int
    running: int
    paused: int
    total: Amounts
    usable: Amounts
    held: Amounts
    stranded: Amounts  # free, but on nodes that are partly held
    up: str
    down: str
    busy: str
    partial: str
    held_in_shares: Shares | None = None  # `held` counts a core or GPU however little of it is held
    counts: dict[str, Count] = field(default_factory=dict)
    drained_gpus: int = 0  # they are not `usable`


class Gpus(Params):
    """The GPUs with these ids, an idset, on each of the targets, an idset or a hostlist."""

    targets: str
    gpus: str
    reason: Name = ""


class DrainedDevice(Result, omit_defaults=False):
    """The device with this id on each of these nodes. A drive of a chassis is on none."""

    type: str
    id: str
    reason: str
    targets: str
    hosts: str


class DrainedDevices(Result):
    drained: list[DrainedDevice]


class Queue(Result, omit_defaults=False):
    name: str
    default: bool
    policy: str
    exclusive: bool
    max_time_limit: float  # 0: none
    nodes: int
    hosts: str
    waiting: int
    running: int


class Queues(Result):
    queues: list[Queue]


WHY = Method("why", AnyJob, Why)
NAMES = Method("names", NamesWish, JobNames)
PLAN = Method("plan", PlanWish, Plan)
GANGS = Method("gangs", Nothing, Gangs)
GRAPH = Method("graph", GraphWish, Graph)
STATUS = Method("status", Nothing, Status)
QUEUES = Method("queues", Nothing, Queues)
DRAINED = Method("drained", Nothing, DrainedDevices)
RESERVATIONS = Method("reservations", Nothing, Reservations)
RESERVE = Method("reserve", Reserve, Reservation, owner_only=True)
UNRESERVE = Method("unreserve", ReservationRef, Done, owner_only=True)
DRAIN_GPUS = Method("drain_gpus", Gpus, DrainedDevices, owner_only=True)
UNDRAIN_GPUS = Method("undrain_gpus", Gpus, Done, owner_only=True)
PAUSE = Method("pause", AnyJob, Done, owner_only=True)
RESUME = Method("resume", AnyJob, Done, owner_only=True)

METHODS: list[Method[Any, Any]] = [value for value in list(globals().values()) if isinstance(value, Method)]

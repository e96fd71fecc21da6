"""Pods and their groups: what the API server says, how far binding has got, what the scheduler knows."""

from collections import Counter
from collections.abc import Hashable
from enum import Enum, auto
from typing import Any

from msgspec import Struct, field

from fluxsched.kubernetes.constraints import NodeSet
from fluxsched.kubernetes.demands import Demand
from fluxsched.kubernetes.objects import Labels
from fluxsched.kubernetes.sizes import Size

NO_NODES: frozenset[str] = frozenset()

_OTHER_ROLE = "other"
_LONGEST_NAME = 256
_NO_FLOOR = Size.of(())


class Stage(Enum):
    WAITING = auto()
    HELD = auto()  # it has a node, and waits for the rest of its gang to have theirs
    QUEUED = auto()  # for its binding to be sent
    BINDING = auto()  # the binding was sent, and the watch has not shown it yet
    BOUND = auto()
    GONE = auto()  # ended or deleted


class Told(Enum):
    NOTHING = auto()
    ASKED = auto()
    CANCELLING = auto()
    HOLDS = auto()


class Pod(Struct, eq=False):
    id: int  # the job's
    key: str  # namespace/name
    namespace: str
    uid: str
    demand: Demand
    labels: Labels
    submitted: float
    ours: bool  # it names this scheduler
    evictable: bool = True
    job: str = ""  # the batch Job that owns it
    role: str = ""
    group: "Group | None" = None
    version: str = ""
    phase: str = "Pending"
    gone_by: float = 0.0  # set once it is being deleted
    started: float = 0.0

    stage: Stage = Stage.WAITING
    node: str = ""  # where it takes room, from HELD to BOUND
    node_set: NodeSet | None = None
    locks: tuple[Hashable, ...] = ()  # the terms for which it holds or asks for one
    bounced: frozenset[str] = NO_NODES  # nodes that the scheduler chose, and that had no room after all
    avoids: frozenset[str] = NO_NODES  # those that it chose again
    failures: int = 0  # bindings that were refused, and denials
    resting: bool = False  # it is not asked for until a later try
    preempted: bool = False
    spared: bool = False  # a disruption budget keeps it

    told: Told = Told.NOTHING
    told_terms: object = None  # to notice when the scheduler must be told again
    reason: str = ""  # why it waits
    estimate: float | None = None
    refused: str = ""  # why its last binding was
    reported: str = ""  # the message of its condition
    reported_at: float = 0.0
    report_pause: float = 0.0

    @property
    def name(self) -> str:
        return self.key[len(self.namespace) + 1 :]

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"

    @property
    def terminating(self) -> bool:
        return bool(self.gone_by)

    @property
    def waits(self) -> bool:
        return self.stage is Stage.WAITING and not self.terminating

    def claims(self) -> list[str]:
        own = [f"{self.name}-{volume}" for volume in self.demand.own_claims]
        return [f"{self.namespace}/{name}" for name in (*self.demand.claims, *own)]


class Terms(Struct, frozen=True):
    least: int
    roles: tuple[tuple[str, int], ...]
    floor: Size
    timeout: int | None
    within: str
    priority_class: str


class Group(Struct, eq=False):
    """It exists from when its object or a pod that names it is first seen."""

    api: str
    key: str
    terms: Terms | None = None
    fault: str = ""  # why its object cannot be used
    uid: str = ""  # empty while there is no object
    status: dict[str, Any] = field(default_factory=dict)
    members: set[Pod] = field(default_factory=set)  # with those that have ended, until they are deleted
    succeeded: Counter[str] = field(default_factory=Counter)  # by role
    held: dict[Pod, None] = field(default_factory=dict)
    started: bool = False  # its minimum was bound, and some member has run ever since
    short_since: float | None = None  # from when only a part of its minimum has had nodes
    timed_out: str = ""  # the scheduler's words, until more members come
    is_ours: bool = False  # one of our pods has named it
    written: dict[str, Any] | None = None  # the status last sent

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    @property
    def path(self) -> str:
        return f"/apis/{self.api}/namespaces/{self.namespace}/podgroups/{self.name}"

    @property
    def absence(self) -> str:
        """Why its pods cannot be scheduled, if there are no terms."""
        about = f"its PodGroup {self.key} ({self.api})"
        return f"{about} is invalid: {self.fault}" if self.fault else f"{about} does not exist"

    @property
    def has_floor(self) -> bool:
        return bool(self.terms and self.terms.floor != _NO_FLOOR and not self.succeeded.total())

    def placed(self, *stages: Stage) -> list[Pod]:
        return [pod for pod in self.members if pod.stage in stages and not pod.terminating]

    def _minimums(self) -> tuple[int, dict[str, int]]:
        """Members that have succeeded need not run again."""
        assert self.terms
        roles = {role: max(0, least - self.succeeded[role]) for role, least in self.terms.roles}
        return max(1, self.terms.least - self.succeeded.total()), roles

    def suffices(self, pods: list[Pod]) -> bool:
        least, roles = self._minimums()
        by_role = Counter(pod.role for pod in pods)
        return len(pods) >= least and all(by_role[role] >= number for role, number in roles.items())

    def attributes(self, role: str, usual_timeout: int) -> dict[str, Any]:
        """A member's `sched.gang`."""
        assert self.terms
        (least, roles), terms, floor = self._minimums(), self.terms, self.terms.floor
        timeout = terms.timeout or usual_timeout
        gang: dict[str, Any] = {"name": self.key[-_LONGEST_NAME:], "min": least, "timeout": timeout}
        if roles:
            gang["roles"] = {name: {"min": number} for name, number in ({_OTHER_ROLE: 0} | roles).items()}
            gang["role"] = role if role in roles else _OTHER_ROLE
        if self.has_floor:
            gang["floor"] = {
                "millicores": floor.millicores,
                "gpus": floor.gpus,
                "memory": f"{floor.memory}MiB",
                "counts": dict(floor.counts),
            }
        if terms.within:
            gang["within"] = terms.within
        return gang

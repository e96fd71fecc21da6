"""One pod: what the API server says of it, how far its binding has got, and what the scheduler was told."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import TYPE_CHECKING

from msgspec import Struct

from fluxsched.kubernetes.demands import Demand
from fluxsched.kubernetes.objects import Labels

if TYPE_CHECKING:
    from fluxsched.kubernetes.groups import Group
    from fluxsched.kubernetes.node_sets import NodeSet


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
    node_set: "NodeSet | None" = None
    locks: tuple[Hashable, ...] = ()  # the terms for which it holds or asks for one
    avoids: frozenset[str] = frozenset()  # nodes that the scheduler chose, and that had no room after all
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

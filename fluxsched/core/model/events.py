"""What the core is told. The journal records exactly these, so they hold only plain data and bitmaps."""

from typing import Any

from msgspec import Struct, field
from pyroaring import BitMap

from fluxsched.core.model.settings import Settings
from fluxsched.formats.request import Ask
from fluxsched.formats.resource_set import Entry, ResourceSet
from fluxsched.formats.topology import Device, Topology


class _Event(Struct, tag=True, array_like=True, gc=False):
    pass


class Inventory(_Event):
    """The machine. It comes first, and a core is made from it."""

    entries: list[Entry]
    nodelist: str
    properties: dict[str, BitMap]
    up: BitMap
    expiration: float = 0.0
    topology: Topology = field(default_factory=Topology)
    growing: bool = False  # nodes can join, so a job that fits none waits and is not denied

    @classmethod
    def of(
        cls, resources: ResourceSet, up: BitMap | None = None, topology: Topology | None = None
    ) -> "Inventory":
        return cls(
            resources.entries,
            resources.hosts.hostlist(resources.ranks),
            resources.properties,
            resources.ranks if up is None else up,
            resources.expiration,
            topology or Topology(),
        )


class Update(_Event):
    """A later RFC 28 response."""

    up: BitMap = field(default_factory=BitMap)
    down: BitMap = field(default_factory=BitMap)
    shrink: BitMap = field(default_factory=BitMap)
    property_add: dict[str, BitMap] = field(default_factory=dict)
    property_remove: dict[str, BitMap] = field(default_factory=dict)
    expiration: float | None = None


class AddNodes(_Event):
    """These nodes join, or replace the nodes of the same ranks. Its `up` are those of them to bring up."""

    inventory: Inventory


class Drain(_Event):
    """Take devices out of service. A job that has one keeps it until it ends."""

    devices: tuple[Device, ...]
    reason: str = ""  # empty: a device that is drained already keeps its reason


class Undrain(_Event):
    devices: tuple[Device, ...]


class Submit(_Event):
    id: int
    ask: Ask
    user: int = 0
    priority: int = 16
    submitted: float = 0.0


class Restore(_Event):
    """A job that already holds `entries`. `ask` is None where its jobspec could not be read.

    After the Recall it takes effect at once, in place of any running job with that id.
    """

    id: int
    ask: Ask | None
    user: int
    priority: int
    submitted: float
    entries: list[Entry]
    start: float
    expiration: float
    devices: tuple[Device, ...] = ()
    permanent: bool = False  # no plan may count on its end, as with the pod of a DaemonSet


class Recall(_Event):
    """Ends the Restore events, with what earlier Remember decisions stored."""

    notes: dict[str, Any]


class Cancel(_Event):
    id: int


class Prioritize(_Event):
    priorities: list[tuple[int, int]]


class Free(_Event):
    id: int
    ranks: BitMap | None = None  # None: all that the job still holds


class Expire(_Event):
    """A running job's new expiration; 0 is none."""

    id: int
    expiration: float
    clamp: bool = False  # a reservation in its way cuts it short, and does not refuse it


class Ending(_Event):
    """A job's work is over, and it will free its resources soon, as in Flux's housekeeping."""

    id: int


class Reserve(_Event):
    """Set aside `ranks`, or any `count` nodes. With both, `ranks` are the nodes that it begins with."""

    name: str
    start: float
    end: float
    ranks: BitMap | None = None
    count: int = 0
    users: tuple[int, ...] = ()  # none: it is for maintenance
    force: bool = False  # even over running jobs, which run on


class Unreserve(_Event):
    name: str


class Pause(_Event):
    """Pause a running job by hand."""

    id: int


class Resume(_Event):
    """Let a job that was paused by hand go on."""

    id: int


class Signalled(_Event):
    """The job manager's answer to a Stop or a Continue."""

    id: int
    stop: bool
    ok: bool


class PastUsage(_Event):
    """Replaces fair share's past: for each user in a team, the decayed average of what it has held."""

    averages: list[tuple[str, int, float]]


class Configure(_Event):
    settings: Settings


Event = (
    Update | Submit | Restore | Recall | Cancel | Prioritize | Free | Expire
    | Reserve | Unreserve | Pause | Resume | Signalled | Configure | AddNodes | Drain | Undrain | Ending
    | PastUsage
)  # fmt: skip

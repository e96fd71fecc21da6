"""What a job asks of the scheduler, once its jobspec has been read. It holds no command or environment."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from fluxsched.formats.constraint import Constraint
from fluxsched.formats.count import Count

PreemptMode = Literal["cancel", "pause", "hibernate"]


class Vertex(Struct, frozen=True, array_like=True):
    """An RFC 14 resource vertex."""

    type: str
    count: Count
    children: "tuple[Vertex, ...]" = ()
    exclusive: bool | None = None
    unit: str = ""

    @property
    def whole(self) -> bool:
        """Whether a node or domain is taken with all that is in it. One with no children is."""
        return not self.children if self.exclusive is None else self.exclusive


def walk(vertices: Sequence[Vertex]) -> Iterator[Vertex]:
    for vertex in vertices:
        yield vertex
        yield from walk(vertex.children)


class Request(Struct, frozen=True, array_like=True, cache_hash=True):
    """Which resources, and where. Jobs with equal requests share one shape in the queue."""

    resources: tuple[Vertex, ...]
    constraint: Constraint | None = None
    within: str = ""  # the level of which the job must stay inside one group
    spread: str = ""  # the level over whose groups the job is spread
    gpu_share: int = 0  # thousandths of each GPU that it asks for; 0: all of it
    gpu_memory: int = 0  # or else MiB of each
    core_share: int = 0  # thousandths of each core that it asks for; 0: all of it
    millicores: int | None = None  # or else thousandths for each slot, from any cores, as Kubernetes counts
    counts: tuple[tuple[str, int], ...] = ()  # of the whole cluster's, sorted by name


class Role(Struct, frozen=True, array_like=True):
    name: str
    min: int = 0
    max: int | None = None


class Floor(Struct, frozen=True, array_like=True):
    """The least that a gang needs in total, counting members that are still to come."""

    cores: int = 0
    gpus: int = 0
    memory: int = 0  # MiB
    millicores: int = 0  # beyond `cores`
    counts: tuple[tuple[str, int], ...] = ()  # of nodes, groups or the cluster, sorted by name


class GangTerms(Struct, frozen=True, array_like=True):
    name: str
    min: int
    timeout: float = 60.0  # 0: never
    roles: tuple[Role, ...] = ()
    floor: Floor | None = None
    within: str = ""


class Preemption(Struct, frozen=True, array_like=True):
    after: float | None = None  # None: never preempted
    mode: PreemptMode = "cancel"
    signal: int = 10  # SIGUSR1; for hibernate
    grace: float = 60.0  # for hibernate


class Ask(Struct, frozen=True, array_like=True, gc=False):
    request: Request
    duration: float = 0.0  # 0: no time limit
    queue: str = ""
    gang: GangTerms | None = None
    role: str = ""
    preemption: Preemption | None = None
    nested: bool = False  # a Flux instance of its own, whose jobs a signal does not reach
    team: str = ""  # `sched.team`: it must exist, and the user must belong to it
    preempts: bool = True  # false: it waits rather than preempt another job
    bank: str = ""  # Flux's `bank`: the job's team if it names one and `team` is empty, and otherwise ignored

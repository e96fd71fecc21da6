"""An array: many tasks of one jobspec, with ids in a row.

A task is only a bit in a bitmap until it is near its turn. Then it is woken: it becomes a job like any other.
The bitmaps hold offsets from the first id.
"""

from msgspec import Struct, field
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.api.schema.messages import Progress, State
from fluxsched.formats.idset import runs
from fluxsched.manager.job import StoredJob

WINDOW = 32  # waiting tasks that the scheduler is shown, or as many as run


class Dropped(Struct):
    """Tasks that ended together without being woken."""

    offsets: BitMap
    state: State
    cause: str
    note: str
    t_end: float


class Array(Struct, dict=True):
    model: StoredJob  # what a task is a copy of, under the first id
    indices: BitMap
    max_running: int
    dormant: BitMap
    held: BitMap = field(default_factory=BitMap)  # of the dormant
    failed: BitMap = field(default_factory=BitMap)  # all that ended without success
    unstarted: BitMap = field(default_factory=BitMap)  # those of them that never ran
    dropped: list[Dropped] = field(default_factory=list)
    retried: bool = False  # so a dormant task may have earlier attempts
    t_end: float | None = None

    def __post_init__(self) -> None:
        self.awake: dict[int, StoredJob] = {}  # by id
        self.admitted: set[int] = set()  # those of them that count against `max_running`
        self.running: set[int] = set()
        self.in_line = BitMap()  # those that wait to be admitted

    @property
    def first(self) -> int:
        return self.model.record.id

    @property
    def size(self) -> int:
        return len(self.indices)

    @property
    def last(self) -> int:
        return self.first + self.size - 1

    @property
    def offsets(self) -> BitMap:
        return BitMap(range(self.size))

    @property
    def room(self) -> int:
        """How many more tasks the scheduler may be shown. A gang has to be seen whole."""
        window = self.size if self.model.record.gang else max(WINDOW, len(self.running)) + len(self.running)
        return min(window, self.max_running or window) - len(self.admitted)

    @property
    def waits_for(self) -> str:
        if self.max_running:
            return f"its array runs at most {self.max_running} at once"
        return "earlier tasks of its array go first"

    def task(self, offset: int) -> StoredJob:
        """A task that is dormant or was dropped, as a job of its own."""
        model = self.model
        record = replace(model.record, id=self.first + offset, index=self.indices[offset])
        record.held = offset in self.held
        if end := next((each for each in self.dropped if offset in each.offsets), None):
            record.state, record.cause, record.note, record.t_end = end.state, end.cause, end.note, end.t_end
        return replace(model, record=record, key=None, siblings=0)

    def ids_of(self, offsets: BitMap) -> list[tuple[int, int]]:
        return [(self.first + first, self.first + last) for first, last in runs(offsets)]

    def stands_for(self, offset: int) -> bool:
        return offset in self.dormant or any(offset in each.offsets for each in self.dropped)

    def drop(self, end: Dropped) -> None:
        self.dormant -= end.offsets
        self.held -= end.offsets
        self.failed |= end.offsets
        self.unstarted |= end.offsets
        last = self.dropped[-1] if self.dropped else None
        if last and (last.cause, last.note) == (end.cause, end.note):  # tasks may be cancelled one by one
            last.offsets |= end.offsets
            last.t_end = end.t_end
        else:
            self.dropped.append(end)

    def revive(self, offsets: BitMap) -> None:
        self.dormant |= offsets
        self.failed -= offsets
        self.unstarted -= offsets
        for end in self.dropped:
            end.offsets -= offsets
        self.dropped = [end for end in self.dropped if end.offsets]
        self.retried, self.t_end = True, None

    def progress(self, offsets: BitMap) -> Progress:
        if len(offsets) < len(self.awake):
            awake = [job_id for offset in offsets if (job_id := self.first + offset) in self.awake]
        else:
            awake = [job_id for job_id in self.awake if job_id - self.first in offsets]
        running = len(self.running.intersection(awake))
        waiting = offsets.intersection_cardinality(self.dormant) + len(awake) - running
        failed = offsets.intersection_cardinality(self.failed)
        return Progress(waiting, running, len(offsets) - waiting - running - failed, failed)

"""A job before and after its grant."""

from math import inf

from msgspec import Struct

from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.allocation import FOREVER, Owner
from fluxsched.core.model.job_state import Stateful
from fluxsched.core.model.orders import QueuedJob
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.queue_entry import QueueEntry
from fluxsched.formats.request import Ask


class Told(Struct, frozen=True, gc=False):
    reason: str
    estimate: float | None


class PendingJob(QueueEntry, kw_only=True):
    ask: Ask
    user: int
    told: Told | None = None  # the annotator's alone; a table of its own would cost far more memory


class RunningJob(Stateful):
    ask: Ask | None  # None: its jobspec could not be read
    user: int
    priority: int
    submitted: float
    placement: Placement
    start: float
    expiration: float  # 0: none
    owner: Owner
    deadline: float = inf  # by when it should have left its state
    note: str = ""  # why it is paused or leaving; empty for a pause by hand
    by_hand: bool = False  # it stays paused until it is resumed by hand
    noted: bool = False  # what its R does not say is stored

    @property
    def gang(self) -> tuple[int, str] | None:
        return (self.user, self.ask.gang.name) if self.ask and self.ask.gang else None


HoldingChange = tuple[float, RunningJob, Placement]
"""From when on a job holds what."""


def public_fields(job: PendingJob | RunningJob, ask: Ask, shape: Shape, duration: float) -> QueuedJob:
    size, only = shape.size, shape.only
    nodes = size.whole or (only.count if only and only.per_node == 1 < only.count else 0)
    limit = duration if duration < FOREVER else inf
    return QueuedJob(
        job.id, job.user, job.priority, job.submitted, limit, nodes, size.cores, size.gpus, ask.queue
    )

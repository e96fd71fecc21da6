"""The room that an entry waits for once it has displaced others."""

from msgspec import Struct

from fluxsched.core.jobs.job_table import JobTable
from fluxsched.core.matching.matcher import Fit
from fluxsched.core.model.allocation import NOMINATION, Owner
from fluxsched.core.model.job_state import HIBERNATING
from fluxsched.core.model.placement import Placement
from fluxsched.core.pending.queue_entry import QueueEntry


class Nomination(Struct):
    entry: QueueEntry
    fit: Fit
    target: Placement
    victims: list[int]
    since: float

    @property
    def owner(self) -> Owner:
        """Of the part of its room that has come free."""
        return Owner(NOMINATION, self.entry.id)

    def due(self, jobs: JobTable) -> float:
        """When its victims should have gone."""
        leaving = filter(None, map(jobs.leaving.get, self.victims))
        return max([self.since, *(job.deadline for job in leaving if job.state is HIBERNATING)])

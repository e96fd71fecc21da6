"""The manager as a whole: the jobs' lives on an inventory, from what was stored and as time passes."""

from msgspec import Raw

from fluxsched.core import AccountSettings
from fluxsched.formats.duration import format_duration
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.manager.draft import Draft, read_draft
from fluxsched.manager.intake import Submission, submit_jobs
from fluxsched.manager.job import (
    StoredJob,
)
from fluxsched.manager.job_index import Saved
from fluxsched.manager.launching import set_deserted
from fluxsched.manager.lifecycle import Lifecycle
from fluxsched.manager.lookup import Archive
from fluxsched.manager.recovery import open_inventory, recover
from fluxsched.manager.settings import ManagerSettings
from fluxsched.manager.stations import place_of


class Manager(Lifecycle):
    def __init__(
        self,
        resources: ResourceSet,
        settings: ManagerSettings,
        saved: Saved,
        now: float,
        reset: bool = False,
        archive: Archive | None = None,
        discovered: bool = False,
    ) -> None:
        """`reset` takes the inventory as it is: it forgets shrinks, and ends the jobs that do not fit it.

        An inventory that was `discovered` may lack GPUs only because their driver fails: jobs outlast that.
        """
        super().__init__(settings, saved, archive)
        self.targets, self.roster = open_inventory(resources, saved, reset, self.index.changes)
        self.targets_changed()
        self.discovered = discovered
        self.accounts = AccountSettings()  # for a scheduler in another process
        recover(self, self.targets, saved, now, reset, discovered)

    def targets_changed(self) -> None:
        self.index.changes.parts |= self.targets.unsaved
        self.targets.unsaved.clear()

    def draft(self, jobspec: Raw) -> Draft:
        return read_draft(jobspec, self.settings, self.targets)

    def submit(
        self, drafts: list[Draft], user: int, priority: int, now: float, hold: bool = False
    ) -> list[StoredJob]:
        return submit_jobs(self, drafts, Submission(user, priority, now, hold=hold))

    @property
    def wake_at(self) -> float:
        return min(self.index.wake_at, self.watches.wake_at)

    def tick(self, now: float) -> None:
        self.watches.tick(now)
        for job in self.index.overdue(now):
            record = job.record
            if job.ending:
                self.finish(job, "cancelled", now)
            elif record.notice:
                self.requeue_hibernated(job, now)
            elif job.unclaimed:
                set_deserted(self, place_of(job), True)
                self.requeue(job, now)
            elif job.laps < job.terms.laps:
                self._hibernate_at_limit(job, now)
            else:
                limit = format_duration(
                    record.duration or (record.expiration or now) - (record.t_start or now)
                )
                self.end(job, "timeout", f"it reached its time limit of {limit}", now)

    def _hibernate_at_limit(self, job: StoredJob, now: float) -> None:
        """A job, with its gang if it has one.

        It has until its limit to save, and then the grace time of any other job."""
        for each in self.index.members(job.gang) if job.record.gang else [job]:
            terms = each.terms
            if each.record.R and not each.record.notice and each.laps < terms.laps:
                each.regrouping = bool(each.record.gang)
                each.lapping, each.laps = True, each.laps + 1
                grace = terms.lap_lead + self.settings.grace
                self.hibernate(each, terms.lap_signal, grace, "it is near its time limit", now)

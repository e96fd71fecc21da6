"""The core's parts, and how a job is tied to its queue and its shape."""

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core.jobs import accounting
from fluxsched.core.jobs.job import HoldingChange, PendingJob, public_fields
from fluxsched.core.jobs.job_table import JobTable
from fluxsched.core.jobs.loans import Loans
from fluxsched.core.jobs.outbox import Outbox
from fluxsched.core.matching.shape import JobShape, Shape, Shapes, ShapeScope
from fluxsched.core.model.decisions import Deny
from fluxsched.core.model.settings import Settings
from fluxsched.core.pending.pending_jobs import PendingJobs
from fluxsched.core.pending.queue_entry import NORMAL, QueueEntry
from fluxsched.core.planning.planner import Planner
from fluxsched.core.policies.queues import Queues
from fluxsched.core.resources.cluster import Cluster
from fluxsched.core.timeline.timeline import Timeline
from fluxsched.formats.constraint import Constraint
from fluxsched.formats.request import Ask


class SchedulerState:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self.settings = settings
        self.cluster = cluster
        self.now = 0.0
        self.epoch = 0  # rises when the hardware changes, which no query copies, and as shapes follow it
        self.timeline = Timeline(cluster)
        self.changes = self.timeline.changes
        self.ledger = accounting.open_ledger(settings.accounts, cluster)
        self.holding_log: list[HoldingChange] | None = None
        self.pending = PendingJobs(cluster, self.changes, self.ledger)
        self.queues = Queues(settings, {})
        self.planner = Planner(self.timeline, self.pending, self.queues, settings)
        self.shapes = Shapes(cluster, settings.search_steps)
        self.jobs = JobTable(self.changes)
        self.loans = Loans(cluster)
        self.outbox = Outbox()
        self.awaits_property = False  # a shape has named a property that the cluster did not have

    def scope(self, ask: Ask, user: int | None) -> ShapeScope:
        scope = self.queues[ask.queue].scope
        return replace(scope, reserved_for=user) if user in self.timeline.calendar.users else scope

    def shape(self, ask: Ask, user: int | None = None) -> JobShape:
        """True to the machine as it is now."""
        scope = self.scope(ask, user) if self.timeline.calendar.users else self.queues[ask.queue].scope
        if (ask.request.constraint or scope.among) and not self.awaits_property:
            self.awaits_property = any(map(self._names_unknown, (ask.request.constraint, scope.among)))
        return self.shapes.get(ask.request, scope)

    def _names_unknown(self, constraint: Constraint | None) -> bool:
        terms = (term for term in constraint.walk() if term.operator == "properties") if constraint else ()
        return any(
            name.removeprefix("^") not in self.cluster.properties for term in terms for name in term.values
        )

    def hopeless(self, shape: Shape) -> str:
        """Why a job of this shape is denied. Where nodes can join, none is."""
        return "" if self.cluster.growing else shape.refusal

    def refresh(self, job: PendingJob) -> None:
        """For a job outside the queue: take up the settings and the calendar as they are now."""
        job.shape, job.duration = self.shape(job.ask, job.user), self.queues[job.ask.queue].duration(job.ask)

    def assign(self, job: PendingJob) -> None:
        """For a waiting job outside the queue: take up the accounts as they are now."""
        if job.payer:
            job.payer.account.team.waiting -= 1
        job.payer = self.ledger.payer_of(job.ask, job.user) if self.ledger else None
        if job.payer:
            job.payer.account.team.waiting += 1

    def rank(self, job: PendingJob) -> None:
        queue, fields = self.queues[job.ask.queue], public_fields(job, job.ask, job.shape, job.duration)
        job.tier, job.rank = NORMAL, queue.rank(fields)
        job.overdue_at = job.submitted + queue.policy.age_limit(fields)

    def allowed_now(self, entry: QueueEntry) -> BitMap:
        return self.timeline.allowed(entry, entry.shape.reach & self.cluster.up, self.now)

    def deny(self, job: PendingJob, note: str) -> None:
        self.jobs.waiting.drop(job)
        self.outbox.append(Deny(job.id, note))

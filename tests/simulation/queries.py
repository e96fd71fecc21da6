"""The daemon's own queries, run a few slices at a time, so that anything can happen between two slices."""

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError, encode
from fluxsched.api.server.scheduler_methods import SchedulerMethods
from fluxsched.core import Annotator
from fluxsched.daemon.job_managers.interface import JobManager
from tests.simulation.checker import require

_MOST_AT_ONCE = 3
_MOST_SLICES = 50_000


class Clock:
    """Stands in for `time`. Every slice seems to take a second, so a query yields after each."""

    def __init__(self):
        self.world, self._readings = None, 0

    def time(self):
        return self.world.now

    monotonic = time

    def perf_counter(self):
        self._readings += 1
        return self._readings


class Queries:
    def __init__(self, world, scheduler):
        self.world, self.scheduler = world, scheduler
        self._open = {}  # the queries under way, by kind
        self._annotator = None

    def forget(self):
        """The conversation has ended."""
        for work in self._open.values():
            work.close()
        self._open, self._annotator = {}, None

    def ask(self):
        kind = self.world.chance.choice(
            [self._front, self._front, self._rest, self._why, self._plan, self._look]
        )
        if self.scheduler.core and kind not in self._open and len(self._open) < _MOST_AT_ONCE:
            self._annotator = self._annotator or Annotator(self.scheduler.core)
            self._open[kind] = work = kind()
            self._go_on(kind, work, 0)

    def _go_on(self, kind, work, slices):
        if self._open.get(kind) is not work:
            return
        world, version = self.world, self.scheduler.core.version
        require(slices < _MOST_SLICES, f"the query {kind.__name__} never ends")
        some = 1 + slices // 4  # it would otherwise be most of the run's events
        try:
            for _ in range(some):
                next(work)
        except StopIteration:
            del self._open[kind]
            world.seen["query"] += 1
            return
        require(self.scheduler.core.version == version, f"the query {kind.__name__} has changed the state")
        world.seen["slice of a query"] += 1
        gap = world.lag() if world.chance.random() < 0.7 else world.chance.expovariate(1)
        world.after(gap, self._go_on, kind, work, slices + some)

    def _annotate(self, work):
        for notes in work:
            self.scheduler.annotate(notes)
            yield

    def _front(self):
        return self._annotate(self._annotator.front(self.world.now))

    def _rest(self):
        return self._annotate(self._annotator.rest())

    def _call(self, method, params):
        """The answer must be one that can be sent."""
        try:
            answer = SchedulerMethods(self.scheduler, JobManager(None)).handlers()[method](None, params)
            if hasattr(answer, "__await__"):
                answer = yield from answer.__await__()
        except ApiError:
            return None
        encode(answer)
        return answer

    def _why(self):
        jobs = list(self.scheduler.exchange.open) + list(self.scheduler.exchange.holding)
        job = self.world.chance.choice(jobs or [0])
        if self.world.chance.random() < 0.2:  # it leaves while it is being explained
            self.world.after(
                self.world.chance.uniform(0, 10) * self.world.lag(), self.world.clients.cancel, [job]
            )
        yield from self._call(wire.WHY, wire.AnyJob(job))

    def _plan(self):
        plan = yield from self._call(wire.PLAN, wire.PlanWish(1000))
        both = {job.id for job in plan.running} & {job.id for job in plan.waiting}
        require(not both, f"the plan has jobs {both} as running and as waiting")

    def _look(self):
        yield from self._call(api.JOBS, api.JobFilter())
        yield from self._call(wire.GRAPH, wire.GraphWish())
        for method in (wire.STATUS, wire.GANGS, wire.RESERVATIONS, api.RESOURCES):
            yield from self._call(method, api.Nothing())

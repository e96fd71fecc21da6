"""What a switch to this scheduler would change in an instance. It only reads."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, field

from fluxsched.core import Core, Decision, Deny, Evict, Hibernate, Inventory, Refused, Stop, events, union
from fluxsched.fluxion import survey, tables
from fluxsched.fluxion.broker import Broker
from fluxsched.fluxion.inherited_marks import read_held, read_marks
from fluxsched.fluxion.site import Marked
from fluxsched.fluxion.survey import ActiveJob
from fluxsched.fluxion.takeover import Takeover
from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.request import Ask, walk
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.formats.scheduling import SchedulingKey, read_scheduling
from fluxsched.formats.topology import Topology
from fluxsched.protocol.acquire import Describe
from fluxsched.protocol.hello import restoration
from fluxsched.protocol.payloads import HelloResponse

_IN_R_LITE = ("slot", "node", "core", "gpu")
_SETTLING = 1.0  # seconds on the trial's clock, in which it decides all that it can


class JobChange(Struct):
    id: int
    user: int
    running: bool
    what: str


class Findings(Struct):
    kept: list[str] = field(default_factory=list)  # settings that mean the same after a switch
    configuration: list[str] = field(default_factory=list)
    inventory: list[str] = field(default_factory=list)
    ended: list[JobChange] = field(default_factory=list)
    changed: list[JobChange] = field(default_factory=list)
    marked: Marked | None = None  # in Fluxion, if it is loaded

    @property
    def differences(self) -> int:
        return len(self.configuration + self.inventory) + len(self.ended + self.changed)


async def check_switch(
    broker: Broker,
    arguments: tables.Arguments,
    take_over: Callable[[dict[str, Any]], Takeover],
    describe: Describe,
    now: float,
) -> Findings:
    """`arguments` are those of Fluxion's modules. Close the broker afterwards: it goes on sending events."""
    configuration = await survey.read_configuration(broker, arguments)
    takeover = take_over(configuration)
    findings = Findings(takeover.taken, takeover.unmatched + takeover.overridden)
    resources = await survey.read_inventory(broker)
    key = _read_key(resources, findings)
    fluxion = await survey.runs_fluxion(broker)
    if fluxion and not configuration.keys() & set(tables.MODULES):
        findings.configuration += _unwritten_defaults(takeover, key)
    topology = describe(resources, key.topology if key else Topology())
    inventory = Inventory.of(resources, await survey.read_up(broker) & resources.ranks, topology)
    core = Core(takeover.settings, inventory)
    jobs = list({job.id: job async for job in survey.active_jobs(broker)}.values())
    if fluxion:
        findings.marked = marked = await read_marks(broker, resources, key, core.cluster)
        findings.kept += _describe_marks(marked)
        for job in jobs:
            if (
                key
                and job.holds_resources
                and _asks_for_devices(job)
                and (held := await read_held(broker, job.id, key))
            ):
                marked.held[job.id] = held
        for name, hosts in marked.properties.items():  # waiting jobs may require them
            core.apply(events.Update(property_add={name: union(map(core.cluster.hosts.ranks, hosts))}), now)
    trial = _Trial(core, findings, now)
    trial.run(jobs, key, configuration, await survey.stopped_queues(broker))
    return findings


def _read_key(resources: ResourceSet, findings: Findings) -> SchedulingKey | None:
    try:
        key = read_scheduling(resources)
    except FormatError as fault:
        findings.inventory.append(f"only nodes, cores and GPUs would be scheduled: {fault}")
        return None
    for kind, count in key.ignored.items() if key else ():
        findings.inventory.append(f"the graph's {count} of type {kind} would not be scheduled")
    return key


def _asks_for_devices(job: ActiveJob) -> bool:
    with suppress(FormatError):
        return any(each.type not in _IN_R_LITE for each in walk(parse_jobspec(job.jobspec).request.resources))
    return False


def _describe_marks(marked: Marked) -> Iterator[str]:
    yield from (f"{path} stays down" for path in sorted(marked.nodes))
    for devices, state in ((marked.down, "down"), (marked.up, "up")):
        for kind, count in Counter(each.type for each in devices).items():
            yield f"{count} of type {kind} stay{'s' * (count == 1)} {state}"
    for name, hosts in marked.properties.items():
        yield f"the property {name} stays on {len(hosts)} node{'s' * (len(hosts) > 1)}"


def _unwritten_defaults(takeover: Takeover, key: SchedulingKey | None) -> Iterator[str]:
    """Fluxion runs with no setting at all, so none of its defaults is taken over."""
    if (policy := takeover.settings.policy) != "fcfs":
        yield f"Fluxion's default queue-policy is fcfs, and the policy would be {policy}: see --policy"
    if key and takeover.match_format != "rv1_nosched":
        yield "Fluxion's default match-format is rv1_nosched, and each R would get its part of the graph"


class _Trial:
    """Gives the jobs to a core whose decisions go nowhere."""

    def __init__(self, core: Core, findings: Findings, now: float) -> None:
        self._core, self._findings, self._now = core, findings, now
        self._jobs: dict[int, ActiveJob] = {}

    def run(
        self,
        jobs: list[ActiveJob],
        key: SchedulingKey | None,
        configuration: dict[str, Any],
        stopped: set[str],
    ) -> None:
        self._jobs = {job.id: job for job in jobs}
        for job in jobs:
            if job.holds_resources:
                self._restore(job, key)
        self._core.apply(events.Recall({}), self._now)
        asks = [(job, ask) for job in jobs if job.waits and (ask := self._read(job, configuration))]
        held = {job.id for job, ask in asks if not job.priority or ask.queue in stopped}
        for job, ask in asks:
            if job.id not in held:
                self._submit(job, ask)
        for decision in self._decide(self._now + _SETTLING):
            if isinstance(decision, Evict | Hibernate):
                self._note(self._findings.ended, decision.id, decision.note)
            elif isinstance(decision, Stop):
                self._note(self._findings.changed, decision.id, "it would be paused for another job")
        for job, ask in asks:  # a held job displaces nobody, but may be denied when it is let go
            if job.id in held:
                self._submit(job, ask)
        for timeout in sorted({0.0} | {ask.gang.timeout for _, ask in asks if ask.gang}):
            self._decide(self._now + timeout + _SETTLING)
        ended = {each.id for each in self._findings.ended}
        self._findings.changed[:] = [each for each in self._findings.changed if each.id not in ended]

    def _note(self, changes: list[JobChange], job_id: int, what: str) -> None:
        job = self._jobs[job_id]
        changes.append(JobChange(job_id, job.user, job.holds_resources, what))

    def _restore(self, job: ActiveJob, key: SchedulingKey | None) -> None:
        described = HelloResponse(job.id, job.priority, job.user, job.events[0].timestamp)
        try:
            restore = restoration(described, job.R, job.current_jobspec(), key)
        except FormatError as fault:
            self._note(self._findings.ended, job.id, f"its resources cannot be read: {fault}")
            return
        self._core.apply(restore, self._now)
        if restore.ask:
            self._note_attributes(job, restore.ask)

    def _read(self, job: ActiveJob, configuration: dict[str, Any]) -> Ask | None:
        try:
            ask = parse_jobspec(job.current_jobspec())
            if refusal := tables.queue_refusal(configuration, ask.queue):
                raise FormatError(refusal)
        except FormatError as fault:
            self._note(self._findings.ended, job.id, str(fault))
            return None
        self._note_attributes(job, ask)
        return ask

    def _note_attributes(self, job: ActiveJob, ask: Ask) -> None:
        """Flux's own schedulers ignore these."""
        plain = msgspec.structs.replace(ask.request, resources=(), constraint=None)
        effects = {
            "start only with its gang": ask.gang and job.waits,
            "be preemptible": self._core.settings.preemption
            and ask.preemption
            and ask.preemption.after is not None,
            "be placed as its sched attributes say": job.waits and plain != type(plain)(()),
        }
        if said := [effect for effect, applies in effects.items() if applies]:
            self._note(self._findings.changed, job.id, "it would " + " and ".join(said))

    def _submit(self, job: ActiveJob, ask: Ask) -> None:
        try:
            self._core.apply(
                events.Submit(job.id, ask, job.user, job.priority, job.events[0].timestamp), self._now
            )
        except Refused as fault:
            self._note(self._findings.ended, job.id, str(fault))

    def _decide(self, until: float) -> list[Decision]:
        decisions = self._core.decide(self._now)
        while self._core.undelivered or self._core.wake_at <= until:
            self._now = max(self._now, min(self._core.wake_at, until))
            decisions += self._core.decide(self._now)
        for decision in decisions:
            if isinstance(decision, Deny):
                self._note(self._findings.ended, decision.id, decision.note)
        return decisions

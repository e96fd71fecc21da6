"""Writes pods as the jobspecs of a gang's members."""

from typing import Any

from msgspec import Struct, field

from fluxsched.formats.errors import FormatError, counted, quoted
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.memory import format_memory
from fluxsched.importers.kubernetes.objects import Number, Raw, read_fields
from fluxsched.importers.kubernetes.pods import Pod
from fluxsched.importers.kubernetes.priorities import job_priority
from fluxsched.importers.kubernetes.quantities import Size

MAX_PODS = 2**16


class PodSet(Struct):
    """Pods that are alike."""

    name: str
    role: str
    count: int
    pod: Pod


class Gang(Struct):
    name: str
    min: int
    roles: dict[str, dict[str, int]] = field(default_factory=dict)  # each one's min, and perhaps max
    floor: Size | None = None
    timeout: int | None = None
    within: str = ""
    priority: int | None = None  # outranks its pods' own

    def attributes(self) -> Raw:
        floor = self.floor or Size()
        amounts = {"cores": floor.cores, "gpus": floor.gpus, "memory": floor.memory and f"{floor.memory}MiB"}
        terms = {
            "name": self.name,
            "min": self.min,
            "roles": self.roles,
            "floor": {name: amount for name, amount in amounts.items() if amount},
            "timeout": self.timeout,
            "within": self.within,
        }
        return {name: value for name, value in terms.items() if value}


class GangTotals(Struct):
    """What must be free for a gang to start: the PodGroup's minMember and minResources."""

    name: str
    members: int
    min_member: int
    cpus: float  # as Kubernetes counts them
    cores: int  # with each pod's rounded up to whole cores
    gpus: int
    memory: int  # MiB

    def __str__(self) -> str:
        return (
            f"gang {quoted(self.name, 256)}: {counted(self.members, 'member')}, minMember {self.min_member}, "
            f"{self.cpus:.10g} CPUs ({counted(self.cores, 'core')}), {counted(self.gpus, 'GPU')}, "
            f"{format_memory(self.memory)} of memory"
        )


class Submission(Struct):
    jobspecs: list[dict[str, Any]] = field(default_factory=list)
    gangs: list[GangTotals] = field(default_factory=list)
    priorities: dict[int, int] = field(
        default_factory=dict
    )  # by index in `jobspecs`, where a class gives one
    notes: list[str] = field(default_factory=list)  # what had no effect

    def add_gang(self, gang: Gang, sets: list[PodSet], deadline: int = 0) -> None:
        if any(other.name == gang.name for other in self.gangs):
            raise FormatError("another gang in these files has the same name")
        self._check_room(sum(pods.count for pods in sets))
        for pods in sets:
            if gang.priority is not None:
                pods.pod.priority = gang.priority
            role = {"role": pods.role} if pods.role else {}
            self.add_pods(pods, {"gang": gang.attributes() | role}, deadline)
        self.gangs.append(_totals(gang, sets))

    def _check_room(self, count: int) -> None:
        if len(self.jobspecs) + count > MAX_PODS:
            raise FormatError(f"at most {MAX_PODS:,} pods can be submitted at once")

    def add_pods(self, pods: PodSet, sched: Raw, deadline: int = 0) -> None:
        self._check_room(pods.count)
        pod = pods.pod
        sched = sched | ({"memory": f"{pod.size.memory}MiB"} if pod.size.memory else {})
        system = {name: value for name, value in (("constraints", pod.constraint), ("sched", sched)) if value}
        duration = min(filter(None, (deadline, pod.deadline)), default=0)
        priority = job_priority(pod.priority)
        for index in range(pods.count):
            if priority is not None:
                self.priorities[len(self.jobspecs)] = priority
            job = {"job": {"name": pods.name if pods.count == 1 else f"{pods.name}-{index}"}}
            resources = build_resources(cores=max(pod.size.cores, 1), gpus=pod.size.gpus)
            self.jobspecs.append(build_jobspec(resources, duration, pod.command or ["true"], job | system))
        if pods.count:
            parse_jobspec(self.jobspecs[-1])


def _totals(gang: Gang, sets: list[PodSet]) -> GangTotals:
    """As Volcano counts: each role's minimum, and then further pods in order, up to the gang's."""
    wanted = {role: limits["min"] for role, limits in gang.roles.items()}
    others = gang.min - sum(wanted.values())
    needed = []
    for pods in sets:
        own = min(pods.count, wanted.get(pods.role, 0))
        more = min(pods.count - own, others)
        wanted[pods.role], others = wanted.get(pods.role, 0) - own, others - more
        needed.append((own + more, pods.pod.size))
    floor = gang.floor or Size()
    return GangTotals(
        gang.name,
        sum(pods.count for pods in sets),
        gang.min,
        max(floor.millicpus, sum(count * size.millicpus for count, size in needed)) / 1000,
        max(floor.cores, sum(count * max(size.cores, 1) for count, size in needed)),
        max(floor.gpus, sum(count * size.gpus for count, size in needed)),
        max(floor.memory, sum(count * size.memory for count, size in needed)),
    )


class _NetworkTopology(Struct, rename="camel"):
    mode: str = "hard"
    highest_tier_name: str = ""
    highest_tier_allowed: Number | None = None


def level_of(network_topology: Raw) -> str:
    """The level that Volcano's networkTopology keeps a gang within. Its soft mode is the default here."""
    wish = read_fields(network_topology, _NetworkTopology, "networkTopology", "")
    if wish.mode == "soft":
        return ""
    tier = wish.highest_tier_allowed
    return wish.highest_tier_name or ("" if tier is None else f"switch{tier if tier > 1 else ''}")

"""What Slurm's accounting records mean as jobs, whichever form sacct wrote them in."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from fluxsched.core import Inventory
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.request import GangTerms, Request
from fluxsched.replay.machines import count_names, has_memory
from fluxsched.replay.requests import Counts, request_for
from fluxsched.replay.trace import NEVER_RAN, UNFINISHED, Job, Trace, job_name

Tres = Mapping[str, int]
"""Trackable resources by Slurm's names, such as cpu and gres/gpu:a100. Memory is in MiB."""

_READ = {"node", "cpu", "gres/gpu", "gres/shard", "gres/mps"}
_ONLY_MEASURED = {"billing", "energy", "vmem", "pages", "fs/disk", "gres/gpumem", "gres/gpuutil"}
_MPS_IN_A_GPU = 100


class Record(Struct, gc=False):
    """One run of a job, or of a component of a heterogeneous job. An unknown time is negative."""

    name: str
    state: str
    submit: float
    eligible: float
    start: float
    run: float
    limit: float
    tres: Tres
    user: str
    account: str = ""
    cluster: str = ""
    partition: str = ""
    unread: tuple[str, ...] = ()  # what else it had that bears on where or when it ran


def add_records(trace: Trace, records: list[Record], machine: Inventory | None, gpu_parts: int) -> None:
    runs: dict[tuple[str, str], dict[tuple[float, float], Record]] = defaultdict(dict)
    for record in records:
        if record.state == "PENDING":
            trace.skipped[NEVER_RAN] += 1
            continue
        starts = runs[record.cluster, record.name]
        earlier = starts.setdefault((record.start, record.submit), record)
        if earlier is not record:  # dumps of two periods overlap, and the later has seen more of the run
            trace.skipped["a repeated row"] += 1
            starts[record.start, record.submit] = max(earlier, record, key=lambda each: each.run)
    records = [record for starts in runs.values() for record in starts.values()]
    sizes = _Sizes(trace, records, machine, gpu_parts)
    together: dict[tuple[str, str, int], list[Job]] = defaultdict(list)
    for (cluster, name), starts in runs.items():
        jobs = [job for _, record in sorted(starts.items()) if (job := _add(trace, record, sizes))]
        for earlier_run, job in pairwise(jobs):
            job.after = earlier_run
            trace.remarks["Requeued, so each run is a job that arrives after the one before has ended"] += 1
        leader, plus, offset = name.partition("+")
        for number, job in enumerate(jobs) if plus and offset else ():
            together[cluster, leader, number].append(job)
    for key, components in together.items():
        terms, arrival = GangTerms(repr(key), len(components), 0.0), max(job.submit for job in components)
        for job in components:
            job.ask, job.submit = replace(job.ask, gang=terms), arrival
    if len({record.partition for record in records} - {""}) > 1:
        trace.notes.append("Replayed without partitions: any job may run on any node that holds it.")
    if len({record.cluster for record in records} - {""}) > 1:
        trace.notes.append("The dump has several clusters, and all their jobs share one machine.")


def _add(trace: Trace, record: Record, sizes: "_Sizes") -> Job | None:
    try:
        job = trace.add(
            job_name(record.name),
            record.submit,
            record.run,
            record.limit,
            sizes.request(record.tres),
            record.user,
            started=record.start,
            eligible=record.eligible,
            team=record.account,
        )
    except FormatError as fault:
        raise FormatError(f"job {quoted(record.name)}: {fault}") from None
    if job:
        trace.remarks[UNFINISHED] += record.state in ("RUNNING", "SUSPENDED")
        for what in (*record.unread, *sizes.unread(record.tres)):
            trace.leave_out(what)
    return job


def _amount(tres: Tres, name: str) -> int:
    """Slurm lists an amount as a whole, for each model, or both."""
    return tres.get(name) or sum(count for each, count in tres.items() if each.startswith(f"{name}:"))


def _count_name(kind: str) -> str:
    """`license/solver@server`, `gres/solver` and `bb/solver` are all the count `solver`."""
    return kind.partition("/")[2].partition("@")[0]


def _counts(tres: Tres, known: set[str]) -> Counts:
    kinds = {name.partition(":")[0] for name in tres} - _READ if known else ()
    named = ((_count_name(kind), _amount(tres, kind)) for kind in kinds)
    return tuple(sorted((name, amount) for name, amount in named if amount and name in known))


class _Sizes:
    """Turns TRES into requests. What a CPU or a shard is worth shows only in the dump as a whole."""

    def __init__(
        self, trace: Trace, records: list[Record], machine: Inventory | None, gpu_parts: int
    ) -> None:
        sizes = list({id(record.tres): record.tres for record in records if record.run > 0}.values())
        self._has_memory = has_memory(machine)
        self._cluster_counts, self._node_counts = count_names(machine)
        self._threads = _threads_in_a_core(sizes, machine, trace.notes) if machine else 1
        self._in_a_gpu: dict[str, float] = {}
        for kind, least in (("shard", 1), ("mps", _MPS_IN_A_GPU)):
            amounts = (_amount(tres, f"gres/{kind}") / (tres.get("node") or 1) for tres in sizes)
            if most := max(amounts, default=0):
                parts = self._in_a_gpu[f"gres/{kind}"] = gpu_parts or max(most, least)
                if not gpu_parts:
                    trace.notes.append(f"A GPU is taken to have gres/{kind}={parts:g}; --gpu-parts sets it.")

    def request(self, tres: Tres) -> Request | None:
        nodes, gpus, share = tres.get("node", 0), _amount(tres, "gres/gpu"), 1.0
        for kind, parts in self._in_a_gpu.items():
            if not gpus and (on_a_node := _amount(tres, kind) / (nodes or 1) / parts):
                cards = math.ceil(on_a_node)
                gpus, share = cards * (nodes or 1), max(math.floor(on_a_node / cards * 1000), 1) / 1000
        memory = tres.get("mem", 0) * self._has_memory
        cores = math.ceil(tres.get("cpu", 0) / self._threads)
        counts, node_counts = (_counts(tres, names) for names in (self._cluster_counts, self._node_counts))
        return request_for(
            nodes, cores, gpus, memory=memory, gpu_share=share, counts=counts, node_counts=node_counts
        )

    def unread(self, tres: Tres) -> set[str]:
        found, known = set(), self._cluster_counts | self._node_counts
        for name, count in tres.items():
            kind, _, model = name.partition(":")
            if kind == "mem":
                if count and not self._has_memory:
                    found.add("memory, since the machine's is not known")
            elif kind == "gres/gpu" and model:
                found.add("GPU models")
            elif count and kind not in _READ | _ONLY_MEASURED and _count_name(kind) not in known:
                found.add(f"{quoted(kind)}, since the machine has no count of that name")
        return found


def _threads_in_a_core(sizes: list[Tres], machine: Inventory, notes: list[str]) -> int:
    """Slurm's CPUs are hardware threads wherever a core has several."""
    cores = max(entry.cores.bit_count() for entry in machine.entries)
    known = [(tres["cpu"], tres["node"]) for tres in sizes if tres.get("cpu") and tres.get("node")]
    most = max((cpus / nodes for cpus, nodes in known), default=0)
    if most <= cores:
        return 1
    seen = f"Jobs had up to {most:g} CPUs on a node, and the largest node has {cores} cores"
    for threads in (2, 4, 8):
        in_whole_cores = most <= threads * cores and not any(cpus % threads for cpus, _ in known)
        if most == threads * cores or (threads == 2 and in_whole_cores):
            notes.append(f"{seen}, so {threads} CPUs are taken as the threads of one core.")
            return threads
    notes.append(f"{seen}. If Slurm counts threads, give the nodes that many cores.")
    return 1

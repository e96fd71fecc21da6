"""Every reason for which a waiting job is kept from the scheduler."""

from collections import deque

from fluxsched.manager.dependencies import Dependency
from fluxsched.manager.gates import MET, Gate, Watches
from fluxsched.manager.job import StoredJob
from fluxsched.manager.job_index import JobIndex
from fluxsched.manager.stations import Stations

_HELD = "it is held"
_REGROUPING = "it starts again with its gang, whose other members are still stopping"
_DESERTED = "its user's launcher is not running: start it with `fluxsched launcher`"
_NO_GPUS = "this host's GPUs were not found: see the daemon's log, and restart it once they work"


class Withholding:
    def __init__(self, index: JobIndex, watches: Watches, stations: Stations) -> None:
        self._index, self._watches, self._stations = index, watches, stations
        self.gpus_missing = False
        self.jobs: dict[int, None] = {}
        self.gates: dict[int, Gate] = {}
        self.decided: deque[Gate] = deque()

    def reason(self, job: StoredJob) -> str:
        record = job.record
        if record.state != "pending":
            return ""
        if record.held:
            return _HELD
        if job.gate:
            return self.gates[job.gate].reason
        if self.gpus_missing and record.gpus:
            return _NO_GPUS
        if job.regrouping:
            return _REGROUPING
        if record.batch and self._stations.of(job).deserted:
            return _DESERTED
        if job.array and record.id not in (array := self._index.arrays[job.array]).admitted:
            return array.waits_for
        return ""

    def review(self, job: StoredJob) -> bool:
        """Call it when a reason may have come or gone. Returns whether the record has changed."""
        record, reason = job.record, self.reason(job)
        if reason == (record.reason_pending if record.id in self.jobs else ""):
            return False
        record.reason_pending, record.t_estimate = reason, None  # what the scheduler said no longer holds
        if reason:
            self.jobs[record.id] = None
        else:
            del self.jobs[record.id]
        self._index.touched[record.id] = job
        return True

    def put_behind_gate(
        self, members: dict[int, StoredJob], dependencies: tuple[Dependency, ...], now: float
    ) -> None:
        """An array's model is among the `members` under its first id negated."""
        number = next(iter(members))
        gate = Gate(self._watches, self.decided.append)
        gate.set_up(dependencies, now)
        if gate.verdict == MET:
            return
        while number in self.gates:  # a job that is retried alone may have left others behind one
            number += 2**53
        self.gates[number], gate.members = gate, members
        for job in members.values():
            job.gate = number
        if gate.verdict:
            gate.reason = gate.verdict
            self.decided.append(gate)

    def leave_gate(self, key: int, job: StoredJob) -> None:
        number, job.gate = job.gate, 0
        if (gate := self.gates.get(number)) and gate.members.pop(key, None) and not gate.members:
            del self.gates[number]
            gate.close(gate.verdict or MET)

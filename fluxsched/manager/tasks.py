"""Wakes the tasks of arrays as their turn comes near, and keeps each array's account of them."""

from collections import Counter
from collections.abc import Callable

from pyroaring import BitMap

from fluxsched.api.schema.messages import succeeded
from fluxsched.manager.arrays import Array, Dropped
from fluxsched.manager.gates import Watches
from fluxsched.manager.job import StoredJob, carry_attempts
from fluxsched.manager.job_index import JobIndex
from fluxsched.manager.lookup import Lookup
from fluxsched.manager.stations import Stations
from fluxsched.manager.withholding import Withholding


class Tasks:
    def __init__(
        self, index: JobIndex, lookup: Lookup, watches: Watches, stations: Stations, withholding: Withholding
    ) -> None:
        self._index, self._lookup, self._watches = index, lookup, watches
        self._stations, self._withholding = stations, withholding
        self.dormant_by_user: Counter[int] = Counter()
        self.stirred: dict[int, Array] = {}  # these may have room for more tasks
        self.on_dropped: Callable[[Array, BitMap], None] = lambda array, offsets: None

    def add(self, array: Array) -> None:
        self._index.arrays[array.first] = self.stirred[array.first] = array
        self._index.ended_arrays.pop(array.first, None)
        self._stations.enter(array.model)
        self.dormant_by_user[array.model.record.user] += len(array.dormant)

    def changed(self, array: Array) -> None:
        self._index.changes.arrays[array.first] = self.stirred[array.first] = array

    def place(self, job: StoredJob) -> None:
        """A task is awake, and may have been held, let go, started or put back."""
        array, job_id = self._index.arrays[job.array], job.record.id
        array.awake[job_id] = job
        self.stirred[array.first] = array
        if job.record.R:
            array.admitted.add(job_id)
            array.running.add(job_id)
            return
        array.running.discard(job_id)
        if job.record.held:
            array.admitted.discard(job_id)
            array.in_line.discard(job_id - array.first)
        elif job_id not in array.admitted:
            array.in_line.add(job_id - array.first)

    def ended(self, job: StoredJob, now: float) -> None:
        record = job.record
        array = self._index.arrays[job.array]
        offset = record.id - array.first
        del array.awake[record.id]
        array.admitted.discard(record.id)
        array.running.discard(record.id)
        array.in_line.discard(offset)
        if not succeeded(record):
            array.failed.add(offset)
            if record.t_start is None:
                array.unstarted.add(offset)
        self._end_if_empty(array, now)

    def _end_if_empty(self, array: Array, now: float) -> None:
        self.changed(array)
        if not (array.awake or array.dormant):
            array.t_end = now
            self._index.ended_arrays[array.first] = self._index.arrays.pop(array.first)
            self._withholding.leave_gate(-array.first, array.model)
            self._stations.leave(array.model)

    def wake(self, array: Array, offset: int, admit: bool = False) -> StoredJob:
        job = array.task(offset)
        if array.retried:
            carry_attempts(self._lookup.ended(job.record.id), job)
        array.dormant.remove(offset)
        array.held.discard(offset)
        self.dormant_by_user[job.record.user] -= 1
        if admit:
            array.admitted.add(job.record.id)
        if job.gate:
            self._withholding.gates[job.gate].members[job.record.id] = job
        self._index.add(job)
        self._stations.enter(job)
        self.place(job)
        self._withholding.review(job)
        self._index.changed(job)
        self.changed(array)
        return job

    def admit(self, array: Array) -> None:
        """Show the scheduler as many tasks as the array has room for, the lowest first."""
        if array.model.gate or (room := array.room) <= 0:
            return
        if array.model.record.gang and any(job.regrouping for job in array.awake.values()):
            return
        ready = array.dormant - array.held if array.held else array.dormant
        for offset in sorted([*array.in_line[:room], *ready[:room]])[:room]:
            if job := array.awake.get(array.first + offset):
                array.in_line.remove(offset)
                array.admitted.add(job.record.id)
                if self._withholding.review(job):
                    self._index.observer(job.record)
            else:
                self.wake(array, offset, admit=True)

    def drop(self, array: Array, offsets: BitMap, like: Dropped) -> BitMap:
        """End those of these tasks that are dormant, as `like` says. Returns them."""
        if offsets := offsets & array.dormant:
            array.drop(Dropped(offsets.copy(), like.state, like.cause, like.note, like.t_end))
            self.dormant_by_user[array.model.record.user] -= len(offsets)
            self._end_if_empty(array, like.t_end)
            self._watches.dropped(array, offsets)
            self.on_dropped(array, offsets)
        return offsets

    def revive(self, array: Array, offsets: BitMap) -> None:
        """These tasks have ended, and are to wait again."""
        if array.t_end is not None:
            self.add(array)
        array.revive(offsets)
        self.dormant_by_user[array.model.record.user] += len(offsets)
        self.changed(array)

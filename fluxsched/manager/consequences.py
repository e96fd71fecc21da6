"""What follows from other jobs' changes. It is worked off before the scheduler or the store hears of them."""

from pyroaring import BitMap

from fluxsched.manager.arrays import Dropped
from fluxsched.manager.gates import Gate
from fluxsched.manager.job import GangKey
from fluxsched.manager.lifecycle import Lifecycle


def catch_up(manager: Lifecycle, now: float) -> None:
    """In a loop and not by recursion, since one failure may end a long chain of dependents."""
    watches, decided, tasks = manager.watches, manager.withholding.decided, manager.tasks
    while watches.due or decided:
        watches.settle(now)
        while decided:
            _pass_gate(manager, decided.popleft(), now)
    while manager.regrouping:
        _regroup(manager, manager.regrouping.pop())
    for array in list(tasks.stirred.values()):
        tasks.admit(array)
    tasks.stirred.clear()


def _pass_gate(manager: Lifecycle, gate: Gate, now: float) -> None:
    for key, job in list(gate.members.items()):
        manager.withholding.leave_gate(key, job)
        if key < 0:
            manager.tasks.changed(array := manager.index.arrays[-key])
            if gate.verdict:
                end = Dropped(BitMap(), "cancelled", "dependency", gate.verdict, now)
                manager.tasks.drop(array, array.dormant, end)
        elif gate.verdict:
            manager.finish(job, "cancelled", now, "dependency", gate.verdict)
        else:
            manager.reconsider(job)
            manager.index.changed(job)


def _regroup(manager: Lifecycle, gang: GangKey) -> None:
    members = manager.index.by_gang.get(gang, {}).values()
    if not any(job.record.R and job.regrouping for job in members):
        for job in [job for job in members if job.regrouping]:
            job.regrouping = False
            manager.reconsider(job)
            manager.index.changed(job)

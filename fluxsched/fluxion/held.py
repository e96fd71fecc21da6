"""Why Flux has not asked the scheduler for a job: a dependency, a hold, a stopped queue, or its end."""

from msgspec import Struct

from fluxsched.fluxion.broker import Broker, Refusal

_DEPEND, _PRIORITY, _SCHED, _RUN, _CLEANUP, _INACTIVE = 2, 4, 8, 16, 32, 64
_RESULTS = {1: "it has completed", 2: "it has failed", 4: "it was cancelled", 8: "it ran out of time"}
_CANCELLED = 4
_CONDITIONS = {
    "after-start": "to start",
    "after-finish": "to end",
    "after-success": "to succeed",
    "after-failure": "to fail",
    "after-except": "to end with an exception",
}
_MOST_NAMED = 8


class _Job(Struct):
    userid: int
    state: int
    urgency: int = 16
    priority: int | None = None
    queue: str = ""
    dependencies: list[str] = []
    result: int = 0
    exception_type: str = ""
    exception_note: str = ""


class _Found(Struct):
    job: _Job


class _Queue(Struct):
    start: bool = True
    stop_reason: str = ""
    parent: str = ""


class Held(Struct):
    user: int
    state: str  # as the clients' job records have it
    reason: str


async def explain_held(broker: Broker, job_id: int) -> Held | None:
    """None if Flux has no such job."""
    try:
        wanted = {"id": job_id, "attrs": list(_Job.__struct_fields__)}
        job = (await broker.get(_Found, "job-list.list-id", wanted)).job
    except Refusal:
        return None
    if job.state == _INACTIVE:
        ending = _RESULTS.get(job.result, "it has ended") + (job.exception_note and f": {job.exception_note}")
        state = "denied" if job.exception_type == "alloc" else "done"
        return Held(job.userid, "cancelled" if job.result == _CANCELLED else state, ending)
    if job.state in (_RUN, _CLEANUP):
        return Held(job.userid, "running", "it is ending")
    reasons = []
    if job.state == _DEPEND and job.dependencies:
        more = len(job.dependencies) - _MOST_NAMED
        named = ", ".join(map(_dependency, job.dependencies[:_MOST_NAMED]))
        reasons.append(f"it has a dependency: it waits for {named}" + f" and {more} more" * (more > 0))
    if job.urgency == 0:
        reasons.append(f"it is on hold: `flux job urgency {job_id} default` releases it")
    elif job.state == _PRIORITY:
        reasons.append("Flux's priority plugin has not given it a priority yet")
    elif job.state == _SCHED and job.priority == 0:
        reasons.append("it is on hold: Flux's priority plugin has given it priority 0")
    if stopped := await _stopped_queue(broker, job.queue):
        reasons.append(stopped)
    return Held(job.userid, "pending", "; ".join(reasons) or "Flux has not passed it to the scheduler yet")


def _dependency(description: str) -> str:
    kind, _, value = description.partition("=")
    return f"job {value} {_CONDITIONS[kind]}" if kind in _CONDITIONS else description


async def _stopped_queue(broker: Broker, name: str) -> str:
    """A virtual queue's jobs also wait for its parent."""
    try:
        queue = await broker.get(_Queue, "job-manager.queue-status", {"name": name} if name else {})
    except Refusal:
        return f"its queue, {name}, has been removed" if name else ""
    if queue.parent and (stopped := await _stopped_queue(broker, queue.parent)):
        return stopped
    if queue.start:
        return ""
    return f"the queue {name and name + ' '}is stopped" + (queue.stop_reason and f": {queue.stop_reason}")

"""A PodGroup's status, as the controllers of its kind expect it."""

import time
from collections import Counter
from typing import Any

from fluxsched.kubernetes.groups import VOLCANO
from fluxsched.kubernetes.objects import timestamp
from fluxsched.kubernetes.pods import Group

_OUR_CONDITIONS = ("Scheduled", "Unschedulable")


def status_change(group: Group, admits: bool) -> dict[str, Any]:
    """The fields that differ from what the server has. `admits`: whether to let Volcano's groups in."""
    if not group.terms:
        return {}
    if group.api == VOLCANO:
        wanted = _volcano(group, admits)
    else:
        wanted = _coscheduling(group) if group.is_ours else {}
        if wanted == group.written:  # its own controller may be running too, and then has the last word
            return {}
    changed = {
        key: value for key, value in wanted.items() if (value or None) != (group.status.get(key) or None)
    }
    return wanted if changed else {}


def _counts(group: Group) -> dict[str, int]:
    phases = Counter(pod.phase for pod in group.members)
    return {phase.lower(): phases[phase] for phase in ("Running", "Succeeded", "Failed")}


def _coscheduling(group: Group) -> dict[str, Any]:
    assert group.terms
    counts, least, phase = _counts(group), group.terms.least, group.status.get("phase")
    running, succeeded, failed = counts.values()
    if phase in ("Finished", "Failed") and not group.members:
        return {}
    if succeeded >= least:
        phase = "Finished"
    elif failed and failed + succeeded == len(group.members) >= least:
        phase = "Failed"
    elif running + succeeded >= least:
        phase = "Running"
    else:
        phase = "Scheduling" if len(group.members) >= least else "Pending"
    began = group.status.get("scheduleStartTime") or (group.written or {}).get("scheduleStartTime")
    is_over = phase in ("Finished", "Failed")
    began = began or timestamp(time.time()) if group.started else began if is_over else None
    return {"phase": phase, "scheduleStartTime": began, **counts}


def _volcano(group: Group, admits: bool) -> dict[str, Any]:
    """Its job controller makes no pods until the phase has left Pending."""
    assert group.terms
    phase, counts = group.status.get("phase") or "Pending", _counts(group)
    if not group.is_ours or (phase == "Completed" and not group.members):
        return {"phase": "Inqueue"} if admits and phase == "Pending" else {}
    if group.started:
        return {
            "phase": "Running",
            **counts,
            "conditions": _conditions(group, "Scheduled", "MinimumBound", ""),
        }
    if counts["succeeded"] == len(group.members) >= group.terms.least:
        return {"phase": "Completed", **counts}
    wanted: dict[str, Any] = {"phase": "Inqueue", **counts}
    if reason := group.timed_out or min(
        (pod.reason for pod in group.members if pod.waits and pod.reason), default=""
    ):
        wanted["conditions"] = _conditions(group, "Unschedulable", "NotEnoughResources", reason)
    return wanted


def _conditions(group: Group, kind: str, reason: str, message: str) -> list[Any]:
    old = group.status.get("conditions")
    old = [each for each in old if isinstance(each, dict)] if isinstance(old, list) else []
    ours = [each for each in old if each.get("type") in _OUR_CONDITIONS]
    if [(each["type"], each.get("message", "")) for each in ours] == [(kind, message)]:
        return old
    condition = {"type": kind, "status": "True", "reason": reason, "message": message}
    condition |= {"lastTransitionTime": timestamp(time.time()), "transitionID": group.uid}
    return [*(each for each in old if each not in ours), condition]

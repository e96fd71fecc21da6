"""Reads PodGroups of either kind."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.members import level_of
from fluxsched.importers.kubernetes.pod_groups import PodGroupSpec
from fluxsched.kubernetes.objects import PodGroupObject
from fluxsched.kubernetes.pods import Group, Terms
from fluxsched.kubernetes.sizes import MEBIBYTE, Size, quantities

COSCHEDULING = "scheduling.x-k8s.io/v1alpha1"
VOLCANO = "scheduling.volcano.sh/v1beta1"

_STARTED_PHASES = ("Running", "Unknown", "Finished", "Completed", "Failed")


def _read_terms(raw: Any) -> Terms:
    try:
        spec = msgspec.convert(raw or {}, PodGroupSpec)
    except msgspec.ValidationError as fault:
        raise FormatError(str(fault)) from None
    least, floor = max(spec.min_member, 1), dict(quantities(spec.floor()))
    if floor.get("memory", 0) % MEBIBYTE:  # each member's memory is rounded down, and they must fill it
        floor["memory"] = max(0, floor["memory"] - least * MEBIBYTE)
    return Terms(
        least,
        tuple(sorted(spec.role_minimums().items())),
        Size.of(floor.items()),
        spec.schedule_timeout_seconds,
        level_of(spec.network_topology),
        spec.priority_class_name,
    )


class Groups:
    """The groups of one kind, and a sink for their watch."""

    def __init__(self, api: str, changed: Callable[[Group, bool], None]) -> None:
        """`changed` is also told whether the group's terms have."""
        self.api, self._changed = api, changed
        self.all: dict[str, Group] = {}

    def get(self, key: str) -> Group:
        return self.all.get(key) or self.all.setdefault(key, Group(self.api, key))

    def known(self) -> Iterable[str]:
        return [key for key, group in self.all.items() if group.uid]

    def put(self, key: str, item: PodGroupObject) -> None:
        group = self.get(key)
        before = group.terms, group.fault
        group.status = item.status if isinstance(item.status, dict) else {}
        if group.uid != item.metadata.uid:
            group.uid = item.metadata.uid
            group.started |= group.status.get("phase") in _STARTED_PHASES
            group.started |= bool(group.status.get("scheduleStartTime"))
        try:
            group.terms, group.fault = _read_terms(item.spec), ""
        except FormatError as fault:
            group.terms, group.fault = None, str(fault)
        self._changed(group, (group.terms, group.fault) != before)

    def drop(self, key: str) -> None:
        if group := self.all.get(key):
            group.terms, group.fault, group.uid, group.status = None, "", "", {}
            self._changed(group, True)
            self.forget_if_empty(group)

    def forget_if_empty(self, group: Group) -> None:
        if not group.uid and not group.members:
            self.all.pop(group.key, None)

"""PodGroups of either kind, as gangs."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct, field

from fluxsched.formats.errors import FormatError
from fluxsched.importers.kubernetes.members import level_of
from fluxsched.importers.kubernetes.pod_groups import PodGroupSpec
from fluxsched.kubernetes.demands import quantities
from fluxsched.kubernetes.inventory import MEBIBYTE, Size
from fluxsched.kubernetes.objects import PodGroupObject
from fluxsched.kubernetes.pods import Pod, Stage

COSCHEDULING = "scheduling.x-k8s.io/v1alpha1"
VOLCANO = "scheduling.volcano.sh/v1beta1"

_OTHER_ROLE = "other"
_STARTED_PHASES = ("Running", "Unknown", "Finished", "Completed", "Failed")
_LONGEST_NAME = 256
_NO_FLOOR = Size.of(())


class Terms(Struct, frozen=True):
    least: int
    roles: tuple[tuple[str, int], ...]
    floor: Size
    timeout: int | None
    within: str
    priority_class: str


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


class Group(Struct, eq=False):
    """It exists from when its object or a pod that names it is first seen."""

    api: str
    key: str
    terms: Terms | None = None
    fault: str = ""  # why its object cannot be used
    uid: str = ""  # empty while there is no object
    status: dict[str, Any] = field(default_factory=dict)
    members: set[Pod] = field(default_factory=set)  # with those that have ended, until they are deleted
    succeeded: Counter[str] = field(default_factory=Counter)  # by role
    held: dict[Pod, None] = field(default_factory=dict)
    started: bool = False  # its minimum was bound, and some member has run ever since
    short_since: float | None = None  # from when only a part of its minimum has had nodes
    timed_out: str = ""  # the scheduler's words, until more members come
    is_ours: bool = False  # one of our pods has named it
    written: dict[str, Any] | None = None  # the status last sent

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    @property
    def path(self) -> str:
        return f"/apis/{self.api}/namespaces/{self.namespace}/podgroups/{self.name}"

    @property
    def absence(self) -> str:
        """Why its pods cannot be scheduled, if there are no terms."""
        about = f"its PodGroup {self.key} ({self.api})"
        return f"{about} is invalid: {self.fault}" if self.fault else f"{about} does not exist"

    @property
    def has_floor(self) -> bool:
        return bool(self.terms and self.terms.floor != _NO_FLOOR and not self.succeeded.total())

    def placed(self, *stages: Stage) -> list[Pod]:
        return [pod for pod in self.members if pod.stage in stages and not pod.terminating]

    def _minimums(self) -> tuple[int, dict[str, int]]:
        """Members that have succeeded need not run again."""
        assert self.terms
        roles = {role: max(0, least - self.succeeded[role]) for role, least in self.terms.roles}
        return max(1, self.terms.least - self.succeeded.total()), roles

    def suffices(self, pods: list[Pod]) -> bool:
        least, roles = self._minimums()
        by_role = Counter(pod.role for pod in pods)
        return len(pods) >= least and all(by_role[role] >= number for role, number in roles.items())

    def attributes(self, role: str, usual_timeout: int) -> dict[str, Any]:
        """A member's `sched.gang`."""
        assert self.terms
        (least, roles), terms, floor = self._minimums(), self.terms, self.terms.floor
        timeout = terms.timeout or usual_timeout
        gang: dict[str, Any] = {"name": self.key[-_LONGEST_NAME:], "min": least, "timeout": timeout}
        if roles:
            gang["roles"] = {name: {"min": number} for name, number in ({_OTHER_ROLE: 0} | roles).items()}
            gang["role"] = role if role in roles else _OTHER_ROLE
        if self.has_floor:
            gang["floor"] = {
                "millicores": floor.millicores,
                "gpus": floor.gpus,
                "memory": f"{floor.memory}MiB",
                "counts": dict(floor.counts),
            }
        if terms.within:
            gang["within"] = terms.within
        return gang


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

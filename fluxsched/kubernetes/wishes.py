"""What to ask of the scheduler for a pod, given its group, its team, its volumes and the pods around it."""

import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import format_idset
from fluxsched.kubernetes.constraints import NOTHING, NodeSet
from fluxsched.kubernetes.jobspecs import Wish, shared
from fluxsched.kubernetes.picture import Picture
from fluxsched.kubernetes.pods import Pod

Teams = Mapping[str, Sequence[str]]
"""Each team's namespaces, in the order of the configuration."""

_NOBODY = 2**32 - 1
_FIRST_USER = 2**31  # above any real user's id


@lru_cache(4096)
def _user_of(namespace: str) -> int:
    return _FIRST_USER + zlib.crc32(namespace.encode()) % (_NOBODY - _FIRST_USER)


def user_of(pod: Pod) -> int:
    """A namespace stands for a user in caps and fair share."""
    return _user_of(pod.namespace) if pod.ours else _NOBODY


class Wishes:
    def __init__(self, picture: Picture, teams: Teams) -> None:
        self._picture = picture
        self.set_teams(teams)

    def set_teams(self, teams: Teams) -> None:
        self._teams_of: dict[str, list[str]] = {}
        for team, namespaces in teams.items():
            for namespace in namespaces:
                self._teams_of.setdefault(namespace, []).append(team)
        for team, namespaces in teams.items():
            if not namespaces:
                self._teams_of.setdefault(team, []).append(team)

    def of_waiting(self, pod: Pod) -> Wish:
        """Raises FormatError, with the reason, for a pod that cannot be asked for yet."""
        demand, group = pod.demand, pod.group
        if demand.gates:
            raise FormatError(
                f"it waits for its spec.schedulingGates to be removed: {', '.join(demand.gates)}"
            )
        if demand.refusal:
            raise FormatError(demand.refusal)
        if group and (group.timed_out or not group.terms):
            raise FormatError(group.timed_out or group.absence)
        named = self._picture.nodes.named
        avoided = format_idset(BitMap(named[name].rank for name in pod.avoids)) if pod.avoids else ""
        return self._wish(pod, self._team(pod), self._node_set(pod).name, avoided)

    def of_placed(self, pod: Pod) -> Wish:
        try:
            team = self._team(pod)
        except FormatError:
            team = ""
        node_set = pod.node_set
        if not (pod.group and pod.group.has_floor):
            node_set = None
        elif node_set is None:  # a floor is kept on the nodes that the running members could use
            node_set = self._picture.node_sets.assign(pod, pod.demand.rules, NOTHING)
        return self._wish(pod, team, node_set.name if node_set else "", "")

    def _wish(self, pod: Pod, team: str, node_set: str, avoided: str) -> Wish:
        picture, demand, group = self._picture, pod.demand, pod.group
        gang, priority = b"", demand.priority
        # The members of a job that restarts must not be taken for further members of the one that is going.
        if group and group.terms and not pod.terminating:
            gang = msgspec.json.encode(group.attributes(pod.role, picture.settings.gang_timeout))
            priority = picture.priorities.get(group.terms.priority_class, priority)
        deadline = min(filter(None, (demand.deadline, picture.job_deadlines.get(pod.job))), default=0)
        preemptible = pod.terminating or (pod.evictable and not pod.spared)
        locks = tuple(picture.locks.name_of[term] for term in pod.locks)
        return shared(
            Wish(
                demand.requests,
                priority,
                deadline,
                preemptible,
                demand.preempts,
                locks,
                team,
                gang,
                node_set,
                avoided,
            )
        )

    def _node_set(self, pod: Pod) -> NodeSet:
        picture, rules = self._picture, pod.demand.rules
        affinities, sole_claims = picture.volumes.of(pod)
        if affinities:
            rules = replace(rules, volumes=affinities)
        return picture.node_sets.assign(pod, rules, picture.repulsion.bearing_on(pod, sole_claims))

    def _team(self, pod: Pod) -> str:
        if not pod.ours:
            return ""
        teams, label = self._teams_of.get(pod.namespace, ()), self._picture.settings.team_label
        wanted = pod.labels.get(label)
        if wanted and wanted not in teams:
            raise FormatError(
                f"its label {label} names {quoted(wanted)}, which is no team of namespace {pod.namespace}"
            )
        return wanted or next(iter(teams), "")

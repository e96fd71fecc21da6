"""Fluxion's settings as this scheduler's, with the same meaning. Ours win where they are given."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from fluxsched.core import QueueSpec, Settings
from fluxsched.fluxion.tables import LINE_OPTIONS, QMANAGER, RESOURCE, Options, options, pairs, table
from fluxsched.formats.constraint import Constraint
from fluxsched.formats.scheduling import MatchFormat

_POLICIES = ("fcfs", "easy", "hybrid", "conservative")
_EXCLUSIVE = {"lonodex", "hinodex", "firstnodex", "node_exclusive=true"}
_ORDERED = {"high", "hinode", "hinodex", "policy=high", "locality", "variation"}  # not from the low end
_HYBRID_DEPTH = 64
_ANY = 2**53
_DEEPER = "queue-depth is not written: backfill looks at the whole queue, not at Fluxion's first 32 jobs"
_DEPTHS = ("queue-depth", "max-queue-depth", "reservation-depth", "max-reservation-depth")
# These only tune how Fluxion stores and walks its graph.
_TUNING = ("load-allowlist", "load-format", "prune-filters", "reserve-vtx-vec", "update-interval")
_USUAL = {"subsystems": "containment", "traverser": "simple", "load-file": ""}


class Takeover(Struct):
    settings: Settings
    match_format: MatchFormat | Literal[""] = ""
    taken: list[str] = field(default_factory=list)  # each means the same here, or nothing
    overridden: list[str] = field(default_factory=list)  # by our own configuration
    unmatched: list[str] = field(default_factory=list)  # each has no counterpart


class _Line(NamedTuple):
    """One queue's policy."""

    theirs: str  # in Fluxion's words
    policy: Any
    reservation_depth: int
    backfill_depth: int


def take_over(
    configuration: Mapping[str, Any],
    ours: Settings,
    given: frozenset[str] = frozenset(),
    match_format: MatchFormat | Literal[""] = "",
) -> Takeover:
    """`configuration` is what `survey.read_configuration` gives, and `given` the dotted keys of ours.

    Once a site has any setting for Fluxion, Fluxion's defaults count as its choice too.
    """
    resource, qmanager = (options(table(configuration, module)) for module in (RESOURCE, QMANAGER))
    reading = _Reading(Takeover(ours, match_format), given)
    if resource or qmanager:
        reading.matching(resource)
        reading.queueing(qmanager, table(configuration, "queues"))
    elif ours.queues:
        reading.queues(table(configuration, "queues"), {})
    return reading.found


class _Reading:
    def __init__(self, found: Takeover, given: frozenset[str]) -> None:
        self.found, self._given = found, given

    def _set(self, theirs: str, key: str, value: object) -> None:
        found = self.found
        if f"scheduler.{key}" not in self._given:
            found.settings = replace(found.settings, **{key: value})
        self._report(theirs, key, value, getattr(found.settings, key))

    def _report(self, theirs: str, key: str, value: object, in_force: object) -> None:
        ours = f"{key} = {str(in_force).lower()}"
        if in_force == value:
            self.found.taken.append(f"{theirs} becomes {ours}")
        else:
            self.found.overridden.append(f"{theirs} gives way to your {ours}")

    def matching(self, resource: Options) -> None:
        found, policy = self.found, resource.pop("match-policy", "first")
        self._set(f"match-policy = {policy}", "exclusive", bool(_EXCLUSIVE.intersection(policy.split())))
        if _ORDERED.intersection(policy.split()):
            found.unmatched.append(f"match-policy = {policy}: jobs get the best fit, then the lowest ranks")
        written: Any = resource.pop("match-format", "rv1_nosched")
        if written in get_args(MatchFormat):
            found.match_format = found.match_format or written
            self._report(f"match-format = {written}", "match_format", written, found.match_format)
        else:
            found.unmatched.append(f"match-format = {written}: grants are written as rv1")
        for key, value in resource.items():
            if key in _TUNING or _USUAL.get(key) == value:
                found.taken.append(f"{key} = {value} is not needed")
            elif key == "load-file":
                found.unmatched.append(f"load-file = {value}: only the graph in Flux's own R is read")
            else:
                found.unmatched.append(f"{key} = {value}: it is ignored")

    def queueing(self, qmanager: Options, queues: dict[str, Any]) -> None:
        usual = {key: qmanager.pop(key, "") for key in LINE_OPTIONS}
        own = {key: pairs(qmanager.pop(f"{key}-per-queue", ""), None, ":") for key in LINE_OPTIONS}
        self.found.unmatched += [f"{key} = {value}: it is ignored" for key, value in qmanager.items()]
        line = self._line(usual)
        self._set(line.theirs, "policy", line.policy)
        if line.policy == "hybrid":
            self._set(
                f"a reservation depth of {line.reservation_depth}",
                "reservation_depth",
                line.reservation_depth,
            )
        if line.backfill_depth:
            self._set(f"queue-depth = {line.backfill_depth}", "backfill_depth", line.backfill_depth)
        lines = {}
        for name in sorted({name for values in own.values() for name in values}):
            if name in queues and "parent" not in table(queues, name):
                lines[name] = self._line({key: own[key].get(name, usual[key]) for key in LINE_OPTIONS})
            else:
                self.found.taken.append(f"the settings for {name} are not needed: it is no queue of its own")
        self.queues(queues, lines)
        from_fluxion = {each.policy for each in lines.values()}
        if "scheduler.policy" not in self._given:
            from_fluxion.add(line.policy)
        if from_fluxion & {"conservative", "hybrid"}:
            self._set("Fluxion's order of priority before age", "priority_passes", True)

    def _line(self, line: Options) -> _Line:
        policy = line["queue-policy"] or "fcfs"
        theirs = f"queue-policy = {policy}"
        if policy not in _POLICIES:
            theirs, policy = f"the unknown {theirs}, which Fluxion takes as fcfs,", "fcfs"
        depths = {}
        for key, value in pairs(f"{line['queue-params']},{line['policy-params']}", ",", "=").items():
            if key in _DEPTHS and value.isascii() and value.isdigit() and 0 < len(value.lstrip("0")) < 10:
                depths[key] = int(value)
            else:
                self._unmatched(f"{key} = {value}: it is ignored")
        seen = min(depths.get("queue-depth", _ANY), depths.get("max-queue-depth", _ANY))
        if policy != "fcfs" and seen == _ANY and _DEEPER not in self.found.taken:
            self.found.taken.append(_DEEPER)
        most = min(seen, depths.get("max-reservation-depth", _ANY))
        depth = min(most, depths.get("reservation-depth", _HYBRID_DEPTH))
        if policy == "conservative" and most < self.found.settings.plan_depth:
            theirs, policy, depth = f"{theirs} to a depth of {most}", "hybrid", most
        return _Line(theirs, policy, depth, 0 if seen == _ANY else seen)

    def _unmatched(self, text: str) -> None:
        if text not in self.found.unmatched:  # each queue reads the usual parameters again
            self.found.unmatched.append(text)

    def queues(self, queues: dict[str, Any], lines: dict[str, _Line]) -> None:
        """Each of Flux's queues is a line of its own. Flux enforces their limits itself."""
        specs = {each.name: each for each in self.found.settings.queues}
        parents = {name: table(queues, name).get("parent") for name in queues}
        aliases = {name for name, parent in parents.items() if parent and name not in specs}
        for name in sorted(queues.keys() - aliases):
            requires = tuple(map(str, table(queues, parents[name] or name).get("requires", ())))
            spec = QueueSpec(name, Constraint("properties", requires) if requires else None)
            spec = replace(spec, aliases=tuple(sorted(each for each in aliases if parents[each] == name)))
            if line := lines.get(name):
                depths = {"reservation_depth": line.reservation_depth, "backfill_depth": line.backfill_depth}
                spec = replace(spec, policy=line.policy, **depths)
            if name in specs:
                written = {
                    key: value for key, value in asdict(specs[name]).items() if value not in (None, ())
                }
                spec = replace(spec, **written)
            if line:
                self._report(f"{line.theirs} for {name}", f"queues.{name}.policy", line.policy, spec.policy)
            specs[name] = spec
        self.found.settings = replace(self.found.settings, queues=tuple(specs.values()))

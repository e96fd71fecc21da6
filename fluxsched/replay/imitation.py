"""What sets a site's own scheduler apart from ours under the same policy: it sees less, and takes time."""

import statistics
from bisect import bisect_right
from collections.abc import Mapping
from functools import cache
from typing import Any

from msgspec import Struct
from pyroaring import BitMap

from fluxsched.core import union
from fluxsched.fluxion.tables import QMANAGER, options, pairs, table
from fluxsched.formats.duration import format_duration
from fluxsched.formats.idset import parse_idset
from fluxsched.replay.trace import Recorded, Trace

SITE = "site"  # the name of the replay that imitates it

_USUAL_DEPTH = 32
_DEEPEST = 2000  # beyond it a limit changes little, and is slow to follow
_SAMPLES = 1000
_LAST_ENDS = 200


class Imitation(Struct, frozen=True):
    depths: dict[str, int] = {}  # by a queue's name, and "" for all the others; empty: no limit
    delay: float = 0.0  # seconds from a decision to the job's start

    def note(self) -> str:
        sees = f"sees only the first {self.depths['']} jobs of a queue, and " if self.depths else ""
        takes = f"takes {format_duration(self.delay)} to start a job"
        return f"{SITE} imitates the site's scheduler: it {sees}{takes}."


def imitation_of(trace: Trace, recorded: Recorded) -> Imitation:
    return Imitation(_depths(recorded.tables), _delay(trace, recorded))


def _depths(tables: Mapping[str, Any]) -> dict[str, int]:
    """How many jobs of each queue Fluxion tries to backfill. Empty for another scheduler."""
    if not (qmanager := options(table(tables, QMANAGER))):
        return {}
    params = pairs(qmanager.get("queue-params-per-queue", ""), None, ":")
    depths = {}
    for name, text in (params | {"": qmanager.get("queue-params", "")}).items():
        given = {key: int(value) for key, value in pairs(text, ",", "=").items() if _is_depth(value)}
        depths[name] = min(given.get("queue-depth", _USUAL_DEPTH), given.get("max-queue-depth", _DEEPEST))
    return depths if min(depths.values()) < _DEEPEST else {}


def _is_depth(text: str) -> bool:
    return text.isascii() and text.isdigit() and 0 < len(text.lstrip("0")) < 10


def _delay(trace: Trace, recorded: Recorded) -> float:
    """The median time to a job's start from its arrival, or from the last end on its nodes."""
    ran = [(job.started + job.run, job.started, job) for job in trace.jobs if job.started is not None]
    ran.sort(key=lambda run: run[0])
    ends = [end for end, _, _ in ran]

    @cache
    def ranks(name: int | str) -> BitMap:
        return union(parse_idset(each.rank) for each in recorded.held[name])

    delays = []
    for _, start, job in ran[:: len(ran) // _SAMPLES + 1]:
        at = bisect_right(ends, start)
        before = reversed(ran[max(at - _LAST_ENDS, 0) : at])
        freed = next((end for end, _, other in before if ranks(other.name).intersect(ranks(job.name))), 0.0)
        delays.append(max(start - max(job.submit, freed), 0.0))
    return statistics.median(delays)

"""What sets a site's own scheduler apart from ours under the same policy: it sees less, and takes time."""

import statistics
from bisect import bisect_right
from functools import cache

from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import Settings, union
from fluxsched.fluxion.tables import QMANAGER
from fluxsched.formats.duration import format_duration
from fluxsched.formats.idset import parse_idset
from fluxsched.replay.compare import Variant
from fluxsched.replay.trace import Recorded, Trace

SITE = "site"  # the name of the replay that imitates it

_USUAL_DEPTH = 32  # Fluxion's queue-depth. A switch takes it over only where the site has written it
_SAMPLES = 1000
_LAST_ENDS = 200


def imitation_of(trace: Trace, recorded: Recorded, settings: Settings) -> Variant:
    """Also notes what it does. `settings` are those that a switch would take over."""
    delay, sees = _delay(trace, recorded), ""
    if QMANAGER in recorded.tables:
        queues = tuple(
            replace(queue, backfill_depth=_USUAL_DEPTH) if queue.backfill_depth == 0 else queue
            for queue in settings.queues
        )
        settings = replace(settings, backfill_depth=settings.backfill_depth or _USUAL_DEPTH, queues=queues)
        sees = f"sees only the first {settings.backfill_depth} jobs of a queue, and "
    takes = f"takes {format_duration(delay)} to start a job"
    trace.notes.append(f"{SITE} imitates the site's scheduler: it {sees}{takes}.")
    return Variant(settings, delay)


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

"""What a shadow's record tells a site besides the figures: denials, and how good its estimates were."""

import statistics
from collections.abc import Iterator

from msgspec import Struct

from fluxsched.formats.duration import format_duration
from fluxsched.formats.errors import counted
from fluxsched.formats.job_id import format_f58
from fluxsched.replay.outcome import Outcome
from fluxsched.replay.trace import Recorded, Trace

_MOST_LISTED = 20


class Denial(Struct):
    id: int
    reason: str


class Estimates(Struct):
    """The other scheduler's first estimate for each job that got one, against the real start."""

    jobs: int
    median_error: float
    mean_error: float
    started_later: int


class Findings(Struct):
    denied: list[Denial]  # jobs that the site's scheduler took
    estimates: Estimates | None

    def lines(self) -> Iterator[str]:
        if estimates := self.estimates:
            yield (
                f"The site's first estimates, for {counted(estimates.jobs, 'job')}, were off by a median of "
                f"{format_duration(estimates.median_error)}; {estimates.started_later:,} started later."
            )
        if not self.denied:
            yield "fluxsched would have denied none of the jobs that the site's scheduler took."
            return
        jobs = counted(len(self.denied), "job")
        yield f"fluxsched would have denied {jobs} that the site's scheduler took:"
        yield from (f"  {format_f58(each.id)}: {each.reason}" for each in self.denied[:_MOST_LISTED])
        if len(self.denied) > _MOST_LISTED:
            yield f"  --json has the other {len(self.denied) - _MOST_LISTED:,}."


def findings_of(trace: Trace, recorded: Recorded, outcome: Outcome) -> Findings:
    denied = [*recorded.unreadable, *((trace.jobs[index].name, why) for index, why in outcome.denied.items())]
    estimates = None
    if errors := recorded.estimate_errors:
        sizes = [abs(error) for error in errors]
        later = sum(error > 1 for error in errors)  # Fluxion plans in whole seconds
        estimates = Estimates(len(errors), statistics.median(sizes), statistics.fmean(sizes), later)
    return Findings([Denial(int(name), why) for name, why in sorted(denied)], estimates)

"""Plays a segment through a new core, and compares each decision with the one on record."""

from itertools import zip_longest

from msgspec import Struct
from msgspec.structs import astuple

from fluxsched.core import Core, Decision, Grant, Refused, Remember, Snapshot
from fluxsched.formats.errors import quoted
from fluxsched.formats.idset import format_idset, format_mask
from fluxsched.journal import records
from fluxsched.journal.reading import Segment

_LONGEST_PLACEMENT = 300


class Verdict(Struct):
    segment: str
    events: int = 0
    decisions: int = 0
    torn: bool = False
    difference: str | None = None  # the first


def verify(segment: Segment) -> Verdict:
    verdict = Verdict(segment.name)
    for now, step in segment:
        if isinstance(step, Snapshot):
            core = Core.from_snapshot(step)
        elif isinstance(step, list):
            for recorded, made in zip_longest(step, core.decide(now)):
                verdict.decisions += 1
                if recorded != made and recorded != _as_stored(made):
                    verdict.difference = (
                        f"decision {verdict.decisions} differs, at {now:.3f} after event {verdict.events}: "
                        f"the journal has {_describe(recorded)}, and the replay has {_describe(made)}"
                    )
                    return verdict
        else:
            verdict.events += 1
            try:
                core.apply(step, now)
            except Refused as fault:
                verdict.difference = (
                    f"event {verdict.events} ({type(step).__name__}) differs, at {now:.3f}: "
                    f"the daemon took it, and the replay refuses it: {fault}"
                )
                return verdict
    verdict.torn = segment.torn
    return verdict


def _as_stored(decision: Decision | None) -> Decision | None:
    """A remembered value comes back with lists for its tuples."""
    if not isinstance(decision, Remember):
        return decision
    unpacker = records.unpacker()
    unpacker.feed(records.packer().pack(decision.value))
    return Remember(decision.key, unpacker.unpack())


def _describe(decision: Decision | None) -> str:
    if decision is None:
        return "no further decision"
    if not isinstance(decision, Grant):
        return f"{type(decision).__name__}({', '.join(quoted(value, 200) for value in astuple(decision))})"
    placement = decision.placement
    parts = [f"nodes {format_idset(placement.whole)}"] if placement.whole else []
    parts += [
        f"node {rank} cores {format_mask(share.core_ids)}"
        + (f" GPUs {format_mask(share.gpu_ids)}" if share.gpu_ids else "")
        + (f" {share.memory} MiB" if share.memory else "")
        for rank, share in placement.shares.items()
    ]
    where = "; ".join(parts)
    where = where if len(where) <= _LONGEST_PLACEMENT else where[:_LONGEST_PLACEMENT] + "..."
    return f"Grant(job {decision.id}, {where}, from {decision.start:.3f} until {decision.expiration:.3f})"

"""Execution targets as people name them: by an idset of ranks, or by a hostlist."""

from pyroaring import BitMap

from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.formats.hostlist import HostMap
from fluxsched.formats.idset import format_idset, format_runs, parse_idset, parse_runs, runs

MAX_PIECES = 2**16


class NoSuchTarget(FluxschedError):
    pass


def select_targets(text: str, known: BitMap, hosts: HostMap) -> BitMap:
    """Every target that is named must exist."""
    if not text.strip("[]"):
        raise FormatError("no targets are named: give an idset such as 0-3, or host names")
    if text.count(",") >= MAX_PIECES:
        raise FormatError(f"the targets are more than {MAX_PIECES:,} names and ranges: give them in parts")
    if text.lstrip("[")[0] in "0123456789-," and not any(map(str.isalpha, text)):
        end = known.max() + 1 if known else 0
        ranks = parse_idset(text, below=end)
        beyond = [(max(first, end), last) for first, last in parse_runs(text) if last >= end]
        unknown = format_runs(runs(ranks - known) + beyond)
    else:
        ranks = hosts.ranks(text)
        unknown = hosts.first_unknown(text) or ""
    if unknown:
        have = f"{quoted(format_idset(known))} on {quoted(hosts.hostlist(known))}"
        raise NoSuchTarget(f"there is no target {quoted(unknown)}; there are {have}")
    return ranks

"""Execution targets as people name them: by an idset of ranks, or by a hostlist."""

from pyroaring import BitMap

from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.formats.hostlist import HostMap
from fluxsched.formats.idset import format_idset, parse_idset


class NoSuchTarget(FluxschedError):
    pass


def select_targets(text: str, known: BitMap, hosts: HostMap) -> BitMap:
    """Every target that is named must exist."""
    if not text.strip("[]"):
        raise FormatError("no targets are named: give an idset such as 0-3, or host names")
    if text.lstrip("[")[0] in "0123456789-," and not any(map(str.isalpha, text)):
        ranks = parse_idset(text)
        unknown = format_idset(ranks - known)
    else:
        ranks = hosts.ranks(text)
        unknown = hosts.first_unknown(text) or ""
    if unknown:
        have = f"{quoted(format_idset(known))} on {quoted(hosts.hostlist(known))}"
        raise NoSuchTarget(f"there is no target {quoted(unknown)}; there are {have}")
    return ranks

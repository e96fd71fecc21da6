"""RFC 20 resource sets (R)."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Raw, Struct, field
from pyroaring import BitMap

from fluxsched.formats.constraint import check_property_name
from fluxsched.formats.errors import FormatError
from fluxsched.formats.extras import HeldExtras
from fluxsched.formats.hostlist import HostMap, format_hostlist, parse_hostlist
from fluxsched.formats.idset import format_idset, format_mask, parse_idset, parse_mask

Time = Annotated[float, Meta(ge=0)]

_LONG_KEY = 2**20  # bytes


class Children(Struct, omit_defaults=True, gc=False):
    core: str
    gpu: str = ""


class RLite(Struct, gc=False):
    rank: str
    children: Children


class Execution(Struct, omit_defaults=True, gc=False):
    R_lite: list[RLite]
    nodelist: list[str]
    starttime: Time | None = None
    expiration: Time | None = None
    nslots: Annotated[int, Meta(gt=0)] | None = None
    properties: dict[str, str] | None = None
    fluxsched: HeldExtras | None = None


class R(Struct, omit_defaults=True, gc=False):
    """An RFC 20 resource set as it is written in JSON."""

    version: Literal[1]
    execution: Execution
    scheduling: dict[str, Any] | None = None


class RawR(Struct, omit_defaults=True, gc=False):
    """An R whose `scheduling` key is still text. Decoded as it stands, a large graph takes gigabytes."""

    version: Literal[1]
    execution: Execution
    scheduling: Raw = Raw()


class Entry(Struct, array_like=True, gc=False):
    """Execution targets that have the same core and GPU ids, which are masks."""

    ranks: BitMap
    cores: int
    gpus: int = 0


class ResourceSet(Struct):
    """A checked R. No rank is in two entries; a time of 0 is unset."""

    entries: list[Entry]
    ranks: BitMap
    hosts: HostMap
    properties: dict[str, BitMap] = field(default_factory=dict)
    starttime: float = 0.0
    expiration: float = 0.0
    nslots: int | None = None
    scheduling: dict[str, Any] | Raw | None = None

    def to_r(self) -> R:
        """To be encoded: a long `scheduling` key stays text."""
        execution = Execution(
            write_entries(self.entries),
            [self.hosts.hostlist(self.ranks)] if self.ranks else [],
            self.starttime,
            self.expiration,
            self.nslots,
            {name: format_idset(ranks) for name, ranks in self.properties.items() if ranks} or None,
        )
        return R(1, execution, cast(Any, self.scheduling))

    def subset(self, ranks: BitMap) -> "ResourceSet":
        """The part on these targets, without the `scheduling` key."""
        return ResourceSet(
            [Entry(part, entry.cores, entry.gpus) for entry in self.entries if (part := entry.ranks & ranks)],
            self.ranks & ranks,
            self.hosts,
            {name: part for name, having in self.properties.items() if (part := having & ranks)},
            self.starttime,
            self.expiration,
        )


def parse_resource_set(
    source: R | RawR | Mapping[str, Any] | str | bytes | Raw, from_flux: bool = False
) -> ResourceSet:
    """Check an R, given as JSON text, as decoded JSON or typed. `from_flux` pads host ids as Flux does."""
    try:
        if isinstance(source, str | bytes | Raw):
            source = msgspec.json.decode(source, type=RawR)
        elif not isinstance(source, R | RawR):
            source = msgspec.convert(source, R)
        execution, key = source.execution, source.scheduling
        if isinstance(key, Raw) and len(key) < _LONG_KEY:
            key = msgspec.json.decode(key or b"null", type=dict[str, Any] | None)
        nodelist = execution.nodelist
        if from_flux:  # into a spelling that the RFC reads alike
            nodelist = [format_hostlist(parse_hostlist(each, from_flux=True)) for each in nodelist]
        entries = read_entries(execution.R_lite)
        ranks = BitMap.union(BitMap(), BitMap(), *(entry.ranks for entry in entries))
        return ResourceSet(
            entries,
            ranks,
            HostMap(ranks, nodelist),
            {name: having & ranks for name, having in read_properties(execution.properties or {}).items()},
            execution.starttime or 0.0,
            execution.expiration or 0.0,
            execution.nslots,
            key,
        )
    except (msgspec.DecodeError, FormatError, UnicodeError) as fault:
        raise FormatError(f"bad R: {fault}") from None
    except RecursionError:
        raise FormatError("bad R: it is nested too deeply") from None


def read_properties(properties: Mapping[str, str]) -> dict[str, BitMap]:
    for name in properties:
        check_property_name(name)
    return {name: parse_idset(text) for name, text in properties.items()}


def read_entries(lite: Iterable[RLite]) -> list[Entry]:
    entries = [
        Entry(parse_idset(item.rank), parse_mask(item.children.core), parse_mask(item.children.gpu))
        for item in lite
    ]
    return entries if len(entries) == 1 and entries[0].ranks else merge_entries(entries)


def merge_entries(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each set of ids, by lowest rank. A rank that is listed twice gets both sets."""
    by_ids: dict[tuple[int, int], BitMap] = {}
    seen = BitMap()
    for entry in entries:
        pieces = [((entry.cores, entry.gpus), entry.ranks - seen)]
        if entry.ranks.intersect(seen):
            for (cores, gpus), ranks in by_ids.items():
                if both := ranks & entry.ranks:
                    ranks.difference_update(both)
                    pieces.append(((cores | entry.cores, gpus | entry.gpus), both))
        seen |= entry.ranks
        for ids, ranks in pieces:
            if ids in by_ids:
                by_ids[ids] |= ranks
            else:
                by_ids[ids] = ranks
    merged = [Entry(ranks, *ids) for ids, ranks in by_ids.items() if ranks]
    return sorted(merged, key=lambda entry: entry.ranks.min())


def write_entries(entries: Iterable[Entry]) -> list[RLite]:
    return [
        RLite(format_idset(entry.ranks), Children(format_mask(entry.cores), format_mask(entry.gpus)))
        for entry in entries
    ]

"""RFC 29 hostlists, kept as runs so that a large machine's names are never spelled out.

The RFC pads every id of a list like the first, so that `n[01,5]` is n01 and n05. Flux and Slurm pad each id
by itself, and mean n01 and n5. What this module writes reads the same to all of them.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.idset import runs

MAX_HOSTS = 2**20
MAX_NAME = 255  # as in DNS

_TEXT = r"[!-+\--Z\\^-~]*"  # printable ASCII but for space, comma and brackets
_EXPRESSION = re.compile(rf"({_TEXT})(?:\[([^\]]*)\]({_TEXT}))?(?:,|\Z)")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_PADDED_LIST = re.compile(r"\[0[0-9]")
_UNNUMBERED = -1


class HostRun(NamedTuple):
    """Names that differ only in a number that counts up. `width` is 0 without leading zeros."""

    prefix: str
    suffix: str
    width: int
    first: int
    last: int

    def names(self) -> Iterator[str]:
        if self.width == _UNNUMBERED:
            return iter((self.prefix,))
        prefix, suffix, width, first, last = self
        return (f"{prefix}{str(number).zfill(width)}{suffix}" for number in range(first, last + 1))

    def has(self, name: str) -> bool:
        if self.width == _UNNUMBERED:
            return name == self.prefix
        digits = name[len(self.prefix) : len(name) - len(self.suffix)]
        return (
            digits.isdigit()
            and self.first <= int(digits) <= self.last
            and name == f"{self.prefix}{str(int(digits)).zfill(self.width)}{self.suffix}"
        )

    @property
    def size(self) -> int:
        return self.last - self.first + 1


def _width(digits: str) -> int:
    return len(digits) if len(digits) > 1 and digits[0] == "0" else 0


def _single(name: str) -> HostRun:
    prefix = name.rstrip("0123456789")
    digits = name[len(prefix) :]
    if not 0 < len(digits) <= 18:
        return HostRun(name, "", _UNNUMBERED, 0, 0)
    return HostRun(prefix, "", _width(digits), int(digits), int(digits))


def parse_hostlist(text: str, from_flux: bool = False) -> list[HostRun]:
    """`from_flux` pads each id by itself, which is also Slurm's way."""
    if text.count(",") >= MAX_HOSTS:
        raise FormatError(f"hostlist {quoted(text)} has more than {MAX_HOSTS} hosts")
    found = []
    at = 0
    while at < len(text):
        match = _EXPRESSION.match(text, at)
        if not match:
            raise FormatError(
                f"bad hostlist {quoted(text)}: expected a name like host[0-3] at column {at + 1}"
            )
        at = match.end()
        prefix, idlist, suffix = match.groups()
        if len(prefix) + len(suffix or "") > MAX_NAME:
            raise FormatError(f"bad hostlist {quoted(text)}: a name has at most {MAX_NAME} characters")
        if idlist is None:
            found += [_single(prefix)] if prefix else []
            continue
        list_width = None
        for piece in idlist.split(","):
            span = _RANGE.fullmatch(piece)
            if not span or int(span[2] or span[1]) < int(span[1]):
                raise FormatError(
                    f"bad hostlist {quoted(text)}: {quoted(piece)} is not a number or a rising range"
                )
            list_width = _width(span[1]) if list_width is None or from_flux else list_width
            found.append(
                HostRun(prefix, suffix, _width(span[1]) or list_width, int(span[1]), int(span[2] or span[1]))
            )
    if sum(run.size for run in found) > MAX_HOSTS:
        raise FormatError(f"hostlist {quoted(text)} has more than {MAX_HOSTS} hosts")
    return found


def expand_hostlist(text: str, from_flux: bool = False) -> list[str]:
    return [name for run in parse_hostlist(text, from_flux) for name in run.names()]


def compress_hosts(names: Iterable[str]) -> str:
    return format_hostlist(_single(name) for name in names)


def format_hostlist(host_runs: Iterable[tuple[str, str, int, int, int]]) -> str:
    expressions: list[tuple[str, str, int, list[list[int]]]] = []
    for prefix, suffix, width, first, last in host_runs:
        if width > 0 and first >= 10 ** (width - 1):
            # Only a leading zero can carry a width, so a list cannot open with this one.
            width = width if expressions and expressions[-1][:3] == (prefix, suffix, width) else 0
        if width == _UNNUMBERED or not expressions or expressions[-1][:3] != (prefix, suffix, width):
            expressions.append((prefix, suffix, width, [[first, last]]))
        elif (spans := expressions[-1][3])[-1][1] == first - 1:
            spans[-1][1] = last
        else:
            spans.append([first, last])
    return ",".join([_format_expression(*expression) for expression in expressions])


def _format_expression(prefix: str, suffix: str, width: int, spans: list[list[int]]) -> str:
    if width == _UNNUMBERED:
        return prefix
    if len(spans) == 1 and spans[0][0] == spans[0][1]:
        return f"{prefix}{str(spans[0][0]).zfill(width)}{suffix}"
    pieces = [
        str(first).zfill(width) if first == last else f"{str(first).zfill(width)}-{str(last).zfill(width)}"
        for first, last in spans
    ]
    return f"{prefix}[{','.join(pieces)}]{suffix}"


class HostMap:
    """The host name of each execution target: RFC 20's nodelist, matched to its sorted ranks."""

    def __init__(self, ranks: AbstractBitMap, nodelist: Iterable[str]) -> None:
        pieces = list(_pair(ranks, nodelist))
        self._starts = [rank for rank, _ in pieces]
        self._runs = [run for _, run in pieces]

    def add(self, ranks: AbstractBitMap, nodelist: Iterable[str]) -> None:
        """Names more ranks, or known ones anew. It costs by what is added."""
        for start, run in list(_pair(ranks, nodelist)):
            low, high = self._cut(start), self._cut(start + run.size)
            if "_by_name" in vars(self):
                for old in zip(self._starts[low:high], self._runs[low:high], strict=True):
                    _unindex(self._by_name, *old)
                _index(self._by_name, start, run)
            self._starts[low:high], self._runs[low:high] = [start], [run]

    def _cut(self, rank: int) -> int:
        """Splits the run that reaches across `rank`. Gives the index of the first run from there on."""
        index = bisect_left(self._starts, rank)
        if index and (offset := rank - self._starts[index - 1]) < (run := self._runs[index - 1]).size:
            cut = run.first + offset
            self._runs[index - 1 : index] = [run._replace(last=cut - 1), run._replace(first=cut)]
            self._starts.insert(index, rank)
        return index

    def hostlist(self, ranks: AbstractBitMap) -> str:
        """The hosts of these targets, in rank order."""
        return self.hostlist_of_runs(runs(ranks))

    def hostlist_of_runs(self, rank_runs: Iterable[tuple[int, int]]) -> str:
        pieces = []
        for rank, last_rank in rank_runs:
            while rank <= last_rank:
                index = bisect_right(self._starts, rank) - 1
                prefix, suffix, width, first, last = self._runs[index]
                offset = first - self._starts[index]
                end = min(last, last_rank + offset)
                if index < 0 or rank + offset > last:
                    raise KeyError(rank)
                pieces.append((prefix, suffix, width, rank + offset, end))
                rank = end - offset + 1
        return format_hostlist(pieces)

    def name(self, rank: int) -> str:
        return self.hostlist_of_runs([(rank, rank)])

    def ranks(self, hostlist: str) -> BitMap:
        """The targets on these hosts. Names that the machine lacks are left out."""
        by_name = self._by_name
        return self.named(
            name
            for run in self._read(hostlist)
            for name in (run.names() if run.size <= len(by_name) else filter(run.has, by_name))
        )

    def named(self, names: Iterable[str]) -> BitMap:
        by_name = self._by_name
        return BitMap([rank for name in names for rank in by_name.get(name, ())])

    def first_unknown(self, hostlist: str) -> str | None:
        names = (name for run in self._read(hostlist) for name in run.names())
        return next((name for name in names if name not in self._by_name), None)

    def _read(self, hostlist: str) -> Iterator[HostRun]:
        """Each id as Flux pads it, unless the machine has its host only under the RFC's padding."""
        host_runs = parse_hostlist(hostlist, True)
        as_padded = parse_hostlist(hostlist) if _PADDED_LIST.search(hostlist) else host_runs
        for run, padded in zip(host_runs, as_padded, strict=True):
            as_rfc = run != padded and next(run.names()) not in self._by_name
            yield padded if as_rfc and next(padded.names()) in self._by_name else run

    @cached_property
    def _by_name(self) -> dict[str, tuple[int, ...]]:
        by_name: dict[str, tuple[int, ...]] = {}
        for start, run in zip(self._starts, self._runs, strict=True):
            _index(by_name, start, run)
        return by_name


def _index(by_name: dict[str, tuple[int, ...]], start: int, run: HostRun) -> None:
    for rank, name in enumerate(run.names(), start):
        by_name[name] = (*by_name.get(name, ()), rank)  # test instances put many ranks on a host


def _unindex(by_name: dict[str, tuple[int, ...]], start: int, run: HostRun) -> None:
    for rank, name in enumerate(run.names(), start):
        if others := tuple(each for each in by_name.pop(name) if each != rank):
            by_name[name] = others


def _pair(ranks: AbstractBitMap, nodelist: Iterable[str]) -> Iterator[tuple[int, HostRun]]:
    """The hosts in runs, each with its first rank, cut so that within each, rank and number rise together."""
    host_runs = [run for text in nodelist for run in parse_hostlist(text)]
    if (size := sum(run.size for run in host_runs)) != len(ranks):
        raise FormatError(f"nodelist names {size} hosts, but R_lite has {len(ranks)} ranks")
    host_runs.reverse()
    for rank, last_rank in runs(ranks):
        while rank <= last_rank:
            run = host_runs.pop()
            cut = run.first + last_rank - rank
            if cut < run.last:
                host_runs.append(run._replace(first=cut + 1))
                run = run._replace(last=cut)
            yield rank, run
            rank += run.size

"""Delimited text: finds the header under any titles, and hands over the rows with their line numbers."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from fluxsched.formats.errors import FormatError
from fluxsched.replay.readers.values import AmbiguousError

Row = tuple[int, list[str]]

_DELIMITERS = ("\t", ";", ",")
_BAR = re.compile(r"\|[^\w\s|\"]*")  # sacct --delimiter can be longer, as in |#
_RULE = re.compile(r"-+(?: -+)+\s*")  # what sacct draws under its header
_NOT_IN_A_NAME = re.compile(r"[\W_]+")
_MOST_TITLES = 100
_LONGEST_HEADER = 2**15


class Header(NamedTuple):
    line: int  # from 1
    delimiter: str
    names: list[str]  # as `plain` gives them
    quoting: bool
    spans: tuple[tuple[int, int], ...] = ()  # where aligned columns begin and end


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return _NOT_IN_A_NAME.sub("", name).lower()


def headers(head: list[str]) -> Iterator[Header]:
    """Every way in which one of the first lines could be the header."""
    for number, line in enumerate(head[:_MOST_TITLES], 1):
        if len(line) <= _LONGEST_HEADER and not line.startswith("; "):
            if number < len(head) and _RULE.fullmatch(head[number]):
                spans = tuple(dashes.span() for dashes in re.finditer("-+", head[number]))
                yield Header(number, " ", [plain(line[left:right]) for left, right in spans], False, spans)
            bar = _BAR.search(line)
            for delimiter in (*([bar[0]] if bar else []), *_DELIMITERS):
                quoting = "|" not in delimiter or (delimiter == "|" and line.startswith('"'))
                names = _cells(line, delimiter) if quoting else line.split(delimiter)
                if len(names) > 1:
                    yield Header(number, delimiter, [plain(name) for name in names], quoting)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def rows(lines: Iterable[str], header: Header) -> Iterator[Row]:
    """The rows under the header, without empty ones, comments and repeats of the header."""
    below = islice(lines, header.line, None)
    first_name = header.names[0]
    width = len(header.names)
    for line, cells in (_aligned if header.spans else _quoted if header.quoting else _barred)(below, header):
        opening = cells[0].strip() if cells else ""
        if not opening[:1].isdigit():
            if not "".join(cells).strip() or (opening.startswith("#") and _is_comment(cells[1:width])):
                continue
            if plain(opening) == first_name and [plain(cell) for cell in cells] == header.names:
                continue
        yield line, cells


def _is_comment(rest: list[str]) -> bool:
    """A row has numbers after an id such as #12. A comment may have been padded with empty cells."""
    return not all(rest or [""]) and sum(cell.strip()[:1].isdigit() for cell in rest) < 2


def _quoted(lines: Iterator[str], header: Header) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as fault:
        raise FormatError(f"line {line}: {fault}; is a quote left open?") from None


def _aligned(lines: Iterator[str], header: Header) -> Iterator[Row]:
    """sacct pads by bytes, but an editor may have lined the columns up by characters."""
    for line, text in enumerate(lines, header.line + 1):
        if _RULE.fullmatch(text):
            continue
        for padded in (text.encode(errors="replace").decode("latin-1"), text):
            if not "".join(padded[right : right + 1] for _, right in header.spans).strip():
                yield line, [padded[left:right].strip() for left, right in header.spans]
                break
        else:
            if not text.startswith("#"):
                raise FormatError(f"line {line} does not line up with the header: use sacct --parsable2")


def _barred(lines: Iterator[str], header: Header) -> Iterator[Row]:
    """sacct quotes nothing, so a short row has a line break in a field and goes on in the next line."""
    width = len(header.names)
    start, begun = 0, list[str]()
    for line, text in enumerate(lines, header.line + 1):
        cells = text.rstrip("\n").split(header.delimiter)
        if begun and len(begun) + len(cells) - 1 <= width:
            begun[-1:] = [f"{begun[-1][:100]} {cells[0]}", *cells[1:]]
        else:
            if begun:
                yield start, begun
            start, begun = line, cells
        if not 1 < len(begun) < width:
            yield start, begun
            begun = []
    if begun:
        yield start, begun


def read_each(numbered: Iterable[Row], read: Callable[[int, list[str]], None]) -> None:
    """Call `read` with each row and its count from 1. Doubtful rows come again once the rest are known."""
    doubtful = []
    for count, (line, cells) in enumerate(numbered, 1):
        try:
            read(count, cells)
        except AmbiguousError:
            doubtful.append((line, count, cells))
        except FormatError as fault:
            raise FormatError(f"line {line}: {fault}") from None
    for line, count, cells in doubtful:
        try:
            read(count, cells)
        except FormatError as fault:
            raise FormatError(f"line {line}: {fault}") from None


def wrong_width(cells: list[str], header: Header) -> FormatError:
    return FormatError(f"the row has {len(cells)} fields, but the header has {len(header.names)}")

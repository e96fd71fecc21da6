"""Reads a trace of any kind, told by its content."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from fluxsched.core import Inventory
from fluxsched.formats.errors import FormatError
from fluxsched.formats.text import name_of, open_text
from fluxsched.journal.reading import Segment, is_journal, read_segments
from fluxsched.replay.readers.columns import ColumnMap, locate
from fluxsched.replay.readers.flux_jobs import is_flux_jobs, read_flux_jobs
from fluxsched.replay.readers.journal import read_journal
from fluxsched.replay.readers.json_lines import read_json_lines
from fluxsched.replay.readers.rows import headers
from fluxsched.replay.readers.sacct import is_sacct, read_sacct
from fluxsched.replay.readers.sacct_json import is_sacct_json, read_sacct_json
from fluxsched.replay.readers.swf import is_swf, read_swf
from fluxsched.replay.readers.table import read_table
from fluxsched.replay.readers.values import Spelling
from fluxsched.replay.trace import Trace
from fluxsched.shadow.entries import is_record

MAX_LINE = 2**26

_HEAD = 2**17
_JSON = re.compile(r'^[ \t]*(?:\[\s*)?\{\s*"', re.MULTILINE)
_KINDS = (
    "SWF, sacct with its header, flux jobs --json, a CSV table, JSON Lines, a journal or a shadow's record"
)


def read_trace(
    source: Path | BinaryIO,
    *,
    machine: Inventory | None = None,
    columns: ColumnMap | None = None,
    day_first: bool | None = None,
    gpu_parts: int = 0,
) -> Trace:
    """The trace, in order of time, for its own machine or a given one. Slurm splits a GPU in `gpu_parts`."""
    name, own_machine = name_of(source), machine is None
    if isinstance(source, Path) and source.is_dir():
        trace = read_journal(read_segments(source), own_machine)
    else:
        with open_text(source) as stream:
            try:
                if is_journal(stream):
                    trace = read_journal([Segment(stream.buffer, name)], own_machine)
                else:
                    trace = _read_text(stream, machine, columns or {}, day_first, gpu_parts)
            except FormatError as fault:
                named = str(fault).startswith((f"cannot read {name}", f"{name}:"))
                raise FormatError(str(fault) if named else f"{name}: {fault}") from None
    if all(job.leaves is not None for job in trace.jobs):
        reasons = ", ".join(f"{count:,} skipped: {reason}" for reason, count in (+trace.skipped).items())
        raise FormatError(f"{name} has no job to replay" + (f" ({reasons})" if reasons else ""))
    trace.inventory = machine or trace.inventory
    trace.close_notes()
    trace.sort()
    return trace


def _read_text(
    stream: TextIO, machine: Inventory | None, columns: ColumnMap, day_first: bool | None, gpu_parts: int
) -> Trace:
    text = stream.read(_HEAD)
    if not text.strip():
        raise FormatError("it is empty")
    if "\0ustar" in text[:262]:
        raise FormatError("it is a tar archive: unpack it first")
    head = text.split("\n")
    lines = _lines(text, stream)
    if is_record(text):
        from fluxsched.replay.readers.shadow import read_record  # slow to import

        return read_record(lines, machine is None)
    json = _JSON.search(text)
    above = text.count("\n", 0, json.start()) if json else len(head)
    candidates = list(headers(head[:above]))
    header = max(candidates, key=lambda each: (len(locate(each, columns)), is_sacct(each)), default=None)
    known = len(locate(header, columns)) if header else 0
    spelling = Spelling(day_first, header.delimiter if header else "")
    if header and is_sacct(header) and not columns:
        return _checked(read_sacct(lines, header, spelling, machine, gpu_parts), columns)
    if json and known < 3:
        if is_sacct_json(text):
            return read_sacct_json(text + stream.read(), json.start(), machine, gpu_parts)
        if is_flux_jobs(head[above] if head[above].rstrip().endswith("}") else text):
            return read_flux_jobs(text + stream.read(), json.start())
        return read_json_lines(lines, above + 1, spelling)
    if known < 3 and not columns and is_swf(head):
        return read_swf(lines, machine is None)
    if header and (known >= 3 or "\0" not in text):
        named = header if known else max(candidates, key=lambda each: len(each.names))
        if known or not any(name[:1].isdigit() for name in named.names):
            return _checked(read_table(lines, named, columns, spelling, machine), columns)
    raise FormatError(f"it is no known kind of trace: give {_KINDS}")


def _checked(trace: Trace, columns: ColumnMap) -> Trace:
    """A spreadsheet may have turned dates into its numbers of days, which would pass for seconds."""
    like_days = "submit" not in columns and all(36_500 < job.submit < 55_000 for job in trace.jobs)
    if like_days and any(job.submit % 1 for job in trace.jobs):
        raise FormatError(
            f"times like {trace.jobs[0].submit} look like a spreadsheet's days: save them as dates, "
            "or give a table's unit with --columns submit=COLUMN:d or :s"
        )
    return trace


def _lines(text: str, stream: TextIO) -> Iterator[str]:
    """All lines, those in the `text` that has been read from the stream too."""
    while text:
        rest = stream.readline(MAX_LINE)
        if len(rest) == MAX_LINE:
            raise FormatError(f"a line is longer than the limit of {MAX_LINE:,} characters")
        yield from io.StringIO(text + rest)
        text = stream.read(_HEAD)

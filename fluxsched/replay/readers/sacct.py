"""Slurm accounting dumps, as `sacct --parsable2` writes them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from fluxsched.formats.errors import FormatError, counted, quoted
from fluxsched.replay.readers.rows import Header, read_each, rows, wrong_width
from fluxsched.replay.readers.values import UNKNOWN, Spelling, is_missing
from fluxsched.replay.trace import NEVER_RAN, Trace, job_name, request_for

_IDS = ("jobid", "jobidraw")
_NODES, _CORES = ("allocnodes", "nnodes", "reqnodes"), ("alloccpus", "ncpus", "reqcpus")
_TRES, _GRES = ("alloctres", "reqtres"), ("allocgres", "reqgres")
_ONLY_IN_SACCT = {"jobidraw", "elapsedraw", "timelimitraw", "alloccpus", "allocnodes", "reqcpus", "reqnodes"}
_FREE_TEXT = ("jobname", "constraints", "submitline", "comment", "admincomment", "workdir")
_NEEDED = {
    "Submit": ("submit",),
    "Elapsed": ("elapsedraw", "elapsed", "end"),
    "AllocTRES": _TRES + _CORES + _NODES,
}
_ID = re.compile(r"[0-9]+(?:[_+]\S*?)?(\.\S+)?")
_GPUS = re.compile(r"(?:^|,)(?:gres/)?gpu(:[^,=]*?)?[:=]([0-9]{1,9})(?=$|[,(])")
_COUNTED = re.compile(r"(?:^|,)(cpu|node)=([^,]+)")
_MULTIPLES = {"K": 1024, "M": 1024**2}
_STEP = "a step of a job"


class _Run(NamedTuple):
    submit: float
    start: float
    run: float
    limit: float
    size: tuple[int, int, int]
    user: str


def is_sacct(header: Header) -> bool:
    names = set(header.names)
    slurm_words = names & {*_ONLY_IN_SACCT, *_TRES} or ("state" in names and names & {"ncpus", "nnodes"})
    return not names.isdisjoint(_IDS) and bool(slurm_words or ("|" in header.delimiter and "state" in names))


def read_sacct(lines: Iterable[str], header: Header, spelling: Spelling) -> Trace:
    for name, any_of in _NEEDED.items():
        if set(any_of).isdisjoint(header.names):
            raise FormatError(f"line {header.line}: the dump has no {name}: add it to sacct's --format")
    reader = _Reader(header, spelling)
    read_each(rows(lines, header), reader.read)
    return reader.finish()


class _Reader:
    def __init__(self, header: Header, spelling: Spelling) -> None:
        self.header, self.spelling = header, spelling
        self.places = {name: place for place, name in reversed(list(enumerate(header.names)))}
        self.trace = Trace("Slurm accounting dump")
        self.starts: dict[str, tuple[float, ...]] = {}  # a requeued job has several
        self.orphans: dict[str, _Run] = {}  # for a dump that has nothing but steps
        self.unfinished = 0

    def read(self, count: int, cells: list[str]) -> None:
        extra = len(cells) - len(self.header.names)
        if len(cells) == 1:
            self.trace.skipped["a line that is not a row"] += 1
        elif extra == 0 or (extra > 0 and not self._free_text() and not "".join(cells[-extra:])):
            self._read(cells)
        else:  # sacct does not escape a delimiter in a job's name: find the field that makes the row right
            for place in self._free_text() if extra > 0 else ():
                try:
                    return self._read([*cells[: place + 1], *cells[place + 1 + extra :]])
                except FormatError:
                    continue
            raise wrong_width(cells, self.header)

    def _free_text(self) -> list[int]:
        return [self.places[name] for name in _FREE_TEXT if name in self.places]

    def _first(self, cells: list[str], *names: str) -> str:
        for name in names:
            if name in self.places and (text := cells[self.places[name]].strip()) and text != "0":
                return text
        return ""

    def _read(self, cells: list[str]) -> None:
        text = self._first(cells, *_IDS)
        if not (match := _ID.fullmatch(text)):
            raise FormatError(f"{quoted(text)} is not a Slurm job id")
        name = text.removesuffix(match[1] or "")
        if match[1]:
            if not self.starts:
                self._add_step(name, self._run(cells))
            self.trace.skipped[_STEP] += 1
            return
        run, state = self._run(cells), self._first(cells, "state").upper()
        earlier = self.starts.get(name, ())
        self.starts[name] = (*earlier, run.start)
        if state == "PENDING" or ("start" in self.places and run.start < 0):
            self.trace.skipped[NEVER_RAN] += 1
        elif run.start in earlier:
            self.trace.skipped["a repeated row"] += 1
        else:
            self.unfinished += state in ("RUNNING", "SUSPENDED") and run.run > 0
            self._add(name, run)

    def _run(self, cells: list[str]) -> _Run:
        first, spelling = self._first, self.spelling
        start = spelling.time(first(cells, "start"))
        run = spelling.duration(first(cells, "elapsedraw", "elapsed"))
        if run < 0 <= start:
            run = spelling.time(first(cells, "end")) - start
        limit = spelling.duration(first(cells, "timelimitraw", "timelimit"), 60)
        tres = first(cells, *_TRES)
        counts = dict(_COUNTED.findall(tres))
        gpus = _GPUS.findall(tres) or _GPUS.findall(first(cells, *_GRES))
        size = (
            self._count(counts.get("node") or first(cells, *_NODES)),
            self._count(counts.get("cpu") or first(cells, *_CORES)),
            sum(int(count) for model, count in gpus if not model) or sum(int(count) for _, count in gpus),
        )
        user = first(cells, "user", "uid", "account")
        return _Run(spelling.time(first(cells, "submit")), start, run, limit, size, user)

    def _count(self, text: str) -> int:
        if is_missing(text):
            return 0
        least = text.partition("-")[0] or text  # a pending job can ask for a range of nodes
        return round(self.spelling.number(least.rstrip("KM")) * _MULTIPLES.get(least[-1], 1))

    def _add(self, name: str, run: _Run) -> None:
        request, started = request_for(*run.size), None if run.start < 0 else run.start
        self.trace.add(job_name(name), run.submit, run.run, run.limit, request, run.user, started=started)

    def _add_step(self, name: str, step: _Run) -> None:
        known = self.orphans.get(name, step)
        start = min(known.start, step.start)
        end = max(known.start + known.run, step.start + step.run)
        size = max(known.size, step.size)
        self.orphans[name] = _Run(
            min(known.submit, step.submit), start, end - start, UNKNOWN, size, step.user
        )

    def finish(self) -> Trace:
        trace = self.trace
        orphans = {} if self.starts else self.orphans
        for name, run in orphans.items():
            trace.skipped[_STEP] -= 1
            self._add(name, run)
        if orphans:
            trace.notes.append(f"The dump has only steps; rebuilt from them: {counted(len(orphans), 'job')}.")
        trace.note_unfinished(self.unfinished)
        return trace

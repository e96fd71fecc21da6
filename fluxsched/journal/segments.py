"""A journal's folder: the names of its segments, and which of them are kept."""

import re
import time
from calendar import timegm
from itertools import pairwise
from pathlib import Path

MOST_SEGMENTS = 16
MOST_BRIEF_SEGMENTS = 32

_BRIEF = 300.0
_STAMP = "%Y%m%dT%H%M%SZ"
_NAME = re.compile(r"([0-9]+)-([0-9]{8}T[0-9]{6}Z)(-start)?\.journal")


def list_segments(directory: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in directory.iterdir() if _NAME.fullmatch(path.name)), key=_number)


def next_segment(directory: Path, start: bool) -> Path:
    """`start` marks a segment that a new core opens, as against one that goes on from the last."""
    number = max(map(_number, list_segments(directory)), default=0) + 1
    return directory / f"{number:08}-{time.strftime(_STAMP, time.gmtime())}{'-start' * start}.journal"


def prune(directory: Path) -> None:
    """Runs that ended within minutes have a quota of their own, so a crash loop pushes out no history."""
    brief, lasting = [], []
    for path, following in pairwise(list_segments(directory)):
        status = path.stat()
        if _is_start(path) and _is_start(following) and status.st_mtime - _opened(path) < _BRIEF:
            brief.append((status.st_size, path))
        else:
            lasting.append(path)
    emptiest = [path for _, path in sorted(brief[:-1])[: 1 - MOST_BRIEF_SEGMENTS]]
    for path in emptiest + lasting[: 1 - MOST_SEGMENTS]:
        path.unlink(missing_ok=True)


def _number(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _is_start(path: Path) -> bool:
    return path.stem.endswith("-start")


def _opened(path: Path) -> float:
    return timegm(time.strptime(path.stem.split("-")[1], _STAMP))

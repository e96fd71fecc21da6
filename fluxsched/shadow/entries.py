"""The format of a shadow's record: one JSON object a line, each with its `type` and `time`.

Lines are in order of time for each job and for the nodes, but not as a whole: what happened while the
shadow was away is added when it is back.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import MAX_DURATION
from fluxsched.formats.resource_set import R, RLite

VERSION = 1
PURGED = "purged"  # the job ended while the shadow was away, and Flux has forgotten how

_OPENING = re.compile(r'\s*\{[^{}\n]*"type"\s*:\s*"shadow"')


class _Entry(Struct, tag=str.lower, omit_defaults=True, gc=False):
    time: Annotated[float, Meta(ge=0, le=MAX_DURATION)]


class Shadow(_Entry):
    """The first line. The record begins at its time."""

    version: int


class Watch(_Entry):
    """The shadow has connected to the broker."""


class Leave(_Entry):
    """It has been stopped, or has lost the broker."""


class Machine(_Entry):
    resources: R


class Configuration(_Entry):
    tables: dict[str, Any]  # the queues, and Fluxion's settings


class Nodes(_Entry):
    down: str  # all ranks that are now drained, offline or unresponsive
    event: str = ""  # of RFC 44
    reason: str = ""


class Queues(_Entry):
    stopped: list[str]  # "" where the instance has no named queues


class JobEntry(_Entry):
    id: int


class Submit(JobEntry):
    user: int
    jobspec: dict[str, Any]  # without the command, folder, environment and files
    nested: bool = False  # the command starts a Flux instance


class Update(JobEntry):
    changes: dict[str, Any]  # by dotted path in the jobspec


class Priority(JobEntry):
    """A job has none until its dependencies are met, and 0 while it is held."""

    priority: Annotated[int, Meta(ge=0, lt=2**32)]


class Estimate(JobEntry):
    start: float


class Alloc(JobEntry):
    resources: list[RLite]


class Raise(JobEntry):
    """An exception that ends the job."""

    kind: str  # "alloc" is the scheduler's denial; or PURGED


class Free(JobEntry):
    """The job has ended, and any housekeeping begins."""


class Housekeeping(JobEntry):
    ranks: str  # those that it still keeps from the scheduler


Entry = (
    Shadow | Watch | Leave | Machine | Configuration | Nodes | Queues
    | Submit | Update | Priority | Estimate | Alloc | Raise | Free | Housekeeping
)  # fmt: skip


class _Versioned(Struct):
    version: int


_decode = msgspec.json.Decoder(Entry).decode


def is_record(head: str) -> bool:
    return bool(_OPENING.match(head))


def read_entries(lines: Iterable[str]) -> Iterator[Entry]:
    """A last line that is cut short is left out: the shadow may be writing it, or have been killed."""
    begun = False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if not begun and (version := msgspec.json.decode(line, type=_Versioned).version) > VERSION:
                raise FormatError(
                    f"the record has version {version}, and this fluxsched reads {VERSION}: upgrade"
                )
            begun = True
            yield _decode(line)
        except (msgspec.DecodeError, RecursionError) as fault:
            if line.endswith("\n") or isinstance(fault, msgspec.ValidationError):
                raise FormatError(f"line {number}: {fault}") from None

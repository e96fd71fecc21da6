"""What one daemon keeps in its state directory: its name in the Lease, and the rank of each node.

Reservations name nodes by rank, so a node keeps its rank through a restart, and no rank is used twice.
"""

import secrets
import socket
import zlib
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import structlog
from msgspec import Meta, Struct, field

from fluxsched.formats.errors import FluxschedError

FILE_NAME = "kubernetes.json"

Rank = Annotated[int, Meta(ge=0, lt=2**32 - 1)]

log = structlog.get_logger()


class _Stored(Struct):
    version: Literal[1]
    token: str
    next_rank: Rank = 0
    ranks: dict[str, Rank] = field(default_factory=dict)


class Replica:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / FILE_NAME
        self._changed = True
        try:
            self._stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            self._stored = _Stored(1, secrets.token_hex(4))
        except (OSError, msgspec.DecodeError) as fault:
            raise FluxschedError(
                f"cannot read {self._path}: {fault}. Remove it to start afresh, and make reservations again"
            ) from None
        self.save()

    @property
    def identity(self) -> str:
        """The directory is locked, so whoever had this name before is dead, and its Lease can be taken."""
        place = zlib.crc32(bytes(self._path.resolve()))
        return f"{socket.gethostname()}_{self._stored.token}{place:08x}"

    def rank_of(self, node: str) -> int:
        stored = self._stored
        if node not in stored.ranks:
            stored.ranks[node] = stored.next_rank
            stored.next_rank += 1
            self._changed = True
        return stored.ranks[node]

    def retire(self, node: str) -> None:
        del self._stored.ranks[node]
        self._changed = True

    def keep_only(self, nodes: Container[str]) -> None:
        for node in [node for node in self._stored.ranks if node not in nodes]:
            self.retire(node)

    def save(self) -> None:
        if not self._changed:
            return
        self._changed = False
        draft = self._path.with_suffix(".new")
        try:
            draft.write_bytes(msgspec.json.encode(self._stored))
            draft.replace(self._path)
        except OSError as fault:
            log.warning("the nodes' ranks were not stored", path=str(self._path), why=fault.strerror)

"""What the daemon knows of a Flux site across conversations, and keeps of it across restarts."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from fluxsched.fluxion import tables
from fluxsched.fluxion.access import Access
from fluxsched.fluxion.options import FluxSettings
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.topology import Device

FILE_NAME = "fluxion.json"


class Marked(Struct):
    """What is marked in Fluxion's graph, by a site's services or by Fluxion's own grants."""

    nodes: set[str] = field(default_factory=set)  # the paths of nodes and groups that are down
    down: set[Device] = field(default_factory=set)
    up: set[Device] = field(default_factory=set)  # although the graph says that they are down
    properties: dict[str, dict[str, bool]] = field(default_factory=dict)  # set or removed, by name and host
    held: dict[int, tuple[Device, ...]] = field(default_factory=dict)  # by job, where its R does not say


class Kept(Struct, frozen=True):
    """What cannot be asked of Flux again."""

    version: Literal[1] = 1
    arguments: tables.Arguments = field(default_factory=dict)  # of the modules that were unloaded
    marked: Marked = field(default_factory=Marked)


def load_kept(state_dir: Path) -> Kept:
    path = state_dir / FILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=Kept)
    except FileNotFoundError:
        return Kept()
    except (OSError, msgspec.DecodeError) as fault:
        raise FluxschedError(f"cannot read {path} ({fault}): mend it, or delete it to start afresh") from None


class Site:
    def __init__(self, state_dir: Path, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `configuration` is first known, and when it has changed."""
        self._path, self._on_change = state_dir / FILE_NAME, on_change
        self.kept = load_kept(state_dir)
        self.configuration: dict[str, Any] = {}  # the tables that matter to a scheduler
        self._configured = False
        self.access = Access(private=True)  # until Flux has said otherwise
        self.settings = FluxSettings()  # with what is taken over from Fluxion

    def configure(self, config: dict[str, Any]) -> None:
        """Takes Flux's whole configuration."""
        configuration = tables.in_force(config, self.kept.arguments, os.environ)
        self.access = Access.of(configuration)
        if configuration != self.configuration or not self._configured:
            self.configuration, self._configured = configuration, True
            self._on_change()

    def keep(self, **changes: Any) -> None:
        """Raises FluxschedError, and then nothing has changed."""
        kept, draft = msgspec.structs.replace(self.kept, **changes), self._path.with_suffix(".new")
        if kept == self.kept:
            return
        try:
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(kept))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as fault:
            raise FluxschedError(f"cannot write {self._path}: {fault.strerror}") from None
        self.kept = kept

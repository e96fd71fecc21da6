"""The three methods of Fluxion's that a site's services call: they mark parts of the graph by their paths.

As in Fluxion, a part is out of service while it or anything above it is marked down, and only a node's
properties bear on jobs. Unlike Fluxion's, these marks outlast a restart.
"""

import errno
import re
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct
from pyroaring import BitMap

from fluxsched.core import Core, Event, events, union
from fluxsched.fluxion.site import Site
from fluxsched.formats.constraint import check_property_name
from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.formats.idset import bits
from fluxsched.formats.scheduling import SchedulingKey
from fluxsched.formats.topology import Device
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import Message

_ROOT = "/cluster0"  # of the graph that Fluxion makes from an R that has none
_REASON = "marked down by sched-fluxion-resource.set_status"

_Paths = str | Annotated[list[str], Meta(min_length=1)]


class _SetStatus(Struct):
    resource_path: str
    status: Literal["up", "down"]


class _SetProperty(Struct):
    sp_resource_path: _Paths
    sp_keyval: Annotated[str, Meta(pattern="^[^=]+=.")]


class _RemoveProperty(Struct):
    resource_path: _Paths
    key: str


_read_status, _read_set, _read_remove = reader(_SetStatus), reader(_SetProperty), reader(_RemoveProperty)


class _NoSuchPath(FormatError):
    def __init__(self, path: str) -> None:
        super().__init__(f"could not find path {quoted(path)} in the resource graph")


class Marks:
    def __init__(
        self, site: Site, core: Core, key: SchedulingKey | None, tell: Callable[[Event], None]
    ) -> None:
        """Applies the marks that were kept. `tell` must reach the core without passing `amend`."""
        self._site, self._core, self._key, self._tell = site, core, key, tell
        self._flux_up = core.cluster.up.copy()
        self._down = BitMap()
        self._apply_status(BitMap(), [])
        for name, paths in site.kept.properties.items():
            for having in (True, False):
                self._apply_property(name, [path for path in paths if paths[path] == having], having)
        self.methods: dict[str, Callable[[bytes | None], object]] = {
            "set_status": self._set_status,
            "set_property": self._set_property,
            "remove_property": self._remove_property,
        }

    def respond(self, request: Message) -> Message:
        method = request.topic.rpartition(".")[2]
        try:
            return request.reply(self.methods[method](request.payload))
        except FormatError as fault:
            missing = isinstance(fault, _NoSuchPath) and method != "set_status"
            return request.refuse(errno.ENOENT if missing else errno.EINVAL, str(fault))
        except FluxschedError as fault:
            return request.refuse(errno.EIO, str(fault))

    def amend(self, update: events.Update) -> None:
        """A node is up only while both Flux and the marks say so."""
        self._flux_up = (self._flux_up | update.up) - update.down - update.shrink
        update.up = update.up - self._down

    def _find(self, path: str) -> tuple[BitMap, list[Device]] | None:
        """The nodes and the devices at a path or below it."""
        if self._key and (found := self._key.find(path)):
            return found
        cluster = self._core.cluster
        if path == _ROOT:
            return cluster.ranks, []
        if not (inside := re.fullmatch(rf"{_ROOT}/([\w.-]+)(?:/(.+))?", path, re.ASCII)):
            return None
        ranks, part = cluster.hosts.ranks(inside[1]), inside[2]
        if not part:
            return (ranks, []) if ranks else None
        gpus = [(rank, str(gpu)) for rank in ranks for gpu in bits(cluster.type_of[rank].gpu_ids)]
        devices = [Device("gpu", gpu, rank) for rank, gpu in gpus if part == f"gpu{gpu}"]
        return (BitMap(), devices) if devices else None

    def _set_status(self, payload: bytes | None) -> None:
        wish = _read_status(payload)
        path, down = wish.resource_path, self._site.kept.down
        if (found := self._find(path)) is None:
            raise _NoSuchPath(path)
        if not any(found):
            raise FormatError(f"{quoted(path)} has no node, GPU or drive: nothing else can be marked down")
        self._site.keep(down=down | {path} if wish.status == "down" else down - {path})
        self._apply_status(found[0], [] if found[0] else found[1])

    def _apply_status(self, ranks: BitMap, devices: list[Device]) -> None:
        """`ranks` and `devices` come up, unless a mark still keeps them down."""
        marked = list(filter(None, map(self._find, self._site.kept.down)))
        self._down = union(nodes for nodes, _ in marked)
        drained = {device for nodes, below in marked if not nodes for device in below}
        up = self._core.cluster.up
        coming, going = (ranks & self._flux_up) - self._down - up, self._down & up
        if coming or going:
            self._tell(events.Update(coming, going))
        if back := tuple(device for device in devices if device not in drained):
            self._tell(events.Undrain(back))
        if out := tuple(device for device in devices if device in drained):
            self._tell(events.Drain(out, _REASON))

    def _set_property(self, payload: bytes | None) -> object:
        wish = _read_set(payload)
        return self._change_property(wish.sp_keyval.partition("=")[0], wish.sp_resource_path, True)

    def _remove_property(self, payload: bytes | None) -> object:
        wish = _read_remove(payload)
        return self._change_property(wish.key, wish.resource_path, False)

    def _change_property(self, name: str, where: str | list[str], having: bool) -> object:
        check_property_name(name)
        paths, kept = [where] if isinstance(where, str) else where, self._site.kept.properties
        for path in paths:
            if self._find(path) is None:
                raise _NoSuchPath(path)
        self._site.keep(properties=kept | {name: kept.get(name, {}) | dict.fromkeys(paths, having)})
        self._apply_property(name, paths, having)
        return {}

    def _apply_property(self, name: str, paths: list[str], having: bool) -> None:
        hosts = self._core.cluster.hosts
        nodes = BitMap(
            rank
            for path in paths
            for rank in (self._find(path) or (BitMap(),))[0]
            if hosts.name(rank) == path.rpartition("/")[2]
        )
        if nodes:
            change = {name: nodes}
            self._tell(
                events.Update(property_add=change) if having else events.Update(property_remove=change)
            )

"""The three methods of Fluxion's that a site's services call: they mark parts of the graph by their paths.

As in Fluxion, a node is out of service while it or any group above it is marked down, and only a node's
properties bear on jobs. Unlike Fluxion's, these marks outlast a restart.
"""

import errno
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from pyroaring import BitMap

from fluxsched.core import Core, Event, events, union
from fluxsched.fluxion.graph_paths import Part, find_part
from fluxsched.fluxion.site import Site
from fluxsched.formats.constraint import check_property_name
from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.formats.scheduling import SchedulingKey
from fluxsched.formats.topology import Device
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import Message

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
        self._as_down = {device for device, _ in key.topology.drained} if key else set()  # in the graph
        marked = site.kept.marked
        self._apply_nodes(BitMap())
        self._apply_devices(marked.down, marked.up)
        for name, hosts in marked.properties.items():
            for having in (True, False):
                self._apply_property(name, [host for host in hosts if hosts[host] == having], having)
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

    def _find(self, path: str) -> Part:
        if (part := find_part(path, self._key, self._core.cluster)) is None:
            raise _NoSuchPath(path)
        return part

    def _set_status(self, payload: bytes | None) -> None:
        wish, marked = _read_status(payload), self._site.kept.marked
        path, down = wish.resource_path, wish.status == "down"
        ranks, devices = self._find(path)
        if ranks:
            self._site.keep(
                marked=replace(marked, nodes=marked.nodes | {path} if down else marked.nodes - {path})
            )
            self._apply_nodes(ranks)
        elif devices:
            going, coming = (set(devices), set()) if down else (set(), set(devices))
            up = marked.up - going | coming & self._as_down
            self._site.keep(marked=replace(marked, down=marked.down - coming | going, up=up))
            self._apply_devices(going, coming)
        else:
            raise FormatError(f"{quoted(path)} has no node, GPU or drive: nothing else can be marked down")

    def _apply_nodes(self, ranks: BitMap) -> None:
        """`ranks` come up, unless Flux or a mark keeps them down."""
        cluster = self._core.cluster
        parts = (find_part(path, self._key, cluster) for path in self._site.kept.marked.nodes)
        self._down = union(part.ranks for part in parts if part)
        coming, going = (ranks & self._flux_up) - self._down - cluster.up, self._down & cluster.up
        if coming or going:
            self._tell(events.Update(coming, going))

    def _apply_devices(self, going: set[Device], coming: set[Device]) -> None:
        if going:
            self._tell(events.Drain(tuple(sorted(going, key=repr)), _REASON))
        if coming:
            self._tell(events.Undrain(tuple(sorted(coming, key=repr))))

    def _set_property(self, payload: bytes | None) -> object:
        wish = _read_set(payload)
        return self._change_property(wish.sp_keyval.partition("=")[0], wish.sp_resource_path, True)

    def _remove_property(self, payload: bytes | None) -> object:
        wish = _read_remove(payload)
        return self._change_property(wish.key, wish.resource_path, False)

    def _change_property(self, name: str, where: str | list[str], having: bool) -> object:
        check_property_name(name)
        marked, hosts = self._site.kept.marked, self._core.cluster.hosts
        named = [
            hosts.name(rank)
            for path in ([where] if isinstance(where, str) else where)
            for rank in self._find(path).ranks
            if hosts.name(rank) == path.rpartition("/")[2]
        ]
        changed = {name: marked.properties.get(name, {}) | dict.fromkeys(named, having)}
        self._site.keep(marked=replace(marked, properties=marked.properties | changed))
        self._apply_property(name, named, having)
        return {}

    def _apply_property(self, name: str, hosts: list[str], having: bool) -> None:
        if ranks := union(map(self._core.cluster.hosts.ranks, hosts)):
            change = {name: ranks}
            self._tell(
                events.Update(property_add=change) if having else events.Update(property_remove=change)
            )

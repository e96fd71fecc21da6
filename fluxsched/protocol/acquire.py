"""Turns the responses to `resource.acquire` (RFC 28) into the core's events."""

from collections.abc import Callable

import structlog
from pyroaring import BitMap

from fluxsched.core import Event, Inventory, events
from fluxsched.formats.errors import FormatError
from fluxsched.formats.hostlist import format_hostlist, parse_hostlist
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.resource_set import R, ResourceSet, parse_resource_set, read_properties
from fluxsched.formats.scheduling import SchedulingKey, read_scheduling
from fluxsched.formats.topology import Topology
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.payloads import AcquireResponse

Describe = Callable[[ResourceSet, Topology], Topology]

_read_news = reader(AcquireResponse)

log = structlog.get_logger()


class Acquired:
    def __init__(self, describe: Describe, from_flux: bool) -> None:
        self._describe, self._from_flux = describe, from_flux
        self.key: SchedulingKey | None = None  # the inventory's `scheduling` key, of which grants get a part

    def inventory(self, payload: bytes | None) -> Inventory:
        news = _read_news(payload)
        if news.resources is None:
            raise FormatError("the first response to resource.acquire has no resources")
        inventory = self._nodes(news.resources, news.topology, parse_idset(news.up))
        inventory.growing = news.growing
        return inventory

    def changes(self, payload: bytes | None, was_up: BitMap) -> list[Event]:
        news = _read_news(payload)
        up, down, shrink = map(parse_idset, (news.up, news.down, news.shrink))
        properties = read_properties(news.property_add), read_properties(news.property_remove)
        update = events.Update(up, down, shrink, *properties, news.expiration)
        if news.add is None:
            return [update]
        return [events.AddNodes(self._nodes(news.add, news.topology, (was_up | up) - down - shrink)), update]

    def _nodes(self, r: R, topology: Topology | None, up: BitMap) -> Inventory:
        if self._from_flux:  # into a spelling that both read alike
            hosts = r.execution.nodelist
            hosts[:] = [format_hostlist(parse_hostlist(each, from_flux=True)) for each in hosts]
        resources = parse_resource_set(r)
        try:
            key = read_scheduling(resources)
        except FormatError as fault:
            log.warning("scheduling without the topology in R", why=str(fault))
            key = None
        topology = self._describe(resources, topology or (key.topology if key else Topology()))
        self.key = key or self.key
        return Inventory.of(resources, up & resources.ranks, topology)

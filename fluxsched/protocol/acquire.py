"""Turns the responses to `resource.acquire` (RFC 28) into the core's events."""

from collections.abc import Callable
from typing import Literal

import structlog
from pyroaring import BitMap

from fluxsched.core import AccountSettings, Event, Inventory, events
from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.resource_set import RawR, ResourceSet, parse_resource_set, read_properties
from fluxsched.formats.scheduling import MatchFormat, SchedulingKey, read_scheduling
from fluxsched.formats.topology import Topology
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.payloads import AcquireResponse

Describe = Callable[[ResourceSet, Topology], Topology]


class _News(AcquireResponse):
    """A large graph stays text until `read_scheduling` condenses it."""

    resources: RawR | None = None  # type: ignore[assignment]
    add: RawR | None = None  # type: ignore[assignment]


_read_news = reader(_News)

log = structlog.get_logger()


class Acquired:
    def __init__(self, describe: Describe, offer: Callable[[AccountSettings], None], from_flux: bool) -> None:
        self._describe, self._offer, self._from_flux = describe, offer, from_flux
        self._match_format: MatchFormat = "rv1"
        self.key: SchedulingKey | None = None  # the inventory's `scheduling` key, of which grants get a part

    def set_match_format(self, match_format: MatchFormat | Literal[""]) -> None:
        self._match_format = match_format or "rv1"
        if self.key:
            self.key.match_format = self._match_format

    def inventory(self, payload: bytes | None) -> Inventory:
        news = _read_news(payload)
        if news.resources is None:
            raise FormatError("the first response to resource.acquire has no resources")
        self._offer(news.accounts or AccountSettings())
        inventory = self._nodes(news.resources, news.topology, parse_idset(news.up))
        inventory.growing = news.growing
        return inventory

    def changes(self, payload: bytes | None, was_up: BitMap) -> list[Event]:
        news = _read_news(payload)
        if news.accounts is not None:
            self._offer(news.accounts)
        up, down, shrink = map(parse_idset, (news.up, news.down, news.shrink))
        properties = read_properties(news.property_add), read_properties(news.property_remove)
        update = events.Update(up, down, shrink, *properties, news.expiration)
        if news.add is None:
            return [update]
        return [events.AddNodes(self._nodes(news.add, news.topology, (was_up | up) - down - shrink)), update]

    def _nodes(self, r: RawR, topology: Topology | None, up: BitMap) -> Inventory:
        resources = parse_resource_set(r, self._from_flux)
        try:
            key = read_scheduling(resources, self._match_format)
        except FormatError as fault:
            log.warning("scheduling without the topology in R", why=str(fault))
            key = None
        topology = self._describe(resources, topology or (key.topology if key else Topology()))
        self.key = key or self.key
        return Inventory.of(resources, up & resources.ranks, topology)

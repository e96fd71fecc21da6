"""Reads an instance through its broker, and changes nothing. It works while another scheduler is loaded."""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct
from pyroaring import BitMap

from fluxsched.fluxion import tables
from fluxsched.fluxion.broker import Broker, Refusal
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.resource_set import RawR, ResourceSet, parse_resource_set
from fluxsched.protocol import services
from fluxsched.protocol.decoding import reader


class _Params(Struct):
    params: dict[str, Any]


class _Inventory(Struct):
    R: RawR


class _Status(Struct):
    exclude: str = ""
    online: str = ""
    torpid: str = ""
    drain: dict[str, Any] = {}  # by idset


class _Queues(Struct):
    queues: list[str] = []


class _QueueStatus(Struct):
    start: bool = True


class JobEvent(Struct, gc=False):
    name: str
    timestamp: float = 0.0
    context: dict[str, Any] = {}


class ActiveJob(Struct, gc=False):
    id: int
    events: list[JobEvent]
    jobspec: Raw = Raw()
    R: Raw = Raw()

    def _last(self, name: str) -> dict[str, Any] | None:
        return next((each.context for each in reversed(self.events) if each.name == name), None)

    @property
    def user(self) -> int:
        return int((self._last("submit") or {}).get("userid", 0))

    @property
    def priority(self) -> int:
        """0 while it is held, or waits for a dependency."""
        return int((self._last("priority") or {}).get("priority", 0))

    @property
    def holds_resources(self) -> bool:
        alloc = self._last("alloc")
        return alloc is not None and not alloc.get("bypass") and self._last("free") is None

    @property
    def waits(self) -> bool:
        fatal = any(each.name == "exception" and not each.context.get("severity") for each in self.events)
        return not fatal and self._last("alloc") is None

    def current_jobspec(self) -> bytes | Raw:
        """With what `flux update` and Flux's plugins have changed since the submission."""
        updates = [each.context for each in self.events if each.name == "jobspec-update"]
        if not updates:
            return self.jobspec
        jobspec = _read_object(self.jobspec)
        for path, value in (item for update in updates for item in update.items()):
            *outer, last = path.split(".")
            place: Any = jobspec
            for key in outer:
                place = place[int(key)] if isinstance(place, list) else place.setdefault(key, {})
            place[int(last) if isinstance(place, list) else last] = value
        return msgspec.json.encode(jobspec)


_read_job, _read_object = reader(ActiveJob), reader(dict[str, Any])


async def scheduler_modules(broker: Broker) -> list[str]:
    with suppress(Refusal):
        return services.scheduler_modules((await broker.ask("module.list")).payload)
    return []


async def runs_fluxion(broker: Broker) -> bool:
    return tables.QMANAGER in await scheduler_modules(broker)


async def read_arguments(broker: Broker) -> tables.Arguments:
    """Those of Fluxion's modules that are loaded. They cannot be had after the unload."""
    found: tables.Arguments = {}
    loaded = await scheduler_modules(broker)
    for module in (each for each in tables.MODULES if each in loaded):
        with suppress(Refusal):
            params = (await broker.get(_Params, f"{module}.params")).params
            config = await broker.get(dict[str, Any], "config.get")
            found[module] = tables.arguments(module, params, tables.configured(config, module, os.environ))
    return found


async def read_configuration(broker: Broker, arguments: tables.Arguments | None = None) -> dict[str, Any]:
    """The tables that matter to a scheduler, as JSON. By default with the loaded modules' arguments."""
    config = await broker.get(dict[str, Any], "config.get")
    if arguments is None:
        arguments = await read_arguments(broker)
    return tables.in_force(config, arguments, os.environ)


async def read_inventory(broker: Broker) -> ResourceSet:
    """What `resource.acquire` would give."""
    r = (await broker.get(_Inventory, "resource.get")).R
    excluded = parse_idset((await broker.get(_Status, "resource.status")).exclude)
    whole = parse_resource_set(r, from_flux=True)
    resources = whole.subset(whole.ranks - excluded)
    resources.scheduling = whole.scheduling
    return resources


async def read_up(broker: Broker) -> BitMap:
    status = await broker.get(_Status, "resource.status")
    return parse_idset(status.online).difference(*map(parse_idset, (status.torpid, *status.drain)))


async def stopped_queues(broker: Broker) -> set[str]:
    """The empty name stands for the one queue of an instance that names none."""
    stopped = set()
    for name in (await broker.get(_Queues, "job-manager.queue-list")).queues or [""]:
        if not (
            await broker.get(_QueueStatus, "job-manager.queue-status", {"name": name} if name else {})
        ).start:
            stopped.add(name)
    return stopped


async def active_jobs(broker: Broker) -> AsyncIterator[ActiveJob]:
    """Every job that has not ended, with its events so far. Flux goes on sending until the link closes."""
    async for response in broker.stream("job-manager.events-journal", {"full": False}):
        job = _read_job(response.payload)
        if job.id < 0:
            return
        yield job

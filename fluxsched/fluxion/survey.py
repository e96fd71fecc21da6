"""Reads an instance through its broker, and changes nothing. It works while another scheduler is loaded."""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct

from fluxsched.fluxion import tables
from fluxsched.fluxion.broker import Broker, Refusal
from fluxsched.formats.hostlist import format_hostlist, parse_hostlist
from fluxsched.formats.idset import parse_idset
from fluxsched.formats.resource_set import R, ResourceSet, parse_resource_set
from fluxsched.protocol.decoding import reader

_TABLES = ("queues", "access")


class _Params(Struct):
    params: dict[str, Any]


class _Inventory(Struct):
    R: R


class _Status(Struct):
    exclude: str = ""


class JobEvent(Struct, gc=False):
    name: str
    timestamp: float = 0.0
    context: dict[str, Any] = {}


class ActiveJob(Struct, gc=False):
    id: int
    events: list[JobEvent]
    jobspec: Raw = Raw()
    R: Raw = Raw()


_read_job = reader(ActiveJob)


async def read_arguments(broker: Broker) -> tables.Arguments:
    """Those of Fluxion's modules that are loaded. They cannot be had after the unload."""
    found: tables.Arguments = {}
    for module in tables.MODULES:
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
    found = {name: config[name] for name in _TABLES if name in config}
    for module in tables.MODULES:
        written = tables.configured(config, module, os.environ)
        if in_force := tables.with_arguments(written, arguments.get(module, {})):
            found[module] = in_force
    return found


async def read_inventory(broker: Broker) -> ResourceSet:
    """What `resource.acquire` would give."""
    r = (await broker.get(_Inventory, "resource.get")).R
    excluded = parse_idset((await broker.get(_Status, "resource.status")).exclude)
    hosts = r.execution.nodelist
    hosts[:] = [format_hostlist(parse_hostlist(each, from_flux=True)) for each in hosts]
    whole = parse_resource_set(r)
    resources = whole.subset(whole.ranks - excluded)
    resources.scheduling = whole.scheduling
    return resources


async def active_jobs(broker: Broker) -> AsyncIterator[ActiveJob]:
    """Every job that has not ended, with its events so far. Flux goes on sending until the link closes."""
    async for response in broker.stream("job-manager.events-journal", {"full": False}):
        job = _read_job(response.payload)
        if job.id < 0:
            return
        yield job

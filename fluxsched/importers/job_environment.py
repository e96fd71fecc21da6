"""Keeps a process to what a job holds of this host: its CPUs, and the variables for its GPUs and devices."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache

from msgspec.structs import replace

from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.extras import HeldShare, read_extras
from fluxsched.formats.idset import bits, parse_idset, parse_mask
from fluxsched.formats.resource_set import R
from fluxsched.formats.share import WHOLE, format_thousandths
from fluxsched.importers.device import Device
from fluxsched.importers.devices.registry import load_vendors
from fluxsched.importers.devices.vendor import Vendor
from fluxsched.importers.gpus import MAX_GPUS, Gpus
from fluxsched.importers.host import Host
from fluxsched.importers.node import Node, vendor_order

Warn = Callable[[str], None]

_ANY_GPUS = Gpus({index: Device(index=index) for index in range(MAX_GPUS)})

_this_host = cache(Host)
_vendors = cache(load_vendors)


@lru_cache(maxsize=16)
def _devices_of(vendor: Vendor, minute: float) -> Gpus:
    """Kept for a minute, since a card may be split anew. A failure is not kept."""
    return vendor.find()


def cpus_of_cores(cores: Iterable[int]) -> set[int]:
    """The operating system's CPU numbers, for `os.sched_setaffinity`, of these core ids of this host."""
    return _this_host().cpus(cores)


def job_environment(r: R, environ: Mapping[str, str], warn: Warn = print, job: int = 0) -> dict[str, str]:
    """The variables to lay over `environ`, for an R of this host alone. They hide all that it lacks."""
    lite, held = r.execution.R_lite[0], r.execution.fluxsched
    gpus = list(bits(parse_mask(lite.children.gpu)))
    shares = {each.id: each for each in (held.shares if held else ()) if each.type == "gpu"}
    others = {(each.type, each.id) for each in read_extras(held, parse_idset(lite.rank)).devices}
    node = _find(gpus, warn) if gpus or others else Node()
    more = [each for key, each in node.other_devices().items() if key in others]
    environment: dict[str, str] = {}
    against: set[str] = set()
    for name, own in _by_vendor(node, gpus).items():
        vendor = _vendors()[name]
        if len(own) > 1 and any(device.profile for device in own.values()):
            warn("the job has a MIG instance among several GPUs, and a CUDA process may use only one of them")
        try:
            environment |= vendor.environment(
                [*own.values(), *(each for maker, each in more if maker == name)]
            )
            environment |= _limits(vendor, own, shares, job)
        except FluxschedError as fault:
            if name in node.gpus:
                raise
            warn(str(fault))
        hidden = vendor.hidden(node.gpus.get(name, _ANY_GPUS), environ) if own else {}
        against |= {hidden[device.index] for device in own.values() if device.index in hidden}
    for variable in sorted(against):
        warn(
            f"{variable} is {quoted(environ[variable])} here, but the job was given GPU {lite.children.gpu} "
            "and runs there: start the daemon with that variable to keep jobs within it"
        )
    if least := min((each.thousandths for each in shares.values()), default=0):
        environment["FLUXSCHED_GPU_SHARE"] = format_thousandths(least)
    return environment


def _by_vendor(node: Node, gpus: list[int]) -> dict[str, dict[int, Device]]:
    """The job's GPUs by their ids. Where the host shows none, a file has declared them for any vendor."""
    found = {gpu: (vendor, device) for gpu, vendor, device in node.numbered_gpus()}
    if not found:
        return {
            name: {} if name in node.gpus else {gpu: Device(index=gpu) for gpu in gpus} for name in _vendors()
        }
    if missing := [gpu for gpu in gpus if gpu not in found]:
        raise FluxschedError(
            f"this host has no GPU {missing[0]}: compare `fluxsched discover` with the daemon's"
        )
    return {name: {gpu: found[gpu][1] for gpu in gpus if found[gpu][0] == name} for name in node.gpus}


def _limits(
    vendor: Vendor, gpus: dict[int, Device], shares: dict[int, HeldShare], job: int
) -> Mapping[str, str]:
    if gpus.keys().isdisjoint(shares):
        return {}
    held = [shares.get(gpu) or HeldShare("gpu", "", gpu, WHOLE) for gpu in gpus]
    sized = [replace(gpus[each.id], memory=gpus[each.id].memory or each.gpu_memory_mib) for each in held]
    return vendor.limits(sized, [each.thousandths for each in held], job)


def _find(gpus: list[int], warn: Warn) -> Node:
    node = Node()
    faults = []
    for name, vendor in _vendors().items():
        try:
            if (own := _devices_of(vendor, time.monotonic() // 60)).devices or own.others:
                node.gpus[name] = own
        except FluxschedError as fault:
            faults.append((name, fault))
    for name, failure in faults:
        later = (
            each for each, own in node.gpus.items() if own.devices and vendor_order(name) < vendor_order(each)
        )
        if gpus and any(later):  # their ids follow those that are now unknown
            raise FluxschedError(f"cannot tell which GPUs the job has: {failure}")
        warn(str(failure))
    return node

"""Keeps a process to what a job holds of this host: its CPUs, and the variables for its GPUs and devices."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from msgspec.structs import replace

from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.formats.extras import read_extras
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

_this_host = cache(Host)
_vendors = cache(load_vendors)


@cache  # a failure is not kept, so the next job tries again
def _devices_of(vendor: Vendor) -> Gpus:
    return vendor.find()


def cpus_of_cores(cores: Iterable[int]) -> set[int]:
    """The operating system's CPU numbers, for `os.sched_setaffinity`, of these core ids of this host."""
    return _this_host().cpus(cores)


def job_environment(r: R, environ: Mapping[str, str], warn: Warn = print, job: int = 0) -> dict[str, str]:
    """The variables to lay over `environ`, for an R of this host alone. They hide all that it lacks."""
    lite, held = r.execution.R_lite[0], r.execution.fluxsched
    gpus = list(bits(parse_mask(lite.children.gpu)))
    shares = {each.id: each for each in (held.shares if held else ()) if each.type == "gpu"}
    others = [(each.type, each.id) for each in read_extras(held, parse_idset(lite.rank)).devices]
    node = _find(gpus, warn) if gpus or others else Node()
    found = {gpu: (vendor, device) for gpu, vendor, device in node.numbered_gpus()}
    if found and (missing := [gpu for gpu in gpus if gpu not in found]):
        raise FluxschedError(
            f"this host has no GPU {missing[0]}: compare `fluxsched discover` with the daemon's"
        )
    if len(gpus) > 1 and any(found[gpu][1].profile for gpu in gpus if found):
        warn("the job has a MIG instance among several GPUs, and a CUDA process may use only one of them")
    other_devices = node.other_devices()
    environment: dict[str, str] = {}
    against: set[str] = set()
    for name, vendor in _vendors().items():
        if found and name not in node.gpus:
            continue
        if found:
            known, own = node.gpus[name], {gpu: found[gpu][1] for gpu in gpus if found[gpu][0] == name}
        else:  # a resource file has declared them, and they may be any vendor's
            known = Gpus({index: Device(index=index) for index in range(MAX_GPUS)})
            own = {} if name in node.gpus else {gpu: Device(index=gpu) for gpu in gpus}
        more = [
            other_devices[key][1] for key in others if key in other_devices and other_devices[key][0] == name
        ]
        try:
            environment |= vendor.environment([*own.values(), *more])
            if own.keys() & shares.keys():
                amounts = [shares[gpu].thousandths if gpu in shares else WHOLE for gpu in own]
                sized = [
                    replace(
                        device, memory=device.memory or (shares[gpu].gpu_memory_mib if gpu in shares else 0)
                    )
                    for gpu, device in own.items()
                ]
                environment |= vendor.limits(sized, amounts, job)
        except FluxschedError as fault:
            if name in node.gpus:
                raise
            warn(str(fault))
        hidden = vendor.hidden(known, environ) if own else {}
        against |= {hidden[device.index] for device in own.values() if device.index in hidden}
    for variable in sorted(against):
        warn(
            f"{variable} is {quoted(environ[variable])} here, but the job was given GPU {lite.children.gpu} "
            "and runs there: start the daemon with that variable to keep jobs within it"
        )
    if shares:
        environment["FLUXSCHED_GPU_SHARE"] = format_thousandths(
            min(each.thousandths for each in shares.values())
        )
    return environment


def _find(gpus: list[int], warn: Warn) -> Node:
    node = Node()
    faults = []
    for name, vendor in _vendors().items():
        try:
            if (own := _devices_of(vendor)).devices or own.others:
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

"""NVIDIA GPUs and their MIG instances, from nvidia-smi."""

import math
from collections.abc import Mapping, Sequence

from fluxsched.formats.errors import FluxschedError, FormatError
from fluxsched.importers.device import Device
from fluxsched.importers.devices.tools import ToolFailed, run_tool
from fluxsched.importers.devices.vendor import Vendor, select
from fluxsched.importers.gpus import Gpus
from fluxsched.importers.sources.nvidia_smi import read_nvidia_smi

_MASK = "CUDA_VISIBLE_DEVICES"
_QUERY = "--query-gpu=index,name,uuid,memory.total"


class Nvidia(Vendor):
    def find(self) -> Gpus:
        try:
            gpus = _ask(f"{_QUERY},mig.mode.current", "--format=csv")
        except ToolFailed as fault:
            if "not a valid field" not in str(fault):  # a driver from before MIG
                raise
            gpus = _ask(_QUERY, "--format=csv")
        if gpus.instances:
            _add_details(gpus, "their MIG instances", "-L")
        if len(gpus.devices) > 1:  # a lone GPU has no links, and desktop drivers lack the command
            _add_details(gpus, "the links between them", "topo", "-m")
        return gpus

    def hidden(self, gpus: Gpus, environ: Mapping[str, str]) -> dict[int, str]:
        if _MASK not in environ:
            return {}
        usable = gpus.usable()
        shown = select(
            environ[_MASK], gpus.devices | {key: each for key, each in usable.items() if each.profile}
        )
        cards = {gpus.card_of(index) for index in shown if index in gpus.instances}
        return {key: _MASK for key, each in usable.items() if key not in shown and each.card not in cards}

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str]:
        # nvidia-smi counts in PCI order, and CUDA by default does not. An instance has no number there.
        names = (device.uuid if device.profile else str(device.index) for device in devices)
        return {_MASK: ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def limits(self, gpus: Sequence[Device], thousandths: Sequence[int], job: int) -> Mapping[str, str]:
        """CUDA heeds these while the MPS daemon runs."""
        limits = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(math.ceil(max(thousandths) / 10))}
        sizes = [
            f"{at}={max(1, gpu.memory * share // 1000)}M"
            for at, (gpu, share) in enumerate(zip(gpus, thousandths, strict=True))
            if gpu.memory
        ]
        return limits | ({"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(sizes)} if sizes else {})


def _ask(*arguments: str) -> Gpus:
    if not (output := run_tool("nvidia-smi", *arguments)).strip():
        return Gpus()
    try:
        return read_nvidia_smi(output).gpus["nvidia"]
    except FormatError as fault:
        raise FormatError(f"cannot read the output of `nvidia-smi {' '.join(arguments)}`: {fault}") from None


def _add_details(gpus: Gpus, what: str, *arguments: str) -> None:
    try:
        gpus.merge(_ask(*arguments))
    except FluxschedError as fault:
        gpus.warnings.append(f"the NVIDIA GPUs are known, but not {what}: {fault}")

"""NVIDIA GPUs, from nvidia-smi."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from fluxsched.formats.errors import FormatError
from fluxsched.importers.devices.interface import Device, DeviceLink
from fluxsched.importers.devices.tools import run_tool
from fluxsched.importers.node import Gpus
from fluxsched.importers.sources.nvidia_smi import read_nvidia_smi

_QUERY = ["nvidia-smi", "--query-gpu=index,name", "--format=csv"]
_TOPOLOGY = ["nvidia-smi", "topo", "-m"]
_ABSENT = (
    "couldn't communicate with",
    "no devices were found",
    "driver not loaded",
    "couldn't find libnvidia",
)


class Nvidia:
    @cached_property
    def _gpus(self) -> Gpus:
        if not (listed := run_tool(_QUERY, _ABSENT)).strip():
            return Gpus()
        gpus = self._read(_QUERY, listed)
        if len(gpus.devices) > 1:  # a lone GPU has no links, and desktop drivers lack the command
            gpus.merge(self._read(_TOPOLOGY, run_tool(_TOPOLOGY, ())))
        return gpus

    @staticmethod
    def _read(command: list[str], output: str) -> Gpus:
        try:
            return read_nvidia_smi(output).gpus["nvidia"]
        except FormatError as fault:
            raise FormatError(f"cannot read the output of `{' '.join(command)}`: {fault}") from None

    def devices(self) -> Sequence[Device]:
        return list(self._gpus.devices.values())

    def links(self) -> Sequence[DeviceLink]:
        return self._gpus.links

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str]:
        # nvidia-smi counts in PCI order, and CUDA by default does not.
        indexes = ",".join(str(device.index) for device in devices)
        return {"CUDA_VISIBLE_DEVICES": indexes, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

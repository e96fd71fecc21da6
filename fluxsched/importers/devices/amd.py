"""AMD GPUs, from the KFD driver's sysfs tree. ROCm cannot run without it, and counts in its order."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from fluxsched.formats.errors import FormatError
from fluxsched.importers.devices.interface import Device, DeviceLink
from fluxsched.importers.node import Gpus
from fluxsched.importers.sources.kfd import files_in_folder, read_kfd


class Amd:
    def __init__(self, topology: Path = Path("/sys/class/kfd/kfd/topology")) -> None:
        self._topology = topology

    @cached_property
    def _gpus(self) -> Gpus:
        try:
            files = files_in_folder(self._topology)
            return read_kfd(files).gpus["amd"] if files else Gpus()
        except FormatError as fault:
            raise FormatError(f"cannot read {self._topology}: {fault}") from None

    def devices(self) -> Sequence[Device]:
        return list(self._gpus.devices.values())

    def links(self) -> Sequence[DeviceLink]:
        return self._gpus.links

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str]:
        # HIP filters again what ROCr shows it, by CUDA_VISIBLE_DEVICES unless it has its own variable.
        return {
            "ROCR_VISIBLE_DEVICES": ",".join(str(device.index) for device in devices),
            "HIP_VISIBLE_DEVICES": ",".join(map(str, range(len(devices)))),
        }

"""AMD GPUs, from the KFD driver's sysfs tree. ROCm cannot run without it, and counts in its order."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from fluxsched.formats.errors import FormatError
from fluxsched.formats.idset import format_mask
from fluxsched.importers.device import Device
from fluxsched.importers.devices.vendor import Vendor, select
from fluxsched.importers.gpus import Gpus
from fluxsched.importers.sources.kfd import files_in_folder, read_kfd

_ROCR, _HIP, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


class Amd(Vendor):
    def __init__(self, topology: Path = Path("/sys/class/kfd/kfd/topology")) -> None:
        self._topology = topology

    def find(self) -> Gpus:
        try:
            files = files_in_folder(self._topology)
            return read_kfd(files).gpus["amd"] if files else Gpus()
        except FormatError as fault:
            raise FormatError(f"cannot read {self._topology}: {fault}") from None

    def hidden(self, gpus: Gpus, environ: Mapping[str, str]) -> dict[int, str]:
        """HIP counts again within what ROCr shows it, by its own variable or else by CUDA's."""
        shown = select(environ[_ROCR], gpus.devices) if _ROCR in environ else sorted(gpus.devices)
        hidden = dict.fromkeys(gpus.devices.keys() - shown, _ROCR)
        inner = _HIP if _HIP in environ else _CUDA
        if inner in environ and environ[inner] != environ.get(_ROCR):  # Slurm may set all to the same
            kept = select(environ[inner], {at: gpus.devices[index] for at, index in enumerate(shown)})
            hidden |= {index: inner for at, index in enumerate(shown) if at not in kept}
        return hidden

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str]:
        return {
            _ROCR: ",".join(str(device.index) for device in devices),
            _HIP: ",".join(map(str, range(len(devices)))),
        }

    def limits(self, gpus: Sequence[Device], thousandths: Sequence[int], job: int) -> Mapping[str, str]:
        limits = {"GPU_MAX_HEAP_SIZE": str(math.ceil(max(thousandths) / 10))}
        masks = [
            f"{at}:{format_mask(_compute_units(gpu.compute_units, share, job))}"
            for at, (gpu, share) in enumerate(zip(gpus, thousandths, strict=True))
            if gpu.compute_units > 1
        ]
        return limits | ({"HSA_CU_MASK": ";".join(masks)} if masks else {})


def _compute_units(total: int, thousandths: int, job: int) -> int:
    """In pairs, which Radeons need. Jobs in a row take the next ones, or all would crowd onto the first."""
    count = max(2, total * thousandths // 2000 * 2)
    return (1 << count) - 1 << job % (total // count) * count

"""What discovery and `run` need of a vendor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from fluxsched.importers.device import Device
from fluxsched.importers.gpus import Gpus


class Vendor(ABC):
    @abstractmethod
    def find(self) -> Gpus:
        """Empty where the tool or driver is not installed. Raises FluxschedError where it fails."""

    @abstractmethod
    def environment(self, devices: Sequence[Device]) -> Mapping[str, str]:
        """Variables that show a process only these devices, which may be none."""

    @abstractmethod
    def limits(self, gpus: Sequence[Device], thousandths: Sequence[int], job: int) -> Mapping[str, str]:
        """Variables that keep a process to so much of each GPU that `environment` shows it."""

    def hidden(self, gpus: Gpus, environ: Mapping[str, str]) -> dict[int, str]:
        """The GPUs that a process with this environment cannot see, each with the variable that hides it."""
        return {}


def select(mask: str, devices: Mapping[int, Device]) -> list[int]:
    """The keys that a list of indexes and UUIDs names. The runtimes stop at the first that names nothing.

    The start of a UUID will do. The partitions of a card may all have the card's.
    """
    chosen: dict[int, None] = {}
    for word in mask.split(","):
        word = word.strip().lower()
        if word.isascii() and word.isdigit():
            named = [int(word)] if len(word) < 9 and int(word) in devices else []
        else:
            named = [
                key for key, each in devices.items() if len(word) > 4 and each.uuid.lower().startswith(word)
            ]
        if len({devices[key].uuid for key in named}) != 1:
            break
        chosen |= dict.fromkeys(named)
    return list(chosen)

"""One vendor's devices in a node, as its sources tell them."""

import re

from msgspec import Struct, field
from msgspec.structs import replace

from fluxsched.formats.errors import FormatError, quoted
from fluxsched.importers.counts import check_count_name
from fluxsched.importers.device import Device, DeviceLink

MAX_GPUS = 256

_FACTS = ("model", "card", "memory", "uuid", "profile", "compute_units", "display")
_PROFILE = re.compile(r"(?:[0-9]{1,2}c\.)?[0-9]{1,2}g\.([0-9]{1,4})gb[a-z.,+-]{0,20}")


def mig_instance(profile: str, uuid: str = "") -> Device:
    """Its memory is what the profile's name says, which NVIDIA rounds up."""
    if not (match := _PROFILE.fullmatch(profile)):
        raise FormatError(f"{quoted(profile)} is not a MIG profile such as 1g.10gb")
    return Device(index=0, profile=profile, uuid=uuid, memory=int(match[1]) * 1024)


class Gpus(Struct):
    """By the vendor's own indexes."""

    devices: dict[int, Device] = field(default_factory=dict)
    links: list[DeviceLink] = field(default_factory=list)
    near: dict[int, int] = field(default_factory=dict)  # the nearest cores, where a source names them
    instances: dict[int, list[Device]] = field(default_factory=dict)  # of each card that is in MIG mode
    others: dict[tuple[str, int], Device] = field(default_factory=dict)  # those that are no GPUs, by type
    hidden: dict[int, str] = field(default_factory=dict)  # by which variable of the environment
    warnings: list[str] = field(default_factory=list)

    def add(self, device: Device) -> None:
        """Add a device, or what was not yet known of it."""
        if not 0 <= device.index < MAX_GPUS:
            raise FormatError(f"a device's number must be below {MAX_GPUS}")
        if device.type != "gpu":
            check_count_name(device.type)
            self.others[device.type, device.index] = device
            return
        known = self.devices.get(device.index, device)
        numa = device.numa if known.numa is None else known.numa
        facts = {name: getattr(known, name) or getattr(device, name) for name in _FACTS}
        self.devices[device.index] = replace(known, numa=numa, **facts)

    def merge(self, other: "Gpus") -> None:
        for device in other.devices.values():
            self.add(device)
        self.links += other.links
        self.instances |= {card: own for card, own in other.instances.items() if not self.instances.get(card)}

    def card_of(self, index: int) -> str:
        return self.devices[index].card or f"gpu{index}"

    def usable(self) -> dict[int, Device]:
        """A card in MIG mode gives way to its instances. They are numbered after all cards, in order."""
        usable = {index: self.devices[index] for index in sorted(self.devices) if index not in self.instances}
        index = max(self.devices, default=-1)
        for number, instances in sorted(self.instances.items()):
            card = self.devices[number]
            for instance in instances:
                index += 1
                usable[index] = replace(
                    instance, index=index, model=card.model, numa=card.numa, card=self.card_of(number)
                )
        return usable

    def cores_near(self, device: Device) -> int:
        cards = (number for number in self.instances if self.card_of(number) == device.card)
        return self.near.get(next(cards, device.index), 0)

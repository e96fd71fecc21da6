"""What a device plugin is. Other packages import these names from `fluxsched.plugins`."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct


class Device(Struct, frozen=True, kw_only=True):
    """A GPU, a partition of one that a job can have to itself, or a device of another `type`."""

    index: int  # the vendor's own number for it
    model: str = ""
    numa: int | None = None  # the operating system's number of the nearest NUMA node
    card: str = ""  # the same for all partitions of one card
    type: str = "gpu"  # what a job asks for. Each type has indexes of its own
    memory: int = 0  # MiB; 0: not known
    uuid: str = ""
    profile: str = ""  # of a partition, such as MIG's 1g.5gb
    compute_units: int = 0
    display: bool = False  # made to drive a screen: it is offered only where there is no other GPU


class DeviceLink(Struct, frozen=True):
    """A path between two devices, by their indexes. PCIe weighs 1 to 5; a fabric 100 plus its GB/s."""

    first: int
    second: int
    type: str
    weight: int


class DevicePlugin(Protocol):
    """One vendor's devices on this host. The entry point's name is the vendor; it is called to make this.

    It may also have `limits(gpus, thousandths)`: variables that keep a process to so much of each GPU.
    """

    def devices(self) -> Sequence[Device]:
        """None where the tool or driver is missing. Output that cannot be read raises an error."""

    def links(self) -> Sequence[DeviceLink]:
        """The paths between the GPUs."""

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str]:
        """Variables that show a process only these devices of the vendor's, which may be none."""

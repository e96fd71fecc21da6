"""The vendors: those that are built in, and those that other packages' plugins add."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.importers.device import Device, DevicePlugin
from fluxsched.importers.devices.amd import Amd
from fluxsched.importers.devices.nvidia import Nvidia
from fluxsched.importers.devices.vendor import Vendor
from fluxsched.importers.gpus import Gpus

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT = "fluxsched.devices"


def load_vendors() -> dict[str, Vendor]:
    """A package's plugin replaces a built-in vendor of the same name."""
    from importlib.metadata import entry_points  # slow to import

    built_in: dict[str, Vendor] = {"nvidia": Nvidia(), "amd": Amd()}
    return built_in | {each.name: _Plugged(each) for each in entry_points(group=ENTRY_POINT)}


class _Plugged(Vendor):
    def __init__(self, entry_point: "EntryPoint") -> None:
        self._entry_point = entry_point

    @cached_property
    def _plugin(self) -> DevicePlugin:
        plugin: DevicePlugin = self._entry_point.load()()
        return plugin

    @cached_property
    def _devices(self) -> list[Device]:
        return list(self._plugin.devices())

    def find(self) -> Gpus:
        found = Gpus()
        with self._blamed():
            for device in self._devices:
                found.add(device)
            found.links = list(self._plugin.links()) if found.devices else []
        return found

    def environment(self, devices: Sequence[Device]) -> Mapping[str, str]:
        with self._blamed():
            _ = self._devices  # a plugin may count on being asked for them first
            return dict(self._plugin.environment(devices))

    def limits(self, gpus: Sequence[Device], thousandths: Sequence[int], job: int) -> Mapping[str, str]:
        with self._blamed():
            return (
                dict(limits(gpus, thousandths)) if (limits := getattr(self._plugin, "limits", None)) else {}
            )

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Turns a plugin's fault into a one-line error that names it."""
        try:
            yield
        except Exception as fault:
            name = quoted(self._entry_point.name)
            said = fault if isinstance(fault, FluxschedError) else quoted(fault, 200)
            raise FluxschedError(f"the device plugin {name} failed: {said}; mend or uninstall it") from fault

"""The device plugins: the built-in vendors, and those that other packages add."""

from collections.abc import Iterator
from contextlib import contextmanager

from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.importers.devices.amd import Amd
from fluxsched.importers.devices.interface import DevicePlugin
from fluxsched.importers.devices.nvidia import Nvidia

ENTRY_POINT = "fluxsched.devices"


def load_plugins() -> dict[str, DevicePlugin]:
    """By vendor. A package's plugin replaces a built-in one of the same name."""
    from importlib.metadata import entry_points  # slow to import

    plugins: dict[str, DevicePlugin] = {"nvidia": Nvidia(), "amd": Amd()}
    for entry_point in entry_points(group=ENTRY_POINT):
        with blaming(entry_point.name):
            plugins[entry_point.name] = entry_point.load()()
    return plugins


@contextmanager
def blaming(vendor: str) -> Iterator[None]:
    """Turns a plugin's fault into a one-line error that names it."""
    try:
        yield
    except FluxschedError:
        raise
    except Exception as fault:
        raise FluxschedError(
            f"the device plugin {quoted(vendor)} failed: {quoted(fault, 200)}; mend or uninstall it"
        ) from fault

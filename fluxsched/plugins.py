"""The names that other packages build plugins on. They are kept stable.

| Entry point group    | Names                                                    |
|----------------------|----------------------------------------------------------|
| `fluxsched.devices`  | a callable that makes a `DevicePlugin`, under its vendor |
| `fluxsched.orders`   | a `QueueOrder`                                           |
"""

from fluxsched.core import QueuedJob, QueueOrder
from fluxsched.importers.device import Device, DeviceLink, DevicePlugin

__all__ = ["Device", "DeviceLink", "DevicePlugin", "QueueOrder", "QueuedJob"]

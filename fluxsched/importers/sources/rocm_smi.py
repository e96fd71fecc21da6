"""The output of `rocm-smi --json`, best with `--showallinfo --showtopo`."""

import re
from typing import Any

from fluxsched.formats.errors import FormatError
from fluxsched.importers.device import Device, DeviceLink
from fluxsched.importers.gpus import Gpus
from fluxsched.importers.link_weights import PCIE, fabric
from fluxsched.importers.models import amd_model, is_display
from fluxsched.importers.node import Node
from fluxsched.importers.numbers import hexadecimal, optional

_CARD = re.compile(r"card([0-9]{1,6})")
_LINK = re.compile(r"\(topology\) link type between drm devices ([0-9]{1,6}) and ([0-9]{1,6})")


def read_rocm_smi(sections: dict[str, Any]) -> Node:
    gpus = Gpus()
    for name, section in sections.items():
        if card := _CARD.fullmatch(name):
            gpus.add(_read_card(int(card[1]), _fields(section)))
    if not gpus.devices:
        raise FormatError(
            "it is JSON, but has no card0 as `rocm-smi --json` has, and no gpu as `amd-smi static --json` has"
        )
    system = _fields(sections.get("system"))
    for name, kind in system.items():
        if link := _LINK.fullmatch(name):
            first, second = int(link[1]), int(link[2])
            if "XGMI" in kind.upper():
                hops = optional(system.get(name.replace("link type", "hops"))) or 1
                gpus.links.append(DeviceLink(first, second, "xgmi", fabric(50_000 // hops)))
            elif first in gpus.devices and second in gpus.devices:
                local = gpus.devices[first].numa == gpus.devices[second].numa
                gpus.links.append(DeviceLink(first, second, "pcie", PCIE["NODE" if local else "SYS"]))
    return Node(gpus={"amd": gpus})


def _fields(section: object) -> dict[str, str]:
    """Releases differ in the case of their keys."""
    items = section.items() if isinstance(section, dict) else ()
    return {
        key.lower(): str(value) for key, value in items if isinstance(value, str | int) and value != "N/A"
    }


def _read_card(index: int, fields: dict[str, str]) -> Device:
    by_id = amd_model(hexadecimal(fields.get("device id", fields.get("gpu id", ""))))
    return Device(
        index=index,
        model=by_id
        or fields.get("card series")
        or fields.get("device name")
        or fields.get("gfx version", ""),
        numa=optional(fields.get("(topology) numa node")),
        card=fields.get("pci bus", "").partition(".")[0],
        memory=(optional(fields.get("vram total memory (b)")) or 0) >> 20,
        display=is_display(fields.get("gfx version", "")),
    )

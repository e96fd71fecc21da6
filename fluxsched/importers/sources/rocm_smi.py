"""The output of `rocm-smi --json`, best with `--showallinfo --showtopo`."""

import re
from typing import Any

import msgspec

from fluxsched.formats.errors import FormatError
from fluxsched.importers.devices.interface import Device, DeviceLink
from fluxsched.importers.devices.weights import PCIE, fabric
from fluxsched.importers.models import AMD_MODELS
from fluxsched.importers.node import Gpus, Node
from fluxsched.importers.sources.numbers import optional

_CARD = re.compile(r"card([0-9]{1,6})")
_LINK = re.compile(r"\(topology\) link type between drm devices ([0-9]{1,6}) and ([0-9]{1,6})")
_BY_ID = {f"{number:#x}": model for number, model in AMD_MODELS.items()}


def read_rocm_smi(text: str) -> Node:
    try:  # the tool prints warnings around its JSON
        sections = msgspec.json.decode(text[text.find("{") : text.rfind("}") + 1], type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as fault:
        raise FormatError(f"it is not the JSON that rocm-smi writes ({fault})") from None
    gpus = Gpus()
    for name, section in sections.items():
        if card := _CARD.fullmatch(name):
            gpus.add(_read_card(int(card[1]), _fields(section)))
    if not gpus.devices:
        raise FormatError("it is JSON, but has no card0, card1, ... as the output of `rocm-smi --json` has")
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
    by_id = _BY_ID.get(fields.get("device id", fields.get("gpu id", "")).lower())
    return Device(
        index=index,
        model=by_id
        or fields.get("card series")
        or fields.get("device name")
        or fields.get("gfx version", ""),
        numa=optional(fields.get("(topology) numa node")),
        card=fields.get("pci bus", "").partition(".")[0],
    )

"""GPU vendors and models as properties, spelled the same whichever tool named them."""

import re
import unicodedata

# By PCI device id, for sources that give no name.
AMD_MODELS = {
    0x738C: "MI100",
    0x738E: "MI100",
    0x7408: "MI250X",
    0x740C: "MI250X / MI250",
    0x740F: "MI210",
    0x74A0: "MI300A",
    0x74A1: "MI300X",
    0x74A2: "MI308X",
    0x74A5: "MI325X",
    0x74A8: "MI308X HF",
    0x74A9: "MI300X HF",
    0x74B5: "MI300X VF",
    0x74B6: "MI308X",
    0x74B9: "MI325X VF",
    0x74BD: "MI300X HF",
    0x75A0: "MI350X",
    0x75A3: "MI355X",
    0x75B0: "MI350X VF",
    0x75B3: "MI355X VF",
}
_MI250_BY_COMPUTE_UNITS = {104: "MI250", 110: "MI250X"}  # they share an id

# The graphics inside AMD's desktop and laptop processors, and small cards that are sold to drive a screen.
_DISPLAY = re.compile(
    r"gfx(?:700|801|902|909|90c|103[3567]|1103|115[0-9])|radeon-[0-9]{3}m(?:-.*)?"
    r"|(?:raphael|granite-ridge|rembrandt|phoenix[0-9]?|cezanne|renoir|picasso)(?:-.*)?"
    r"|(?:u?hd|iris(?:-r)?(?:-xe|-plus)?)-graphics(?:-.*)?"
    r"|dgx-display|nvs-[0-9]+|gt-(?:7[0-9]0|10[0-9]0)|quadro-[kp][46][0-9]0|(?:rtx-a|t)[46]00(?:-[0-9]gb)?"
)
_MODEL_LABELS = ("nvidia.com/gpu.product", "amd.com/gpu.product-name")
_VENDOR_LABELS = {"nvidia.com/gpu.present": "nvidia", "feature.node.kubernetes.io/amd-gpu": "amd"}

_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "intel"}
_LONGEST = 200


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text[:_LONGEST]).lower())


def _spelled(model: str) -> str:
    product = re.search(r"\[([^\]]+)\]", model[:_LONGEST])
    words = _words(product[1] if product else model)
    start = max((at + 1 for at, word in enumerate(words[:-1]) if word in _BRANDS), default=0)
    return "-".join(words[start:])


def model_property(model: str) -> str:
    """`NVIDIA H100 80GB HBM3` is `h100-80gb-hbm3`; `Arcturus GL-XL [Instinct MI100]` is `mi100`.

    AMD's boards name their form too, and one leaves out its X: `AMD_Instinct_MI325_OAM` is `mi325x`.
    """
    name = _spelled(model).removesuffix("-oam")
    return "mi325x" if name == "mi325" else name


def amd_model(device_id: int | None, compute_units: int = 0) -> str:
    """Empty for any but an Instinct."""
    by_size = _MI250_BY_COMPUTE_UNITS.get(compute_units) if device_id == 0x740C else None
    return by_size or AMD_MODELS.get(device_id or 0, "")


def is_display(model: str) -> bool:
    """By a product's name, or by AMD's name for an architecture."""
    return bool(_DISPLAY.fullmatch(model_property(model)))


def gpu_properties(vendor: str, model: str) -> list[str]:
    """The vendor, the model in full, and its family such as `h100`."""
    full = model_property(model)
    family = re.match(r"[a-z]+[0-9]+[a-z]*(?=-)", full)
    either = "mi250" if full == "mi250x-mi250" else ""
    names = ("-".join(_words(vendor)), _spelled(model), full, family and family[0], either)
    return list(dict.fromkeys(filter(None, names)))


def label_property(key: str, value: str) -> str:
    """The property that means what a label of NVIDIA's or AMD's node labeller does. Empty if none does."""
    key = key.removeprefix("beta.")
    if key in _MODEL_LABELS:
        return value.partition("-MIG-")[2] or model_property(value)
    if key == "amd.com/gpu.device-id" and re.fullmatch("[0-9a-fA-F]{4}", value):
        return model_property(amd_model(int(value, 16)).rpartition("/")[2])
    return _VENDOR_LABELS.get(key, "") if value == "true" else ""

"""GPU vendors and models as properties, spelled the same whichever tool named them."""

import re
import unicodedata

# By PCI device id, for sources that give no name.
AMD_MODELS = {
    0x738C: "MI100",
    0x738E: "MI100",
    0x740C: "MI250X",
    0x740F: "MI210",
    0x74A0: "MI300A",
    0x74A1: "MI300X",
    0x74A2: "MI308X",
    0x74A5: "MI325X",
    0x74A9: "MI300X HF",
    0x74B5: "MI300X VF",
    0x74B9: "MI325X VF",
    0x74BD: "MI300X HF",
}

_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "intel"}
_LONGEST = 200


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text[:_LONGEST]).lower())


def model_property(model: str) -> str:
    """`NVIDIA H100 80GB HBM3` is `h100-80gb-hbm3`; `Arcturus GL-XL [Instinct MI100]` is `mi100`."""
    product = re.search(r"\[([^\]]+)\]", model[:_LONGEST])
    words = _words(product[1] if product else model)
    start = max((at + 1 for at, word in enumerate(words[:-1]) if word in _BRANDS), default=0)
    return "-".join(words[start:])


def gpu_properties(vendor: str, model: str) -> list[str]:
    """The vendor, the model in full, and its family such as `h100`."""
    full = model_property(model)
    family = re.match(r"[a-z]+[0-9]+[a-z]*(?=-)", full)
    return [name for name in ("-".join(_words(vendor)), full, family and family[0]) if name]

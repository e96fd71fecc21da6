"""The `[flux]` table of the configuration."""

from typing import Literal

from msgspec import Struct


class FluxSettings(Struct, frozen=True, forbid_unknown_fields=True):
    # What a grant has of the inventory's `scheduling` key. By default Fluxion's setting, or else rv1.
    match_format: Literal["", "rv1", "rv1_shorthand", "rv1_nosched"] = ""
    resubmit: bool = True  # submit a hibernated job again for its user

"""The `[manager]` table of the configuration. Times are in seconds."""

from typing import Annotated

from msgspec import Meta, Struct, field

Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Cap = Annotated[int, Meta(ge=0)] | None


class Caps(Struct, frozen=True, forbid_unknown_fields=True):
    """The most that one user may hold at once."""

    nodes: Cap = None
    cores: Cap = None
    gpus: Cap = None


class ManagerSettings(Struct, frozen=True, forbid_unknown_fields=True):
    default_time_limit: Seconds = 0.0  # for a job that gives none; 0: the longest
    max_time_limit: Seconds = 0.0  # 0: none
    grace: Seconds = 10.0  # from telling a holder to end until its resources are taken
    max_hibernate_grace: Seconds = 3600.0
    reattach: Seconds = 60.0  # after a restart, how long a tied job waits for its holder
    keep_finished: Seconds = 7 * 86400.0
    keep_finished_jobs: Annotated[int, Meta(ge=0, le=2**53)] = 100_000
    max_user_jobs: Annotated[int, Meta(ge=1)] = 100_000  # active jobs of each user but the owner
    fair_share: bool = False
    half_life: Annotated[float, Meta(gt=0)] = 7 * 86400.0
    gpu_weight: Annotated[float, Meta(ge=0, le=1e6)] = 10.0  # cores that weigh as much as one GPU
    caps: Caps = Caps()
    user_caps: dict[str, Caps] = field(
        default_factory=dict
    )  # by user name or id; each replaces that in `caps`

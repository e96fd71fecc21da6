"""How the core decides: the `[scheduler]` table of the configuration."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

PolicyName = Literal["fcfs", "easy", "sjbf", "conservative", "swift"]
POLICIES: tuple[str, ...] = get_args(PolicyName)


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    policy: PolicyName = "easy"
    order: str = ""  # a queue order from the `fluxsched.orders` entry point
    plan_depth: Annotated[int, Meta(ge=1)] = 1000  # jobs with an estimate, or a conservative promise
    search_steps: Annotated[int, Meta(ge=1)] = 5000  # bound on one search for a gang or for victims
    overdue_grace: Annotated[float, Meta(gt=0)] = 60.0  # how much longer an overdue job is expected to run
    pause_timeout: Annotated[float, Meta(gt=0)] = 30.0  # an unconfirmed pause then becomes a cancel

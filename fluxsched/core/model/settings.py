"""How the core decides: the `[scheduler]`, `[queues]` and `[teams]` tables of the configuration."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from fluxsched.core.model.teams import AccountSettings
from fluxsched.formats.constraint import Constraint

PolicyName = Literal["fcfs", "easy", "sjbf", "conservative", "swift", "hybrid"]
POLICIES: tuple[str, ...] = get_args(PolicyName)


class QueueSpec(Struct, frozen=True, array_like=True):
    """A named queue. What it leaves as None is as in the settings."""

    name: str
    nodes: Constraint | None = None  # None: all
    policy: PolicyName | None = None
    reservation_depth: int | None = None
    exclusive: bool | None = None
    max_time_limit: float = 0.0  # also the limit of a job that gives none; 0: any
    aliases: tuple[str, ...] = ()  # other names that share its line, as Flux's virtual queues do
    backfill_depth: int | None = None


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    policy: PolicyName = "easy"
    order: str = ""  # a queue order from the `fluxsched.orders` entry point
    plan_depth: Annotated[int, Meta(ge=1)] = 1000  # jobs with an estimate, or a conservative promise
    search_steps: Annotated[int, Meta(ge=1)] = 5000  # bound on one search for a gang or for victims
    overdue_grace: Annotated[float, Meta(gt=0)] = 60.0  # how much longer an overdue job is expected to run
    pause_timeout: Annotated[float, Meta(gt=0)] = 30.0  # an unconfirmed pause then becomes a cancel
    reservation_depth: Annotated[int, Meta(ge=1)] = 64  # jobs of a queue that `hybrid` promises a start
    priority_passes: bool = False  # under `conservative`, a higher priority goes ahead of older promises
    exclusive: bool = False  # every job gets whole nodes
    preemption: bool = True
    preemption_gap: Annotated[int, Meta(ge=1)] = 1  # by how much a priority must be above its victim's
    default_queue: str = ""  # for a job that names none; empty: the first of `queues`
    queues: tuple[QueueSpec, ...] = ()  # with none, a job may name any queue
    accounts: AccountSettings = AccountSettings()
    backfill_depth: Annotated[int, Meta(ge=0)] = 0  # only so many of a queue's first jobs may start; 0: any
    reclaim_partly_borrowed: bool = False  # an owner also preempts a job that straddles a team's quota

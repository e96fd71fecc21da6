"""The methods about teams and usage. Times are seconds since the epoch."""

from typing import Literal

from msgspec import field

from fluxsched.api.schema.messages import Nothing, UserUsage
from fluxsched.api.schema.rpc import Method, Params, Result

Figures = dict[str, float]
"""By resource: `nodes`, `cores`, `gpus`, `memory` in MiB, `gpu_models.NAME` and `counts.NAME`."""


class Team(Result, omit_defaults=False):
    """Its figures include the teams below it. The jobs of no team have the empty name."""

    name: str
    parent: str
    users: list[int]
    weight: float
    quota: Figures
    limit: Figures
    held: Figures
    borrowed: Figures  # held beyond the quota
    running: int
    waiting: int


class Teams(Result, omit_defaults=False):
    teams: list[Team]  # each one followed by those below it
    warnings: list[str] = field(default_factory=list)


class TeamUsage(Result, omit_defaults=False):
    """Of the team's own jobs, so that the rows add up."""

    name: str
    core_hours: float
    gpu_hours: float
    jobs: int  # started in the period
    share: float  # of everybody's decayed usage, from 0 to 1
    nodes: int  # these three are held now
    cores: int
    gpus: int


class UsageWish(Params):
    by: Literal["user", "team"] = "user"
    since: float | None = None
    until: float | None = None


class UsageReport(Result):
    """It has the one list that was asked for."""

    users: list[UserUsage] | None = None
    teams: list[TeamUsage] | None = None


TEAMS = Method("teams", Nothing, Teams)
USAGE_REPORT = Method("usage_report", UsageWish, UsageReport)

METHODS = [TEAMS, USAGE_REPORT]

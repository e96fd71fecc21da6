"""The `[teams]` tables, and the caps and fair share of `[manager]`, turned into the core's settings."""

import difflib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated

from msgspec import Meta, Struct, field

from fluxsched.api.transport import users
from fluxsched.core import AccountSettings, Limits, Team, teams
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.memory import parse_memory
from fluxsched.manager.settings import Caps, ManagerSettings

_DEEPEST = 16
_LONGEST_NAME = 100

Whole = Annotated[int, Meta(ge=0)]
Part = Annotated[float, Meta(ge=0, le=1e12)] | None


class QuotaTable(Struct, frozen=True, forbid_unknown_fields=True):
    nodes: Whole | None = None
    cores: Part = None
    gpus: Part = None
    memory: Whole | str | None = None  # GiB, or text such as 512G
    gpu_models: dict[str, Part] = field(default_factory=dict)  # by node property
    counts: dict[str, Whole] = field(default_factory=dict)


class TeamTable(Struct, frozen=True, forbid_unknown_fields=True):
    users: list[Whole | str] = field(default_factory=list)
    quota: QuotaTable = field(default_factory=QuotaTable)
    limit: QuotaTable = field(default_factory=QuotaTable)
    weight: Annotated[float, Meta(ge=1e-6, le=1e12)] = 1.0
    parent: str = ""
    namespaces: list[str] = field(default_factory=list)


def account_settings(
    tables: Mapping[str, TeamTable], manager: ManagerSettings, user_id: Callable[[str], int] = users.user_id
) -> AccountSettings:
    """Raises FormatError, which names the key. The daemon's user and root may name any team."""
    for name in tables:
        _check_place(name, tables)
    return AccountSettings(
        tuple(_team(name, table, user_id) for name, table in tables.items()),
        _caps(manager.caps),
        tuple(
            (_user("manager.user_caps", user, user_id), tuple(dict(_caps(manager.caps) + _caps(own)).items()))
            for user, own in manager.user_caps.items()
        ),
        manager.fair_share,
        manager.half_life,
        manager.gpu_weight,
        tuple(sorted({0, os.getuid()})) if tables else None,
    )


def _check_place(name: str, tables: Mapping[str, TeamTable]) -> None:
    if not (name.strip() == name and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise FormatError(f"teams: {quoted(name)} is no name for a team: use 1 to 100 visible characters")
    line = [name]
    while parent := tables[line[-1]].parent:
        if parent not in tables:
            close = difflib.get_close_matches(parent[:_LONGEST_NAME], tables, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise FormatError(f"teams.{line[-1]}.parent: there is no team {quoted(parent)}{hint}")
        if parent in line:
            cycle = " -> ".join([*line[line.index(parent) :], parent])
            raise FormatError(f"teams.{parent}.parent: the parents form a cycle: {cycle}")
        line.append(parent)
        if len(line) > _DEEPEST:
            raise FormatError(f"teams.{name}.parent: teams are nested at most {_DEEPEST} deep")


def _team(name: str, table: TeamTable, user_id: Callable[[str], int]) -> Team:
    key = f"teams.{name}"
    quota, limit = tuple(_limits(f"{key}.quota", table.quota)), dict(_limits(f"{key}.limit", table.limit))
    for resource, amount in quota:
        if limit.get(resource, amount) < amount:
            raise FormatError(f"{key}.limit.{resource} is below {key}.quota.{resource}")
    members = dict.fromkeys(_user(f"{key}.users", str(user), user_id) for user in table.users)
    return Team(
        name, tuple(members), quota, tuple(limit.items()), table.weight, table.parent,
        tuple(table.namespaces),
    )  # fmt: skip


def _user(key: str, name: str, user_id: Callable[[str], int]) -> int:
    try:
        return user_id(name)
    except FormatError as fault:
        raise FormatError(f"{key}: {fault}") from None


def _limits(key: str, table: QuotaTable) -> Iterator[tuple[str, int]]:
    given: dict[str, float | None] = {
        teams.NODES: table.nodes,
        teams.CORES: table.cores,
        teams.GPUS: table.gpus,
    }
    try:
        given[teams.MEMORY] = None if table.memory is None else parse_memory(table.memory)
    except FormatError as fault:
        raise FormatError(f"{key}.memory: {fault}") from None
    given |= {teams.MODEL + model: gpus for model, gpus in table.gpu_models.items()}
    given |= {teams.COUNT + name: amount for name, amount in table.counts.items()}
    for resource, amount in given.items():
        if amount is not None:
            yield resource, round(amount * teams.scale(resource))


def _caps(caps: Caps) -> Limits:
    return tuple(_limits("", QuotaTable(caps.nodes, caps.cores, caps.gpus)))

"""The configuration file: one TOML document, checked as a whole before any of it is used."""

import difflib
import grp
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field, inspect

from fluxsched.api.transport import users
from fluxsched.api.transport.keys import is_literal_key
from fluxsched.core import Settings, load_order
from fluxsched.daemon.logs import LogSettings
from fluxsched.daemon.metrics.metrics_port import MetricsSettings
from fluxsched.daemon.queue_table import QueueTable
from fluxsched.daemon.teams_config import TeamTable, account_settings
from fluxsched.fluxion.options import FluxSettings
from fluxsched.formats.duration import parse_duration
from fluxsched.formats.errors import FluxschedError, FormatError, quoted
from fluxsched.formats.invisible import invisible_cause
from fluxsched.formats.text import read_text
from fluxsched.importers.counts import Counts, read_counts
from fluxsched.importers.overlay import TopologySettings, load_overlay
from fluxsched.kubernetes.settings import KubernetesSettings
from fluxsched.manager.settings import ManagerSettings

VERSION = 1
NEED_RESTART = (
    *("topology", "kubernetes", "journal"),
    *("api.access", "api.group", "api.listen", "api.key", "api.insecure"),
)

FROM_OTHER_TABLES = ("scheduler.queues", "scheduler.accounts")  # settings of the core that are no keys

_LARGEST_FILE = 2**20
_LARGEST_NUMBER = 2**53
_LONGEST_TIME = 1e12
_LEAST_TIMES = {  # a time too short to move the clock would keep the daemon busy for ever
    "scheduler.overdue_grace": 1.0,
    "scheduler.pause_timeout": 0.01,
    "manager.default_time_limit": 0.01,
    "manager.max_time_limit": 0.01,
    "manager.half_life": 1.0,
}


class ApiSettings(Struct, frozen=True, forbid_unknown_fields=True):
    access: Literal["owner", "group", "all"] = "owner"  # who may use the Unix socket
    group: str = ""  # the socket's group; by default the daemon's
    listen: str = ""  # a ZeroMQ endpoint for remote clients
    key: str = ""  # this daemon's .key_secret file
    allow: dict[str, list[str]] = field(default_factory=dict)  # each user's public keys, or their files
    insecure: bool = False

    @property
    def mode(self) -> int:
        return {"owner": 0o600, "group": 0o660, "all": 0o666}[self.access]

    @property
    def group_id(self) -> int:
        try:
            return grp.getgrnam(self.group).gr_gid if self.group else -1
        except (KeyError, ValueError):
            raise FormatError(f"api.group: there is no group {quoted(self.group)} on this host") from None


class JournalSettings(Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True


class ConfigFile(Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1] = 1
    scheduler: Settings = field(default_factory=Settings)
    queues: dict[str, QueueTable] = field(default_factory=dict)
    teams: dict[str, TeamTable] = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)
    topology: TopologySettings = field(default_factory=TopologySettings)
    manager: ManagerSettings = field(default_factory=ManagerSettings)
    flux: FluxSettings = field(default_factory=FluxSettings)
    kubernetes: KubernetesSettings = field(default_factory=KubernetesSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    journal: JournalSettings = field(default_factory=JournalSettings)
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    log: LogSettings = field(default_factory=LogSettings)


class Config(ConfigFile, frozen=True):
    given: frozenset[str] = frozenset()  # the dotted keys that the user wrote, such as `scheduler.policy`
    warnings: tuple[str, ...] = ()


def load_config(path: Path | None, user_id: Callable[[str], int] = users.user_id) -> Config:
    """`user_id` looks up the users that it names. Its `scheduler` has all that the core is told."""
    if path is None:
        return Config()
    text = read_text(path, _LARGEST_FILE)
    try:
        document = tomllib.loads(text)
        if isinstance(version := document.get("version"), int) and version > VERSION:
            raise FormatError(
                f"its version is {version}, and this fluxsched reads {VERSION}: upgrade fluxsched"
            )
        document = _prepare(document, inspect.type_info(ConfigFile), "")
        warnings = tuple(_bound_times(document))
        tables = msgspec.structs.asdict(msgspec.convert(document, ConfigFile))
        config = Config(**tables, given=frozenset(_keys(document)), warnings=warnings)
        _check(config, user_id)
        config = msgspec.structs.replace(config, scheduler=_core_settings(config, user_id))
    except msgspec.ValidationError as fault:
        what, where = re.fullmatch(r"(.*?)(?: - at `\$\.?(.*)`)?", str(fault), re.S).groups()  # type: ignore
        where = _name_the_entry(where, document) if where else "the file"
        raise FormatError(f"{path}: {where}: {what.replace('`', '')}") from None
    except ValueError as fault:
        cause = invisible_cause(fault, text) if isinstance(fault, tomllib.TOMLDecodeError) else ""
        raise FormatError(f"{path}: {fault}{cause}") from None
    except RecursionError:
        raise FormatError(f"{path}: it is nested too deeply") from None
    return msgspec.structs.replace(config, api=_beside(path.parent, config.api))


def _core_settings(config: Config, user_id: Callable[[str], int]) -> Settings:
    queues = tuple(table.spec(name) for name, table in config.queues.items())
    default = config.scheduler.default_queue
    if default and queues and default not in config.queues:
        raise FormatError(f"scheduler.default_queue: there is no [queues] table named {quoted(default)}")
    accounts = account_settings(config.teams, config.manager, user_id)
    return msgspec.structs.replace(config.scheduler, queues=queues, accounts=accounts)


def _keys(table: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in table.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")


def _bound_times(document: dict[str, Any]) -> Iterator[str]:
    """Moves times into their bounds, and yields a warning for each. A refusal would stop older files."""
    for key, least in _LEAST_TIMES.items():
        section, name = key.split(".")
        table = document.get(section)
        if isinstance(table, dict) and isinstance(value := table.get(name), int | float) and value > 0:
            table[name] = min(max(value, least), _LONGEST_TIME)
            if table[name] != value:
                yield f"{key} is taken as {table[name]:g} s, not {value:g} s"


def _name_the_entry(where: str, document: dict[str, Any]) -> str:
    """msgspec writes `[...]` for an entry of a table whose keys are the user's own."""
    table, unnamed, rest = where.partition("[...]")
    path = table.split(".")
    for name, entry in reduce(getitem, path, document).items() if unnamed else ():
        alone = reduce(lambda inner, key: {key: inner}, reversed(path), {name: entry})
        try:
            msgspec.convert(alone, ConfigFile)
        except msgspec.ValidationError:
            return f"{table}.{name}{rest}"
    return where


def check_references(config: Config, path: Path, topology: bool = True) -> None:
    """Finds now what would otherwise fail only at the next start: the plugin and files that it names."""
    key = "scheduler.order"
    try:
        if config.scheduler.order:
            load_order(config.scheduler.order)
        key = "topology"
        if topology:
            load_overlay(config.topology, path.parent)
    except FluxschedError as fault:
        raise FormatError(f"{path}: {key}: {fault}") from None


def changes_needing_restart(old: Config, new: Config) -> list[str]:
    return [key for key in NEED_RESTART if attrgetter(key)(old) != attrgetter(key)(new)]


def _beside(folder: Path, api: ApiSettings) -> ApiSettings:
    """Key files are named relative to the configuration."""

    def locate(name: str) -> str:
        return name if is_literal_key(name) else str(folder / os.path.expanduser(name))

    allow = {user: [locate(name) for name in names] for user, names in api.allow.items()}
    return msgspec.structs.replace(
        api, key=api.key and str(folder / os.path.expanduser(api.key)), allow=allow
    )


def _check(config: Config, user_id: Callable[[str], int]) -> None:
    limits = config.manager
    if 0 < limits.max_time_limit < limits.default_time_limit:
        raise FormatError("manager.default_time_limit is longer than manager.max_time_limit")
    for user in config.api.allow:
        try:
            user_id(user)
        except FormatError as fault:
            raise FormatError(f"api.allow: {fault}") from None
    try:
        read_counts(config.counts)
    except FormatError as fault:
        raise FormatError(f"counts: {fault}") from None
    _ = config.api.group_id, config.metrics.address


def _prepare(value: Any, wanted: inspect.Type, key: str) -> Any:
    """Read times such as `10m`, and refuse unknown keys and words with a suggestion."""
    prefix = f"{key}." if key else ""
    if isinstance(wanted, inspect.UnionType) and len(wanted.types) == 2 and wanted.includes_none:
        wanted = wanted.types[0]
    if isinstance(wanted, inspect.StructType) and isinstance(value, dict):
        fields = {
            each.encode_name: each.type
            for each in wanted.fields
            if prefix + each.name not in FROM_OTHER_TABLES
        }
        if unknown := [name for name in value if name not in fields]:
            raise FormatError(
                f"unknown key {quoted(prefix + unknown[0])}: {_suggest(unknown[0], prefix, fields)}"
            )
        return {name: _prepare(item, fields[name], prefix + name) for name, item in value.items()}
    if isinstance(wanted, inspect.DictType) and isinstance(value, dict):
        return {name: _prepare(item, wanted.value_type, prefix + name) for name, item in value.items()}
    if isinstance(value, int) and value > _LARGEST_NUMBER:
        raise FormatError(f"{key} is too large: a number is at most 2^53")
    if isinstance(wanted, inspect.CollectionType) and isinstance(value, list):
        return [_prepare(item, wanted.item_type, f"{key}[{at}]") for at, item in enumerate(value)]
    if isinstance(wanted, inspect.LiteralType) and value not in wanted.values:
        words = [str(word) for word in wanted.values]
        close = difflib.get_close_matches(str(value).lower(), words, 1)
        hint = f"did you mean {close[0]}? It" if close else "it"
        hint = "leave out the quotes. It" if close == [value] else hint
        raise FormatError(f"{key} cannot be {quoted(value)}: {hint} takes {', '.join(words)}")
    if isinstance(wanted, inspect.FloatType) and isinstance(value, str):
        try:
            return parse_duration(value)
        except FormatError as fault:
            raise FormatError(f"{key}: {fault}") from None
    return value


def _suggest(name: str, prefix: str, fields: dict[str, inspect.Type]) -> str:
    elsewhere = [
        f"{table.name}.{name}"
        for table in msgspec.structs.fields(ConfigFile)
        if name in getattr(table.type, "__struct_encode_fields__", ())
        and f"{table.name}.{name}" not in FROM_OTHER_TABLES
    ]
    elsewhere += [name] if name in ConfigFile.__struct_fields__ else []
    close = elsewhere or [prefix + each for each in difflib.get_close_matches(name[:100].lower(), fields, 1)]
    return f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(fields)}"

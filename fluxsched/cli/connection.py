"""How a command reaches its daemon, and what the daemon's refusals mean for its exit code."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import scheduler_messages as wire
from fluxsched.api.schema.rpc import ApiError, Code, Method, Unreachable
from fluxsched.cli.output import complain, user_name
from fluxsched.formats.errors import FluxschedError, FormatError
from fluxsched.formats.job_id import format_f58, parse_job_id

if TYPE_CHECKING:
    from fluxsched.client import Client

P = TypeVar("P")
T = TypeVar("T")
Command = Callable[..., None]

_NO_DAEMON = 3
_EXIT_CODES: dict[int, int] = {Code.NOT_FOUND: 4, Code.FORBIDDEN: 5, Code.IMPOSSIBLE: 6, Code.WRONG_STATE: 7}
_FIRST_FLUX_ID = 2**24  # RFC 19: one millisecond into an instance's life
_PLACE = ("state_dir", "connect", "key", "server_key", "insecure")


def with_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


class Daemon:
    """Connects on first use."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.endpoint: str | None = None if given["state_dir"] else given["connect"]
        if self.endpoint and "://" not in self.endpoint:
            self.endpoint = f"tcp://{self.endpoint}"
        self.address: str | None = self.endpoint or given["state_dir"]
        self.security = {name: given[name] for name in ("key", "server_key", "insecure")}

    @functools.cached_property
    def client(self) -> "Client":
        from fluxsched.client import Client

        return Client(self.address, **self.security)

    def call(self, method: Method[P, T], params: P) -> T:
        return self.client.call(method, params)

    def ask(self, method: Method[P, T], params: P) -> T | None:
        """None if this kind of daemon does not serve the method."""
        try:
            return self.call(method, params)
        except ApiError as fault:
            if fault.code != Code.NO_METHOD:
                raise
            return None

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()

    @functools.cached_property
    def _id_style(self) -> wire.IdStyle:
        if found := self.ask(wire.NAMES, wire.NamesWish()):
            return found.style
        return "decimal" if self.ask(api.USAGE, api.Nothing()) else "f58"  # a manager alone, or release 0.1

    def label(self, job_id: int) -> str:
        """A job's id as its job manager shows it."""
        if self._id_style == "name":
            return self.call(wire.NAMES, wire.NamesWish([job_id])).names.get(job_id, str(job_id))
        if job_id < _FIRST_FLUX_ID or self._id_style == "decimal":
            return str(job_id)
        unicode = "utf" in (sys.stdout.encoding or "").lower() and "FLUX_F58_FORCE_ASCII" not in os.environ
        return format_f58(job_id, "ƒ" if unicode else "f")

    def user(self, user: int) -> str:
        """A pod has no user: its name shows its namespace."""
        return "" if self._id_style == "name" else user_name(user)

    def job_id(self, job: int | str) -> int:
        return job if isinstance(job, int) else min(self.call(wire.NAMES, wire.NamesWish(names=[job])).names)

    def labels(self, ids: Sequence[int], most: int = 8) -> str:
        more = f" and {len(ids) - most} more" if len(ids) > most else ""
        return ", ".join(map(self.label, ids[:most])) + more

    def relabel(self, text: str) -> str:
        """The daemon's own sentences give ids in decimal."""
        with suppress(Unreachable):
            return re.sub(r"(?<=job )[0-9]{1,20}\b", lambda match: self.label(int(match[0])), text)
        return text

    def call_each(self, method: Method[P, T], wishes: Sequence[P], then: Callable[[list[T]], None]) -> None:
        """As `for_each`, but sent together, so that they share a write to disk and a replanning."""
        results: list[T] = []

        def take(answer: T | ApiError) -> None:
            if isinstance(answer, ApiError):
                raise answer
            results.append(answer)

        self.for_each(self.client.call_each(method, wishes), take, lambda: then(results))

    def withheld(self, limit: int) -> api.Withheld:
        """The waiting jobs that the scheduler does not know of."""
        return self.ask(api.WITHHELD, api.WithheldWish(limit)) or api.Withheld(0, [])

    def for_each(
        self, items: Iterable[T], act: Callable[[T], object], then: Callable[[], None] | None = None
    ) -> None:
        """One refusal does not stop the rest. After `then`, the first one gives the exit code."""
        failure = 0
        for item in items:
            try:
                act(item)
            except ApiError as fault:
                if fault.code == Code.NO_METHOD:
                    raise
                complain(self.relabel(str(fault)))
                failure = failure or exit_code(fault)
        if then:
            then()
        if failure:
            raise click.exceptions.Exit(failure)


def exit_code(fault: FluxschedError) -> int:
    if isinstance(fault, ApiError):
        return _EXIT_CODES.get(fault.code, fault.exit_code)
    return _NO_DAEMON if isinstance(fault, Unreachable) else fault.exit_code


def connected(command: Command) -> Command:
    """Adds the options that find a daemon, and passes it as the first argument."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        ctx = click.get_current_context()
        if (
            given["state_dir"]
            and ctx.get_parameter_source("connect") == click.core.ParameterSource.COMMANDLINE
        ):
            ctx.fail("give --state-dir or --connect, not both")
        daemon = Daemon({name: given.pop(name) for name in _PLACE})
        try:
            command(daemon, **given)
        except FluxschedError as fault:
            fault.exit_code = exit_code(fault)
            if isinstance(fault, ApiError):
                fault.args = (daemon.relabel(str(fault)),)
            raise
        finally:
            daemon.close()

    def remote(flag: str, metavar: str, text: str, **settings: Any) -> Callable[[Command], Command]:
        variable = "FLUXSCHED_" + flag.lstrip("-").replace("-", "_").upper()
        return click.option(flag, metavar=metavar, envvar=variable, help=f"{text} [${variable}]", **settings)

    return with_options(
        click.option(
            "--state-dir",
            type=click.Path(readable=False),  # other users may only pass through it
            metavar="DIR",
            help="The daemon's. [$FLUXSCHED_STATE_DIR]",
        ),
        remote("--connect", "ENDPOINT", "A remote daemon, as in tcp://host:7411."),
        remote("--key", "FILE", "Your .key_secret, for --connect.", shell_complete=complete_file),
        remote("--server-key", "KEY", "The remote daemon's public key.", shell_complete=complete_file),
        click.option("--insecure", is_flag=True, help="Use TCP without keys."),
    )(wrapper)


def parsed(parse: Callable[[str], T]) -> Callable[[Any], T]:
    """An option's type, from one of the project's parsers."""

    def convert(value: Any) -> T:
        try:
            return parse(str(value))
        except FormatError as fault:
            raise click.BadParameter(str(fault)) from None

    return convert


def complete_file(ctx: click.Context, param: click.Parameter, typed: str) -> list[Any]:
    return click.Path().shell_complete(ctx, param, typed)


def _complete_job(ctx: click.Context, param: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from fluxsched.cli.output import plain

    daemon = Daemon({name: ctx.params.get(name) for name in _PLACE})
    if not daemon.endpoint:  # a far daemon that is down would hang the shell
        with suppress(FluxschedError):
            jobs = daemon.client.jobs(user=os.getuid())
            items = (CompletionItem(daemon.label(job.id), help=plain(job.name or job.state)) for job in jobs)
            return [item for item in items if item.value.startswith(typed)]
    return []


def id_or_name(text: str) -> int | str:
    """A pod goes by NAMESPACE/NAME."""
    return text if "/" in text else parse_job_id(text)


def job_argument(
    name: str, metavar: str, parse: Callable[[str], object] = parse_job_id, **settings: Any
) -> Callable[[Command], Command]:
    return click.argument(name, metavar=metavar, type=parsed(parse), shell_complete=_complete_job, **settings)

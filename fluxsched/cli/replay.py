"""`fluxsched replay`."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, get_args

import click
import msgspec
from msgspec.structs import replace

from fluxsched.cli.output import show, show_json
from fluxsched.core import POLICIES, Inventory, PolicyName, Settings
from fluxsched.formats.errors import FluxschedError, counted, quoted
from fluxsched.formats.request import PreemptMode
from fluxsched.formats.text import name_of

if TYPE_CHECKING:
    from fluxsched.replay.trace import Trace

_FILE = click.Path(dir_okay=False, path_type=Path)


def _policies(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    names = [name.strip().lower() for value in values for name in value.split(",")]
    for name in names:
        if name not in (*POLICIES, "all"):
            raise click.BadParameter(f"{quoted(name)} is not one of {', '.join(POLICIES)} or all")
    return list(POLICIES if "all" in names else dict.fromkeys(names))


@click.command()
@click.argument("source", metavar="TRACE", required=False, type=click.Path(path_type=Path, allow_dash=True))
@click.option("--synthetic", type=click.IntRange(1, 10**7), metavar="JOBS", help="Generate the workload.")
@click.option("--seed", default=1, show_default=True, help="The seed of --synthetic.")
@click.option("--resources", type=_FILE, help="The machine: RFC 20 JSON, TOML or a CSV node list.")
@click.option("--config", type=_FILE, help="A daemon's configuration, to try its teams, queues and policy.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="NAME",
    callback=_policies,
    help=f"{', '.join(POLICIES)} or all. Give several to compare them.  [default: easy, or the trace's own]",
)
@click.option("--order", metavar="NAME", help="An installed queue order.")
@click.option("--load", default=1.0, metavar="FACTOR", help="Let jobs arrive this many times as fast.")
@click.option("--preempt", type=click.Choice(get_args(PreemptMode)), help="Make every job preemptible so.")
@click.option("--requeue", is_flag=True, help="A job that preemption cancels is queued again, to start over.")
@click.option("--columns", multiple=True, metavar="FIELD=COLUMN,...", help="The columns of a CSV job table.")
@click.option("--dates", type=click.Choice(["dmy", "mdy"]), help="How to read a date like 01/02/2024.")
@click.option(
    "--gpu-parts", type=click.IntRange(1, 10**6), metavar="N", help="Slurm's shards or MPS units in one GPU."
)
@click.option("--schedule", type=_FILE, metavar="OUT.csv", help="Write each job's start and end.")
@click.option("--plot", type=_FILE, metavar="OUT.png", help="Draw the replay, as PNG, SVG or PDF.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@click.option(
    "--verify", is_flag=True, help="Make a journal's decisions again, and name the first that differs."
)
@click.pass_context
def replay(
    ctx: click.Context,
    source: Path | None,
    synthetic: int | None,
    seed: int,
    resources: Path | None,
    config: Path | None,
    policies: list[PolicyName],
    order: str | None,
    load: float,
    preempt: PreemptMode | None,
    requeue: bool,
    columns: tuple[str, ...],
    dates: str | None,
    gpu_parts: int | None,
    schedule: Path | None,
    plot: Path | None,
    as_json: bool,
    verify: bool,
) -> None:
    """Play a workload through the scheduler, on a simulated clock.

    TRACE is an SWF log, the output of `sacct` or of `flux jobs -a --json`, a CSV job table, a JSON Lines
    trace, a shadow's record, or a daemon's journal or state directory. It may be gzipped; - is a pipe.
    """
    from fluxsched.replay import machines, report
    from fluxsched.replay.outcome import NO_WINDOW
    from fluxsched.replay.readers import read_trace
    from fluxsched.replay.readers.columns import parse_column_map
    from fluxsched.replay.readers.node_table import read_machine
    from fluxsched.replay.study import Study
    from fluxsched.replay.synthetic import generate

    if (source is None) == (synthetic is None):
        raise click.UsageError("give a TRACE, or else --synthetic with a number of jobs")
    if not 0 < load < math.inf:
        raise click.UsageError("--load is a number above 0")
    stream = sys.stdin.buffer if str(source) == "-" else source
    if verify:
        if stream is None or any(
            (resources, config, policies, order, load != 1, preempt, requeue, schedule, plot)
        ):
            raise click.UsageError("--verify plays a journal just as it was, so it takes only --json")
        ctx.exit(0 if _verify(stream, as_json) else 1)
    _check_outputs(
        [path for path in (schedule, plot) if path], [path for path in (source, resources, config) if path]
    )
    if plot:
        from fluxsched.replay import plots

        plots.check(plot)
    configuration, notes = _Configuration(config), list[str]()
    machine = configuration.machine(read_machine(resources, notes)) if resources else None
    if stream is None:
        trace = generate(synthetic or 0, seed)
    else:
        mapped, day_first = parse_column_map(columns), None if dates is None else dates == "dmy"
        trace = read_trace(
            stream, machine=machine, columns=mapped, day_first=day_first, gpu_parts=gpu_parts or 0
        )
    trace.notes += notes
    if load != 1:
        trace.scale(load)
    if preempt:
        trace.preempt(preempt)
    trace.requeue = requeue
    inventory = machine or configuration.machine(trace.inventory or machines.choose(trace))
    base = configuration.settings(trace)
    base = base if order is None else replace(base, order=order)
    window = plots.window(trace, inventory) if plot else NO_WINDOW
    study = Study(trace, inventory, base, policies, window, own_machine=not resources, imitate=not config)
    if as_json:
        show_json(report.summary(study.results, trace.notes, study.findings, len(policies) > 1))
    else:
        click.echo(f"{trace.kind} on {machines.describe(inventory)}")
        report.print_table(study.results)
        findings = study.findings.lines() if study.findings else ()
        show([*trace.notes, *report.skipped_lines(study.results), *findings])
    for name, outcome in study.outcomes.items() if schedule else ():
        assert schedule
        is_main = len(policies) <= 1 and name == study.first
        with _writing(schedule if is_main else schedule.with_stem(f"{schedule.stem}.{name}")) as path:
            report.write_schedule(path, trace, outcome, study.teams)
    if plot:
        with _writing(plot):
            plots.draw(plot, trace, inventory, study.outcomes)


class _Configuration:
    """What `--config` says, if it is given. The machine needs it before the trace is read."""

    def __init__(self, path: Path | None) -> None:
        from fluxsched.replay.users import Users

        self._users = Users()
        self._config = self._overlay = None
        if path:
            from fluxsched.daemon.config import load_config
            from fluxsched.importers.overlay import load_overlay

            self._config = config = load_config(path, self._users.id_of)
            self._overlay = load_overlay(config.topology, path.parent, config.counts)

    def machine(self, inventory: Inventory) -> Inventory:
        from fluxsched.replay.machines import resources_of

        if not self._overlay:
            return inventory
        return replace(inventory, topology=self._overlay(resources_of(inventory), inventory.topology))

    def settings(self, trace: "Trace") -> Settings:
        settings, given = trace.settings, frozenset[str]()
        if config := self._config:
            self._users.adopt(trace)
            trace.notes += [f"{warning}." for warning in config.warnings]
            # The trace's job manager has already checked who may name which team.
            settings = replace(config.scheduler, accounts=replace(config.scheduler.accounts, owners=None))
            given = config.given
            if "scheduler.policy" not in given:
                settings = replace(settings, policy=trace.settings.policy)
        if not trace.recorded:
            return settings
        from fluxsched.fluxion.takeover import take_over

        takeover = take_over(trace.recorded.tables, settings, given)
        trace.notes += [f"Fluxion's setting has no counterpart: {text}." for text in takeover.unmatched]
        return takeover.settings


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Before a replay that may take minutes."""
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise FluxschedError(
                f"{name_of(path)} is given twice and would be overwritten: choose another name"
            )
        if not path.parent.is_dir():
            raise FluxschedError(f"cannot write {name_of(path)}: its folder does not exist")
        taken.add(path.resolve())


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except BrokenPipeError:
        raise
    except OSError as fault:
        raise FluxschedError(f"cannot write {name_of(path)}: {fault.strerror}") from None


def _verify(source: Path | BinaryIO, as_json: bool) -> bool:
    from fluxsched.journal.reading import read_segments
    from fluxsched.journal.records import release
    from fluxsched.journal.verify import verify

    verdicts, foreign = [], {}
    for segment in read_segments(source):
        if segment.release not in ("", release()):
            foreign[segment.name] = f"{segment.name} is from fluxsched {quoted(segment.release)}"
            continue
        verdicts.append(verify(segment))
        if verdicts[-1].difference:
            break
    if not verdicts:
        raise FluxschedError(f"{foreign.popitem()[1]}, and this is {release()}: verify it with that release")
    difference = verdicts[-1].difference
    if as_json:
        summary = {"verified": not difference, "segments": verdicts, "other_releases": list(foreign)}
        click.echo(msgspec.json.encode(summary))
        return not difference
    for line in foreign.values():
        click.echo(f"{line}: not verified")
    for each in verdicts:
        same = f"{counted(each.events, 'event')} and {counted(each.decisions, 'decision')} verified"
        click.echo(f"{each.segment}: {each.difference or same}{'; its last record is torn' * each.torn}")
    return not difference

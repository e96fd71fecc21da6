"""Feeds the history from the core, or from a job manager that runs alone, and serves `teams` and `usage`."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import structlog

from fluxsched.api.schema import messages as api
from fluxsched.api.schema import team_messages as wire
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handlers
from fluxsched.core import (
    NOBODY,
    Core,
    Directory,
    HoldingChange,
    Placement,
    RunningJob,
    events,
    team_status,
    teams,
)
from fluxsched.daemon.usage.history import History, Row
from fluxsched.daemon.usage.meter import Held
from fluxsched.daemon.usage.store import HOUR

if TYPE_CHECKING:
    from fluxsched.daemon.job_managers.interface import Assembly
    from fluxsched.manager.service import ManagerService

_REST = 0.25  # seconds between two writes
_HEARTBEAT = 10.0  # the most usage that a crash loses of a job that ends before the next start
_JOBS_A_SLICE = 256

log = structlog.get_logger()


class UsageService:
    def __init__(self, daemon: "Assembly", manager: "ManagerService | None") -> None:
        self._daemon, self._scheduler = daemon, daemon.scheduler
        self._directory = Directory(daemon.config.scheduler.accounts)
        self._history = History(daemon.options.state_dir, self._directory)
        self._news = asyncio.Event()
        self._core: Core | None = None  # the one whose running jobs the meter has
        self._catching_up = asyncio.Lock()
        if scheduler := self._scheduler:
            scheduler.on_core.append(self._meet)
            scheduler.on_turn.append(self._after_turn)
        elif manager:
            self._follow(manager)

    def handlers(self) -> Handlers:
        return {api.USAGE: self.usage, wire.USAGE_REPORT: self.usage_report, wire.TEAMS: self.teams}

    # Following the work

    def _meet(self, core: Core) -> None:
        """Before a new core decides anything, fair share hears of the past."""
        team_status.check_counts(core)
        core.take_holding_changes()
        self._tell_past(core)
        self._news.set()

    def _tell_past(self, core: Core) -> None:
        if settings := core.settings.accounts:
            now = time.time()
            core.apply(events.PastUsage(self._history.averages(settings.gpu_weight, now)), now)

    def _after_turn(self, seconds: float) -> None:
        core = self._scheduler and self._scheduler.core
        if core and (core.has_holding_changes or self._is_new(core)):
            self._news.set()

    def _is_new(self, core: Core) -> bool:
        return core is not self._core or core.settings.accounts is not self._directory.settings

    def _follow(self, service: "ManagerService") -> None:
        def changed(record: api.Job, holds: bool) -> None:
            meter, now = self._history.meter, time.time()
            if holds:
                held = Held(record.nodes, 1000 * record.cores, 1000 * record.gpus)
                meter.hold(record.id, (record.team, record.user), held, record.t_start or now, now)
            else:
                meter.release(record.id, now)
            self._news.set()

        def count_all() -> None:
            running = {
                job.record.id: job.record for job in service.manager.index.jobs.values() if job.record.R
            }
            self._history.meter.keep_only(running, time.time())
            for record in running.values():
                changed(record, True)

        service.manager.on_holding.append(changed)
        service.after_going_back.append(count_all)
        count_all()

    def _meter(self, core: Core, now: float, job: RunningJob, placement: Placement) -> None:
        meter, directory = self._history.meter, self._directory
        if not placement or job.user == NOBODY:
            return meter.release(job.id, now)
        amounts = core.cluster.amounts(placement)
        held = Held(len(placement.whole) + len(placement.shares), amounts.millicores, amounts.milligpus)
        payer = (directory.team_of(job.ask, job.user) if directory.teams else "", job.user)
        meter.hold(job.id, payer, held, job.start, now)

    async def _catch_up(self) -> None:
        async with self._catching_up:
            meter, now = self._history.meter, time.time()
            if self._scheduler is None:
                meter.told_until = now
            elif core := self._scheduler.core:
                changes, is_new = core.take_holding_changes(), self._is_new(core)
                running = [(now, job, job.placement) for job in core.running.values()] if is_new else []
                await self._meter_all(core, changes)
                if is_new:
                    self._adopt(core)
                    meter.keep_only([job.id for _, job, _ in running], now)
                    await self._meter_all(core, running)
                meter.told_until = now

    async def _meter_all(self, core: Core, changes: list[HoldingChange]) -> None:
        for count, change in enumerate(changes, 1):
            self._meter(core, *change)
            if count % _JOBS_A_SLICE == 0:
                await asyncio.sleep(0)

    def _adopt(self, core: Core) -> None:
        """The core or its teams are new."""
        settings, old = core.settings.accounts, self._directory.settings
        self._core, self._directory = core, Directory(settings)
        self._history.meter.half_life = settings.half_life
        if settings != old:
            self._tell_past(core)
        for warning in team_status.warnings(core):
            log.warning("check the teams", why=warning)

    async def run(self) -> None:
        history, merge_at = self._history, 0.0
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT):
                        await self._news.wait()
                self._news.clear()
                await self._catch_up()
                if history.meter.jobs or history.meter.changed:
                    history.save()
                if (now := time.time()) >= merge_at:
                    merge_at = now + HOUR
                    await history.merge_old(now)
                await asyncio.sleep(_REST)
        finally:
            if self._core and not self._catching_up.locked():
                for change in self._core.take_holding_changes():
                    self._meter(self._core, *change)
                history.meter.told_until = time.time()
            history.close()

    # Methods

    async def usage(self, caller: Caller, wish: api.Nothing) -> api.Usage:
        return api.Usage((await self.usage_report(caller, wire.UsageWish())).users or [])

    async def usage_report(self, caller: Caller, wish: wire.UsageWish) -> wire.UsageReport:
        if wish.since is not None and wish.until is not None and wish.until < wish.since:
            raise ApiError(Code.INVALID_PARAMS, "the period ends before it begins")
        await self._catch_up()
        directory = self._directory
        rows = await self._history.report(wish.by, wish.since, wish.until, directory.settings.gpu_weight)
        if wish.by == "user":
            return wire.UsageReport(users=[api.UserUsage(int(user), *row) for user, row in rows.items()])
        idle: dict[str | int, Row] = dict.fromkeys(directory.teams, Row(0.0, 0.0, 0, 0.0, 0, 0, 0))
        return wire.UsageReport(
            teams=[wire.TeamUsage(str(team), *row) for team, row in (idle | rows).items()]
        )

    def teams(self, caller: Caller, wish: api.Nothing) -> wire.Teams:
        if self._scheduler is None:
            raise ApiError(Code.NO_METHOD, "teams are the scheduler's: ask the daemon that `serve` started")
        if (core := self._scheduler.core) is None:
            raise ApiError(Code.WRONG_STATE, "the scheduler is not connected to its job manager; see its log")
        return wire.Teams([_record(each) for each in team_status.statuses(core)], team_status.warnings(core))


def _record(status: team_status.TeamStatus) -> wire.Team:
    team = status.team
    amounts = (status.quota, dict(team.limit), status.held, status.borrowed)
    quota, limit, held, borrowed = map(teams.in_units, amounts)
    return wire.Team(
        team.name, team.parent, list(team.users), team.weight, quota, limit, held, borrowed,
        status.running, status.waiting,
    )  # fmt: skip

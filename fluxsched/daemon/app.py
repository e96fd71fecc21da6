"""Puts a daemon together from its parts: a scheduler, a job manager or both, and the clients' sockets."""

import asyncio
import os
import resource
import signal
from collections.abc import Coroutine
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from msgspec.structs import replace

from fluxsched.api.schema import batch_messages, messages
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handlers
from fluxsched.api.server.server import Server
from fluxsched.api.server.unix_listener import UnixListener
from fluxsched.api.transport.locations import SOCKET_NAME
from fluxsched.api.transport.security import Security, check_endpoint, load_security
from fluxsched.daemon.config import Config, changes_needing_restart, check_references, load_config
from fluxsched.daemon.handshake_wait import after_handshake
from fluxsched.daemon.job_managers.interface import JobManager
from fluxsched.daemon.logs import configure_logs
from fluxsched.daemon.metrics.counters import Counters
from fluxsched.daemon.metrics.metrics_port import MetricsPort
from fluxsched.daemon.options import Options
from fluxsched.daemon.service.collector import keep_collections_short
from fluxsched.daemon.state_dir import locked
from fluxsched.daemon.systemd import Systemd
from fluxsched.daemon.usage.service import UsageService
from fluxsched.formats.errors import FluxschedError
from fluxsched.importers.counts import read_counts
from fluxsched.importers.overlay import load_overlay

if TYPE_CHECKING:
    from fluxsched.api.transport.zmq_sockets import Router
    from fluxsched.daemon.service.scheduler import SchedulerService

__all__ = ["Options", "run_daemon"]

# The option that chooses an outside job manager, and its class in `job_managers`.
_OUTSIDE_MANAGERS = {
    "flux": "flux.FluxManager",
    "connect": "zeromq.ZeroMqManager",
    "kubernetes": "kubernetes.KubernetesManager",
}
_EMBEDDED_MANAGER = "embedded.EmbeddedManager"

log = structlog.get_logger()


def run_daemon(options: Options) -> None:
    with suppress(ValueError, OSError):  # a descriptor for each client
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.umask(0o077)
    asyncio.run(_run(options))


async def _run(options: Options) -> None:
    await Daemon(options).run()


def _job_manager_class(options: Options) -> type[JobManager]:
    chosen = (path for option, path in _OUTSIDE_MANAGERS.items() if getattr(options, option))
    module, _, name = next(chosen, _EMBEDDED_MANAGER).partition(".")
    found: type[JobManager] = getattr(import_module(f"fluxsched.daemon.job_managers.{module}"), name)
    return found


class Daemon:
    _job_manager: JobManager
    _metrics: MetricsPort

    def __init__(self, options: Options) -> None:
        self.options = options
        self.config, self.security = self._read_config()
        self.server = Server()
        self.parts = ExitStack()
        self.scheduler: SchedulerService | None = None
        self._started_with = self.config
        self._client_router: Router | None = None
        self._systemd = Systemd()
        self._tasks: list[asyncio.Task[Any]] = []
        configure_logs(self.config.log)

    def _read_config(self) -> tuple[Config, Security]:
        """The file, with the command line laid over it."""
        options, config = self.options, load_config(self.options.config)
        if options.policy:
            scheduler = replace(config.scheduler, policy=options.policy)
            config = replace(config, scheduler=scheduler, given=config.given | {"scheduler.policy"})
        if options.listen:
            config = replace(config, api=replace(config.api, listen=options.listen))
        api = config.api
        allow = {
            user: api.allow.get(user, []) + options.allow.get(user, []) for user in api.allow | options.allow
        }
        return config, load_security(
            options.key or api.key, options.server_key, allow, options.insecure or api.insecure
        )

    async def run(self) -> None:
        """Until SIGTERM or SIGINT, or until an outside job manager shuts down."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for signum in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signum, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self.reload)
        loop.set_exception_handler(lambda _, what: log.error(what["message"], exc_info=what.get("exception")))
        options = self.options
        for endpoint in (options.connect, options.bind, self.config.api.listen):
            if endpoint:
                check_endpoint(endpoint, self.security, binding=endpoint != options.connect)
        with locked(options.state_dir), self.parts:
            try:
                self.spawn(stop.wait())
                self._assemble()
                keep_collections_short()
                ended, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
                ended.pop().result()
            finally:
                loop.add_signal_handler(signal.SIGHUP, lambda: None)
                self._systemd.stopping()
                self.server.close()
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
        log.info("stopped")

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """The daemon stops when any of these ends."""
        self._tasks.append(asyncio.create_task(work))

    def _assemble(self) -> None:
        options, api = self.options, self.config.api
        self.server.add(dict.fromkeys((*messages.METHODS, *batch_messages.METHODS), self._not_the_manager))
        self._job_manager = job_manager = _job_manager_class(options)(self)
        if not options.bind:
            self._make_scheduler()
        job_manager.start()
        usage = UsageService(self, job_manager.embedded)
        self._serve(usage.handlers())
        self.spawn(usage.run())
        counters = Counters(self.scheduler)
        self._metrics = MetricsPort(self.config.metrics, options.state_dir, counters, job_manager.embedded)
        self.spawn(counters.probe_loop())
        if self._systemd.watchdog_period:
            self.spawn(self._systemd.feed_watchdog())
        if api.listen:
            from fluxsched.api.server.zmq_listener import ZmqListener

            remote = self.parts.enter_context(closing(ZmqListener(self.server, api.listen, self.security)))
            self._client_router = remote.router
            log.info("listening for clients", endpoint=remote.router.endpoint)
        listener = UnixListener(self.server, options.state_dir / SOCKET_NAME, api.mode, api.group_id)
        self.spawn(self._answer_clients(self.parts.enter_context(closing(listener))))

    def _make_scheduler(self) -> None:
        from fluxsched.api.server.scheduler_changes import SchedulerChanges
        from fluxsched.api.server.scheduler_methods import SchedulerMethods
        from fluxsched.daemon.service.scheduler import SchedulerService

        config, path, job_manager = self.config, self.options.config, self._job_manager
        self.scheduler = scheduler = SchedulerService(
            self.options.state_dir,
            job_manager.settings(config),
            overlay=load_overlay(config.topology, path.parent if path else Path.cwd()),
            counts=read_counts(config.counts),
            journal=config.journal.enabled,
        )
        for methods in (SchedulerMethods(scheduler, job_manager), SchedulerChanges(scheduler)):
            self._serve(methods.handlers())
        self.spawn(
            scheduler.run(job_manager.connect, broker=job_manager.is_broker, begin=job_manager.conversation)
        )

    def _serve(self, handlers: Handlers) -> None:
        outside = None if self._job_manager.embedded else self.scheduler
        self.server.add(after_handshake(outside, handlers) if outside else handlers)

    def _not_the_manager(self, caller: Caller, params: object) -> None:
        advice = self._job_manager.advice
        raise ApiError(
            Code.NO_METHOD, f"this daemon schedules for an outside job manager, which owns the jobs: {advice}"
        )

    async def _answer_clients(self, listener: UnixListener) -> None:
        await self._job_manager.before_clients()
        await listener.start()
        if self.scheduler:  # a start that fails says only why
            with suppress(TimeoutError):
                await asyncio.wait_for(self.scheduler.ready.wait(), self._job_manager.patience)
        policy = (self.scheduler.settings if self.scheduler else self.config.scheduler).policy
        log.info("serving", socket=str(self.options.state_dir / SOCKET_NAME), policy=policy)
        self._warn()
        self._systemd.ready("serving")
        await self._metrics.run()

    def _warn(self) -> None:
        warnings = list(self.config.warnings)
        if self.scheduler and (core := self.scheduler.core) and self.config.queues:
            from fluxsched.api.server.scheduler_machine import queues

            warnings += [f"queues.{each.name} has no nodes" for each in queues(core).queues if not each.nodes]
        for warning in warnings:
            log.warning("check the configuration", why=warning)

    def reload(self) -> None:
        """Whatever can refuse comes first, so that a bad file changes nothing."""
        self._systemd.reloading()
        try:
            config, security = self._read_config()
            if self.options.config and self.scheduler:
                check_references(config, self.options.config, config.topology != self._started_with.topology)
            if config.api.listen != self._started_with.api.listen and config.api.listen:
                check_endpoint(config.api.listen, security, binding=True)
            if self.scheduler:
                self.scheduler.with_counts(read_counts(config.counts))
            reload_job_manager = self._job_manager.prepare_reload(config, security)
            if self.scheduler and (settings := self._job_manager.settings(config)) != self.scheduler.settings:
                self.scheduler.configure(settings)
        except FluxschedError as fault:
            log.error("the configuration was not reloaded, and nothing has changed", why=str(fault))
            self._systemd.reloaded(f"serving; the configuration was not reloaded: {fault}")
            return
        self.config = config
        configure_logs(config.log)
        if self.scheduler:
            self.scheduler.recount(read_counts(config.counts))
        reload_job_manager()
        if router := self._client_router:
            router.allow(security.allowed)
        self._metrics.configure(config.metrics)
        self._systemd.reloaded("serving")
        log.info("reloaded the configuration")
        self._warn()
        if keys := changes_needing_restart(self._started_with, config):
            log.warning("these changes need a restart", keys=keys)

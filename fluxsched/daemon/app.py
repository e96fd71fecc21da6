"""Puts a daemon together from its parts: a scheduler, a job manager or both, and the clients' sockets."""

import asyncio
import os
import resource
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from msgspec import Struct, field
from msgspec.structs import replace

from fluxsched.api.schema import messages
from fluxsched.api.schema.rpc import ApiError, Caller, Code
from fluxsched.api.server.server import Server
from fluxsched.api.server.unix_listener import UnixListener
from fluxsched.api.transport.locations import SOCKET_NAME
from fluxsched.api.transport.security import Security, check_endpoint, load_security
from fluxsched.core.model.settings import PolicyName
from fluxsched.daemon.config import Config, changes_needing_restart, check_references, load_config
from fluxsched.daemon.logs import configure_logs
from fluxsched.daemon.metrics.counters import Counters
from fluxsched.daemon.metrics.metrics_port import MetricsPort
from fluxsched.daemon.service.collector import keep_collections_short
from fluxsched.daemon.state_dir import locked
from fluxsched.daemon.systemd import Systemd
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.importers.overlay import load_overlay
from fluxsched.protocol.link import Link

if TYPE_CHECKING:
    from fluxsched.api.transport.zmq_sockets import Router
    from fluxsched.daemon.links.scheduler_port import SchedulerPort
    from fluxsched.daemon.service.scheduler import SchedulerService
    from fluxsched.manager.methods import ManagerMethods
    from fluxsched.manager.service import ManagerService

_HANDSHAKE_PATIENCE = 10.0
_ABSENT_MANAGER_PATIENCE = 3.0  # one over ZeroMQ may come at any time, so the start then counts as done

log = structlog.get_logger()


class Options(Struct, frozen=True):
    """The command line. At most one of `flux`, `connect` and `bind` is set; with none, both halves run."""

    state_dir: Path
    config: Path | None = None
    policy: PolicyName | None = None
    resources: Path | None = None
    reset_resources: bool = False
    flux: str | None = None
    replace: bool = False
    connect: str | None = None
    bind: str | None = None
    listen: str | None = None
    key: Path | None = None
    server_key: str | None = None
    allow: dict[str, list[str]] = field(default_factory=dict)
    insecure: bool = False


def run_daemon(options: Options) -> None:
    with suppress(ValueError, OSError):  # a descriptor for each client
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.umask(0o077)
    asyncio.run(Daemon(options).run())


class Daemon:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.config, self._security = self._read_config()
        self.scheduler: SchedulerService | None = None
        self.manager: ManagerService | None = None
        self._started_with = self.config
        self._client_router: Router | None = None
        self._scheduler_port: SchedulerPort | None = None
        self._metrics: MetricsPort | None = None
        self._systemd = Systemd()
        self._tasks: list[asyncio.Task[Any]] = []
        configure_logs(self.config.log)

    def _read_config(self) -> tuple[Config, Security]:
        """The file, with the command line laid over it."""
        options, config = self.options, load_config(self.options.config)
        if options.policy:
            config = replace(config, scheduler=replace(config.scheduler, policy=options.policy))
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
                check_endpoint(endpoint, self._security, binding=endpoint != options.connect)
        with locked(options.state_dir), ExitStack() as parts:
            server = Server()
            try:
                self._spawn(stop.wait())
                self._assemble(server, parts)
                keep_collections_short()
                ended, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
                ended.pop().result()
            finally:
                self._systemd.stopping()
                server.close()
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
        log.info("stopped")

    def _spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """The daemon stops when any of these ends."""
        self._tasks.append(asyncio.create_task(work))

    def _assemble(self, server: Server, parts: ExitStack) -> None:
        options, api = self.options, self.config.api
        outside = options.flux or options.connect
        server.add(dict.fromkeys(messages.METHODS, _not_the_manager))
        manager_methods = None if outside else self._make_manager(server, parts)
        if not options.bind:
            self._make_scheduler(server, manager_methods)
        counters = Counters(self.scheduler)
        self._metrics = MetricsPort(self.config.metrics, options.state_dir, counters, self.manager)
        self._spawn(counters.probe_loop())
        if self._systemd.watchdog_period:
            self._spawn(self._systemd.feed_watchdog())
        if api.listen:
            from fluxsched.api.server.zmq_listener import ZmqListener

            self._client_router = parts.enter_context(
                closing(ZmqListener(server, api.listen, self._security))
            ).router
            log.info("listening for clients", endpoint=self._client_router.endpoint)
        if self.scheduler:
            self._spawn(
                self.scheduler.run(self._connector(), broker=bool(options.flux), replace=options.replace)
            )
        elif self.manager and options.bind:
            from fluxsched.daemon.links.scheduler_port import SchedulerPort

            port = parts.enter_context(closing(SchedulerPort(self.manager, options.bind, self._security)))
            log.info("listening for a scheduler", endpoint=port.router.endpoint)
            self._scheduler_port = port
            self._spawn(port.run())
        listener = UnixListener(server, options.state_dir / SOCKET_NAME, api.mode, api.group_id)
        self._spawn(self._answer_clients(parts.enter_context(closing(listener)), self._metrics))

    def _make_scheduler(self, server: Server, manager: "ManagerMethods | None") -> None:
        from fluxsched.api.schema.scheduler_messages import PAUSE
        from fluxsched.api.server.scheduler_methods import SchedulerMethods
        from fluxsched.daemon.service.scheduler import SchedulerService

        config, path = self.config, self.options.config
        overlay = load_overlay(config.topology, path.parent if path else Path.cwd())
        self.scheduler = SchedulerService(
            self.options.state_dir, config.scheduler, overlay=overlay, journal=config.journal.enabled
        )
        methods = SchedulerMethods(self.scheduler, manager.record if manager else None)
        server.add(methods.handlers())
        if manager:
            server.add({PAUSE: partial(manager.pause, methods.pause)})

    def _make_manager(self, server: Server, parts: ExitStack) -> "ManagerMethods":
        from fluxsched.manager.methods import ManagerMethods
        from fluxsched.manager.service import ManagerService
        from fluxsched.manager.store import FILE_NAME, Store

        options = self.options
        resources = _inventory(options.resources)
        store = parts.enter_context(closing(Store(options.state_dir / FILE_NAME)))
        self.manager = ManagerService(server, store, resources, self.config.manager, options.reset_resources)
        parts.callback(self.manager.close)
        self._spawn(self.manager.run())
        methods = ManagerMethods(self.manager)
        server.add(methods.handlers())
        return methods

    def _connector(self) -> Callable[[], Awaitable[Link]]:
        if self.manager:
            from fluxsched.manager.memory_link import connect_embedded

            return partial(connect_embedded, self.manager)
        if self.options.connect:
            from fluxsched.daemon.links.zmq_link import connect_manager

            return partial(connect_manager, self.options.connect, self._security)
        from fluxsched.daemon.links.flux_link import connect_flux

        return partial(connect_flux, self.options.flux or "")

    async def _answer_clients(self, listener: UnixListener, metrics: MetricsPort) -> None:
        if self.manager and self.scheduler:  # so that even the first submit is checked
            with suppress(TimeoutError):
                await asyncio.wait_for(self.manager.scheduling.wait(), _HANDSHAKE_PATIENCE)
        await listener.start()
        if self.scheduler:  # a start that fails says only why
            with suppress(TimeoutError):
                patience = _ABSENT_MANAGER_PATIENCE if self.options.connect else None
                await asyncio.wait_for(self.scheduler.ready.wait(), patience)
        log.info(
            "serving", socket=str(self.options.state_dir / SOCKET_NAME), policy=self.config.scheduler.policy
        )
        self._systemd.ready("serving")
        await metrics.run()

    def reload(self) -> None:
        self._systemd.reloading()
        try:
            config, security = self._read_config()
            if self.options.config and self.scheduler:
                check_references(config, self.options.config, config.topology != self._started_with.topology)
            if config.api.listen != self._started_with.api.listen and config.api.listen:
                check_endpoint(config.api.listen, security, binding=True)
            if self.scheduler and config.scheduler != self.config.scheduler:
                self.scheduler.configure(config.scheduler)
        except FluxschedError as fault:
            log.error("the configuration was not reloaded, and nothing has changed", why=str(fault))
            self._systemd.reloaded(f"serving; the configuration was not reloaded: {fault}")
            return
        configure_logs(config.log)
        if self.manager:
            self.manager.configure(config.manager)
        if router := self._client_router:
            router.allow(security.allowed)
        if port := self._scheduler_port:
            port.router.allow(security.allowed)
        if self._metrics:
            self._metrics.configure(config.metrics)
        self.config = config
        self._systemd.reloaded("serving")
        log.info("reloaded the configuration")
        if keys := changes_needing_restart(self._started_with, config):
            log.warning("these changes need a restart", keys=keys)


def _inventory(path: Path | None) -> ResourceSet:
    if path is None:
        from fluxsched.importers.discovery import discover

        return discover()
    from fluxsched.importers.cluster import load_resources

    return load_resources(path)


def _not_the_manager(caller: Caller, params: object) -> None:
    raise ApiError(
        Code.NO_METHOD,
        "this daemon schedules for an outside job manager, which owns the jobs: beside Flux use "
        "`flux submit`, `flux cancel` or `flux resource drain`; beside `fluxsched manager`, its --state-dir",
    )

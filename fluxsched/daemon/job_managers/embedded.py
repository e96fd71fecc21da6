"""The project's own job manager: beside the scheduler in one process, or alone with a port for one."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from fluxsched.api.schema.scheduler_messages import PAUSE, Why
from fluxsched.api.transport.security import Security
from fluxsched.daemon.config import Config
from fluxsched.daemon.job_managers.interface import Assembly, JobManager
from fluxsched.formats.resource_set import ResourceSet
from fluxsched.manager.methods import ManagerMethods
from fluxsched.manager.service import ManagerService
from fluxsched.manager.store import FILE_NAME, Store
from fluxsched.protocol.link import Link

if TYPE_CHECKING:
    from fluxsched.daemon.links.scheduler_port import SchedulerPort

_HANDSHAKE_PATIENCE = 10.0

log = structlog.get_logger()


class EmbeddedManager(JobManager):
    def __init__(self, daemon: Assembly) -> None:
        super().__init__(daemon)
        options = daemon.options
        resources = _inventory(options.resources)
        store = daemon.parts.enter_context(closing(Store(options.state_dir / FILE_NAME)))
        self.embedded = self._service = ManagerService(
            daemon.server,
            store,
            resources,
            daemon.config.manager,
            options.reset_resources,
            discovered=not options.resources,
        )
        daemon.parts.callback(self._service.close)
        daemon.spawn(self._service.run())
        self._methods = ManagerMethods(self._service)
        daemon.server.add(self._methods.handlers())
        self._port: SchedulerPort | None = None

    def start(self) -> None:
        daemon = self.daemon
        if endpoint := daemon.options.bind:
            from fluxsched.daemon.links.scheduler_port import SchedulerPort

            port = daemon.parts.enter_context(
                closing(SchedulerPort(self._service, endpoint, daemon.security))
            )
            log.info("listening for a scheduler", endpoint=port.router.endpoint)
            daemon.spawn(port.run())
            self._port = port
            self._service.manager.accounts = daemon.config.scheduler.accounts
        else:
            daemon.server.add({PAUSE: partial(self._methods.jobs.pause, daemon.server.routes[PAUSE.name][1])})

    async def before_clients(self) -> None:
        if self.daemon.scheduler:  # so that even the first submit is checked
            with suppress(TimeoutError):
                await asyncio.wait_for(self._service.scheduling.wait(), _HANDSHAKE_PATIENCE)

    async def connect(self) -> Link:
        return await self._service.connect()

    def array_of(self, job_id: int) -> str:
        job = self._service.manager.index.jobs.get(job_id)
        return job.record.array if job else ""

    def prepare_reload(self, config: Config, security: Security) -> Callable[[], None]:
        path = self.daemon.options.resources
        take_inventory = self._service.prepare_inventory(_inventory(path)) if path else None

        def apply() -> None:
            if take_inventory:
                take_inventory()
            self._service.configure(config.manager)
            if self._port:
                self._service.manager.accounts = config.scheduler.accounts
                self._port.router.allow(security.allowed)

        return apply

    async def outside_job(self, job_id: int) -> Why:
        record, reason = self._methods.reading.explain(job_id)
        return Why(job_id, record.state, reason)


def _inventory(path: Path | None) -> ResourceSet:
    if path is None:
        from fluxsched.importers.discovery import discover

        return discover()
    from fluxsched.importers.cluster import load_resources

    return load_resources(path)

"""Flux's job manager, behind a broker's socket, and the settings that its site has for Fluxion."""

import errno
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog
from msgspec.structs import replace

from fluxsched.api.schema.scheduler_messages import Why
from fluxsched.api.server import scheduler_machine
from fluxsched.api.transport.security import Security
from fluxsched.core import Settings
from fluxsched.daemon.config import Config
from fluxsched.daemon.job_managers.flux_privacy import Privacy
from fluxsched.daemon.job_managers.interface import Assembly, JobManager
from fluxsched.daemon.links.flux_gateway import Gateway
from fluxsched.daemon.links.flux_link import connect_flux
from fluxsched.fluxion import probes, survey, tables
from fluxsched.fluxion.broker import Broker, Refusal, open_broker
from fluxsched.fluxion.conversation import FluxConversation
from fluxsched.fluxion.held import Held, explain_held
from fluxsched.fluxion.site import Site
from fluxsched.fluxion.takeover import Takeover, take_over
from fluxsched.formats.errors import FluxschedError, FormatError
from fluxsched.formats.job_id import format_f58
from fluxsched.importers.overlay import load_overlay
from fluxsched.protocol.conversation import Conversation, Host
from fluxsched.protocol.link import Link, LinkLost
from fluxsched.protocol.message import Message

if TYPE_CHECKING:
    from fluxsched.fluxion.check import Findings

_MOST_NAMED = 3

log = structlog.get_logger()


def _take_over(config: Config, configuration: dict[str, Any]) -> Takeover:
    return take_over(configuration, config.scheduler, config.given, config.flux.match_format)


async def check_instance(uri: str, config: Config, path: Path | None, kept: tables.Arguments) -> "Findings":
    """What a daemon with this configuration would change. `kept` is from an earlier switch."""
    from fluxsched.fluxion.check import check_switch

    overlay = load_overlay(config.topology, path.parent if path else Path.cwd(), config.counts)
    with closing(await open_broker(uri)) as broker:
        arguments = kept | await survey.read_arguments(broker)
        return await check_switch(broker, arguments, partial(_take_over, config), overlay, time.time())


class FluxManager(JobManager):
    advice = "use `flux submit`, `flux cancel` or `flux resource drain`"
    is_broker = True

    def __init__(self, daemon: Assembly) -> None:
        super().__init__(daemon)
        self._site = Site(daemon.options.state_dir, self._follow_site)
        self._broker: Broker | None = None
        self._conversation: FluxConversation | None = None
        self._logged = Takeover(Settings())

    async def before_clients(self) -> None:
        """By now every method has been added, and no client has been heard."""
        Privacy(self.daemon.server, lambda: self._site.access, self._user_of)

    async def connect(self) -> Link:
        broker = await connect_flux(self.daemon.options.flux or "")
        try:
            if self.daemon.options.replace and await survey.scheduler_modules(broker):
                await self._check_switch()
                if arguments := await survey.read_arguments(broker):
                    self._site.keep(arguments=arguments)
            config: dict[str, Any] = {}
            with suppress(Refusal):
                config = await broker.get(dict[str, Any], "config.get")
            self._site.configure(config)
        except BaseException:
            broker.close()
            raise
        Gateway(self.daemon.server, broker)
        for service in ("sched", "feasibility"):
            for method, respond in {
                "ping": probes.ping,
                "rusage": probes.rusage,
                "stats-get": self._stats,
            }.items():
                broker.serve(f"{service}.{method}", respond)
        self._broker = broker
        return broker

    def conversation(self, host: Host) -> Conversation:
        self._conversation = FluxConversation(host, self._site, self.daemon.options.replace)
        return self._conversation

    async def _check_switch(self) -> None:
        options = self.daemon.options
        try:
            kept = self._site.kept.arguments
            findings = await check_instance(options.flux or "", self.daemon.config, options.config, kept)
        except (Refusal, FormatError) as fault:
            if not options.force and not (isinstance(fault, Refusal) and fault.errnum == errno.ENOSYS):
                raise FluxschedError(f"cannot check the switch ({fault}): --force makes it anyway") from None
            log.warning("switching without a check", why=str(fault))
            return
        if (ended := findings.ended) and not options.force:
            named = "; ".join(f"{format_f58(job.id, 'f')}: {job.what}" for job in ended[:_MOST_NAMED])
            raise FluxschedError(
                f"nothing was changed, because the switch would end {len(ended)} job{'s' * (len(ended) > 1)} "
                f"({named}). `fluxsched flux-check` lists them, and --force switches anyway"
            )
        if findings.marked is not None:
            self._site.keep(marked=findings.marked)
        for job in ended:
            log.warning("the switch ends a job", job=job.id, why=job.what)
        for difference in findings.inventory:
            log.warning("the inventory is read differently", what=difference)

    # Settings

    def settings(self, config: Config) -> Settings:
        return _take_over(config, self._site.configuration).settings

    def prepare_reload(self, config: Config, security: Security) -> Callable[[], None]:
        def apply() -> None:
            self._follow_site()
            if self._broker and self._conversation:
                self._conversation.ask_for_configuration()
                self._broker.send(self._conversation.take())

        return apply

    def _follow_site(self) -> None:
        scheduler, takeover = self.daemon.scheduler, _take_over(self.daemon.config, self._site.configuration)
        assert scheduler
        if takeover.settings != scheduler.settings:
            scheduler.configure(takeover.settings)
        self._site.settings = replace(self.daemon.config.flux, match_format=takeover.match_format)
        if self._conversation:
            self._conversation.follow_settings()
        old, self._logged = self._logged, takeover
        if takeover.taken != old.taken:
            log.info("took over Fluxion's settings", settings=takeover.taken)
        if takeover.overridden and takeover.overridden != old.overridden:
            log.info("our own settings win over Fluxion's", settings=takeover.overridden)
        if takeover.unmatched and takeover.unmatched != old.unmatched:
            log.warning("these settings of Fluxion's have no counterpart", settings=takeover.unmatched)

    # What only Flux knows, and what it asks

    async def _held(self, job_id: int) -> Held | None:
        with suppress(LinkLost):
            return await explain_held(self._broker, job_id) if self._broker else None
        return None

    async def outside_job(self, job_id: int) -> Why | None:
        held = await self._held(job_id)
        return Why(job_id, held.state, held.reason) if held else None

    async def _user_of(self, job_id: int) -> int | None:
        core = self._conversation.core if self._conversation else None
        job = (core.job(job_id) if core else None) or await self._held(job_id)
        return job.user if job else None

    def _stats(self, request: Message) -> Message:
        if self._site.access.restricts(request.user, request.roles):
            return request.refuse(errno.EPERM, "Flux is in private mode")
        if not (self.daemon.scheduler and (core := self.daemon.scheduler.core)):
            return request.refuse(errno.EAGAIN, "the scheduler is still starting")
        return request.reply(scheduler_machine.status(core))

"""Flux's job manager, behind a broker's socket."""

from fluxsched.daemon.job_managers.interface import JobManager
from fluxsched.daemon.links.flux_link import connect_flux
from fluxsched.protocol.conversation import Conversation, Host
from fluxsched.protocol.link import Link


class FluxManager(JobManager):
    advice = "use `flux submit`, `flux cancel` or `flux resource drain`"
    is_broker = True

    async def connect(self) -> Link:
        return await connect_flux(self.daemon.options.flux or "")

    def conversation(self, host: Host) -> Conversation:
        return Conversation(host, broker=True, replace=self.daemon.options.replace)

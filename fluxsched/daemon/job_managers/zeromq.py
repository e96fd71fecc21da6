"""Any job manager that speaks RFC 27 and 28 over ZeroMQ."""

from fluxsched.daemon.job_managers.interface import JobManager
from fluxsched.daemon.links.zmq_link import connect_manager
from fluxsched.protocol.link import Link


class ZeroMqManager(JobManager):
    advice = "ask that one; `fluxsched manager` answers in its own --state-dir"
    patience = 3.0

    async def connect(self) -> Link:
        return await connect_manager(self.daemon.options.connect or "", self.daemon.security)

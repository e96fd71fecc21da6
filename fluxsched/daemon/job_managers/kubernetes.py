"""A Kubernetes cluster, whose pods are the jobs."""

from collections.abc import Callable

from msgspec.structs import replace

from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.api.schema.scheduler_messages import Why
from fluxsched.api.transport.security import Security
from fluxsched.core import Settings
from fluxsched.daemon.config import Config
from fluxsched.daemon.job_managers.interface import Assembly, JobManager
from fluxsched.formats.errors import FluxschedError, quoted
from fluxsched.protocol.link import Link

try:
    from fluxsched.kubernetes.pods import Pod, Stage
    from fluxsched.kubernetes.service import KubernetesService
    from fluxsched.kubernetes.wishes import Teams
    from fluxsched.kubernetes.wording import reworded
except ModuleNotFoundError as fault:
    raise FluxschedError(
        f"--kubernetes needs the package {fault.name}: pip install 'fluxsched[kubernetes]'"
    ) from None


def _teams(config: Config) -> Teams:
    return {team.name: team.namespaces for team in config.scheduler.accounts.teams}


class KubernetesManager(JobManager):
    advice = "use kubectl"
    patience = 1.0  # a replica that stands by is ready too

    def __init__(self, daemon: Assembly) -> None:
        super().__init__(daemon)
        self._service = KubernetesService(
            daemon.options.state_dir, daemon.config.kubernetes, _teams(daemon.config)
        )

    def start(self) -> None:
        self.daemon.spawn(self._service.run())

    async def connect(self) -> Link:
        return await self._service.connect()

    def settings(self, config: Config) -> Settings:
        """Namespaces decide a pod's team, so its user need not belong to it."""
        return replace(config.scheduler, accounts=replace(config.scheduler.accounts, owners=None))

    def prepare_reload(self, config: Config, security: Security) -> Callable[[], None]:
        return lambda: self._service.set_teams(_teams(config))

    def _pod(self, job_id: int) -> Pod | None:
        return self._service.term.picture.by_id.get(job_id) if self._service.term else None

    def job_id(self, name: str) -> int:
        if not self._service.term:
            raise ApiError(Code.NOT_FOUND, "this replica stands by: ask the one that holds the Lease")
        pod = self._service.term.picture.pods.get(name)
        if pod is None or pod.stage is Stage.GONE:
            raise ApiError(
                Code.NOT_FOUND,
                f"there is no pod {quoted(name)} that runs or waits here: write NAMESPACE/POD",
            )
        return pod.id

    def name_of(self, job_id: int) -> str:
        pod = self._pod(job_id)
        return pod.key if pod else ""

    async def outside_job(self, job_id: int) -> Why | None:
        pod = self._pod(job_id)
        if pod is None:
            return None
        if pod.stage is Stage.BOUND:
            return Why(job_id, "running", f"it is bound to {pod.node}, and there is no such node")
        return Why(job_id, "pending", "it is being deleted" if pod.terminating else pod.reason)

    def amend_why(self, why: Why) -> Why:
        pod, term = self._pod(int(why.id)), self._service.term
        if pod is None or term is None:
            return why
        if pod.stage is Stage.HELD:
            return replace(why, state="pending", reason=f"it has room on {pod.node}, and waits for its gang")
        reason, needs = (reworded(text, term.picture) for text in (why.reason, why.needs))
        return replace(why, reason=term.reporter.reason(pod, reason) if pod.waits else reason, needs=needs)

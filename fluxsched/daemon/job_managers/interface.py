"""What the daemon asks of a job manager's file, and what it offers in return."""

from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from fluxsched.api.schema.rpc import ApiError, Code
from fluxsched.api.schema.scheduler_messages import IdStyle, Why
from fluxsched.api.server.server import Server
from fluxsched.api.transport.security import Security
from fluxsched.core import Settings
from fluxsched.daemon.config import Config
from fluxsched.daemon.options import Options
from fluxsched.formats.errors import quoted
from fluxsched.protocol.conversation import Conversation, Host
from fluxsched.protocol.link import Link

if TYPE_CHECKING:
    from fluxsched.daemon.service.scheduler import SchedulerService
    from fluxsched.manager.service import ManagerService


class Assembly(Protocol):
    """The daemon, as its job manager sees it."""

    options: Options
    config: Config  # the one in force
    security: Security
    server: Server
    parts: ExitStack  # closed when the daemon stops, after its tasks have ended
    scheduler: "SchedulerService | None"  # set before `start`, unless the manager runs alone

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """The daemon stops when this ends, and cancels and awaits it when it stops."""


class JobManager:
    """It is made before the scheduler. Only `connect` must be overridden."""

    advice = ""  # what to use in place of the embedded manager's methods
    patience: float | None = None  # seconds for the handshake, after which the start counts as done anyway
    is_broker = False  # a broker that never answered has the wrong address; others may come at any time
    embedded: "ManagerService | None" = None

    @property
    def id_style(self) -> IdStyle:
        if type(self).name_of is not JobManager.name_of:
            return "name"
        return "decimal" if self.embedded else "f58"

    def __init__(self, daemon: Assembly) -> None:
        self.daemon = daemon

    def start(self) -> None:
        """Called once the scheduler and its methods exist: spawn tasks, and add or wrap methods."""

    async def before_clients(self) -> None:
        """The clients' socket opens when this returns."""

    async def connect(self) -> Link:
        """Called for each conversation. LinkLost makes the scheduler try again."""
        raise NotImplementedError

    def conversation(self, host: Host) -> Conversation:
        return Conversation(host, broker=False)

    def settings(self, config: Config) -> Settings:
        """The core's settings at the start and at a reload. `config.given` has the keys the user wrote."""
        return config.scheduler

    def prepare_reload(self, config: Config, security: Security) -> Callable[[], None]:
        """Changes nothing, and may refuse with FluxschedError. Returns the step that applies the reload."""
        return lambda: None

    def job_id(self, name: str) -> int:
        """For a job manager whose jobs go by names."""
        raise ApiError(Code.NOT_FOUND, f"there is no job {quoted(name)}: jobs here go by their ids")

    def name_of(self, job_id: int) -> str:
        return ""

    def array_of(self, job_id: int) -> str:
        """The ids of all tasks of the job's array, if it is in one."""
        return ""

    async def outside_job(self, job_id: int) -> Why | None:
        """The answer to `why` for a job that the scheduler does not know, such as one that is held."""
        return None

    def amend_why(self, why: Why) -> Why:
        """Adds what only the job manager knows to the scheduler's answer."""
        return why

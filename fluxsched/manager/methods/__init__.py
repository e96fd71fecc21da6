"""The job manager's JSON-RPC methods: who may do what, and what each answers. A file for each subject."""

from fluxsched.api.schema import batch_messages, messages, scheduler_messages
from fluxsched.api.schema.rpc import ApiError, Caller, Code, Handlers
from fluxsched.manager.methods.jobs import JobMethods
from fluxsched.manager.methods.launchers import LauncherMethods
from fluxsched.manager.methods.reading import ReadingMethods
from fluxsched.manager.methods.sets import SetMethods
from fluxsched.manager.methods.submission import SubmissionMethods
from fluxsched.manager.methods.targets import TargetMethods
from fluxsched.manager.service import ManagerService


class ManagerMethods:
    def __init__(self, service: ManagerService) -> None:
        self._service = service
        self.jobs, self.reading = JobMethods(service), ReadingMethods(service)
        launchers = LauncherMethods(service)
        self._subjects = (
            *(self.jobs, self.reading, launchers, TargetMethods(service)),
            *(SubmissionMethods(service, launchers), SetMethods(service, launchers)),
        )

    def handlers(self) -> Handlers:
        """A scheduler in the same daemon replaces those of its own methods."""
        own = {
            method: getattr(subject, method.name)
            for method in (*messages.METHODS, *batch_messages.METHODS)
            for subject in self._subjects
            if hasattr(subject, method.name)
        }
        return dict.fromkeys(scheduler_messages.METHODS, self._not_the_scheduler) | own

    def _not_the_scheduler(self, caller: Caller, params: object) -> None:
        session = self._service.session
        remedy = (
            "give the --state-dir of its scheduler, `fluxsched serve --connect`"
            if session and session.peer.ready
            else "no scheduler is connected, so jobs wait: start one with `fluxsched serve --connect`"
        )
        raise ApiError(Code.NO_METHOD, f"this daemon is only the job manager; {remedy}")

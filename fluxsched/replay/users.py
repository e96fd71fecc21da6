"""Ids for the users that a configuration and a trace name, most of whom this host does not know."""

from fluxsched.api.transport.users import user_id
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.replay.trace import Trace

_FIRST_STRANGER = 2**31


class Users:
    def __init__(self) -> None:
        self._ids: dict[str, int] = {}

    def id_of(self, name: str) -> int:
        """A user of this host is the same by name and by number."""
        if name not in self._ids:
            try:
                self._ids[name] = user_id(name)
            except FormatError:
                self._ids[name] = _FIRST_STRANGER + len(self._ids)
        return self._ids[name]

    def adopt(self, trace: Trace) -> None:
        """Gives the trace's users these ids. Notes those that were named before, and have no job."""
        configured = dict(self._ids)
        if configured and trace.users:
            ids = [self.id_of(name) for name in trace.users]
            for job in trace.jobs:
                job.user = ids[job.user]
        active = {job.user for job in trace.jobs} if configured else ()
        if idle := [name for name, number in configured.items() if number not in active]:
            trace.notes.append(f"The configuration names users who have no job here: {quoted(idle, 200)}.")

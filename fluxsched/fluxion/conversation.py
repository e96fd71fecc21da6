"""The conversation with a real Flux, which also follows its configuration, queues and housekeeping."""

import errno
from math import inf
from typing import Any

from msgspec import Struct

from fluxsched.core import Decision, Event, Evict, Hibernate, Refused, events
from fluxsched.fluxion.access import without_job_ids
from fluxsched.fluxion.broker import API_TOPIC
from fluxsched.fluxion.marks import Marks
from fluxsched.fluxion.site import Site
from fluxsched.fluxion.tables import RESOURCE, queue_refusal
from fluxsched.formats.job_id import parse_job_id
from fluxsched.protocol.conversation import Conversation, Host
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.message import Message
from fluxsched.protocol.requests import Postpone

_FRESH = 0.05  # seconds for which the configuration, once asked for, counts as the current one


class _Housekeeping(Struct):
    running: dict[str, Any] = {}  # by job id


class _Stats(Struct):
    housekeeping: _Housekeeping | None = None


_read_config, _read_stats = reader(dict[str, Any]), reader(_Stats)


class FluxConversation(Conversation):
    more_services = (API_TOPIC.partition(".")[0], RESOURCE)

    def __init__(self, host: Host, site: Site, replace: bool = False) -> None:
        super().__init__(host, broker=True, replace=replace)
        self._site = site
        self._marks: Marks | None = None
        self._asked_at = -inf  # for the configuration that is in force
        self._ending: set[int] = set()
        self.follow_settings()

    def follow_settings(self) -> None:
        self._acquired.set_match_format(self._site.settings.match_format)
        if self.core:
            self._signals.resubmissions.enabled = self._site.settings.resubmit

    def _prepare(self) -> None:
        assert self.core
        self.follow_settings()
        requests = self._requests
        marks = self._marks = Marks(self._site, self.core, self._acquired.key, super()._tell)
        for name in marks.methods:
            requests.handlers[f"{RESOURCE}.{name}"] = lambda asked, _: requests.answer(
                asked, marks.respond(asked)
            )
        self._rpc.call("job-manager.queue-list", None, self._has_queues)
        self._rpc.call("job-manager.stats-get", None, self._heard_housekeeping)

    def _tell(self, event: Event) -> None:
        if self._marks and isinstance(event, events.Update):
            self._marks.amend(event)
        elif isinstance(event, events.Restore) and not event.devices:
            event.devices = self._site.kept.marked.held.get(event.id, ())
        super()._tell(event)

    def _carry_out(self, decisions: list[Decision]) -> None:
        for decision in decisions if self._site.access.private else ():
            if isinstance(decision, Evict | Hibernate):  # the note goes to the job's user
                decision.note = without_job_ids(decision.note)
        super()._carry_out(decisions)

    def check_standing(self) -> None:
        """Flux announces neither a new configuration nor the start of a job's housekeeping."""
        super().check_standing()
        self.ask_for_configuration()
        if self.core and self.core.running:
            self._rpc.call("job-manager.stats-get", None, self._heard_housekeeping)

    def ask_for_configuration(self, then: Message | None = None) -> None:
        def heard(response: Message) -> None:
            try:
                if not response.aux:
                    self._site.configure(_read_config(response.payload))
            finally:
                if then:
                    self._asked_at, self._requests.postponed = self._now, None
                    self._requests.handle(then, self._now)

        self._rpc.call("config.get", None, heard)

    def _has_queues(self, response: Message) -> None:
        """Only Flux's own job manager takes its queues from the configuration."""
        if response.aux != errno.ENOSYS:
            self._requests.check_queue = self._check_queue

    def _check_queue(self, name: str, request: Message) -> None:
        if refusal := queue_refusal(self._site.configuration, name):
            if self._asked_at <= self._now <= self._asked_at + _FRESH:
                raise Refused(refusal)
            self.ask_for_configuration(then=request)  # the queue may be new
            raise Postpone

    def _heard_housekeeping(self, response: Message) -> None:
        housekeeping = None if response.aux else _read_stats(response.payload).housekeeping
        if housekeeping and self.core:
            ending = {job for job in map(parse_job_id, housekeeping.running) if job in self.core.running}
            for job in sorted(ending - self._ending):
                self._tell(events.Ending(job))
            self._ending = ending

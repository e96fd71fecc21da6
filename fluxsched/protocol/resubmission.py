"""Flux cannot requeue, so a job that hibernates there is submitted again, and so is what waits for it.

Flux takes a job only with its user's signature, and the scheduler can sign only as the instance's owner.
Other users' waiting dependents are cancelled, since they would start on half-done work. All of this is done
before the job gets its signal, and Flux stores it, so the scheduler may stop at any time afterwards.
"""

import base64
import os
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import structlog
from msgspec import Raw, Struct

from fluxsched.formats.errors import FormatError
from fluxsched.formats.job_id import format_f58, parse_job_id
from fluxsched.protocol.message import Message, shown
from fluxsched.protocol.payloads import RaiseRequest
from fluxsched.protocol.rpc import Rpc

Jobspec = dict[str, Any]
_Calls = Generator[list[tuple[str, Any]], list[Message], Any]  # it yields requests, and is sent the responses

# How Flux describes an open dependency, and the scheme that makes it.
_SCHEMES = {
    "after-start": "afterstart",
    "after-finish": "afterany",
    "after-success": "afterok",
    "after-failure": "afternotok",
    "after-except": "afterexcept",
}
_MARK = "fluxsched_resumes"  # under attributes.user: the job that this one goes on from
_MOST_REMEMBERED = 100_000
_FATAL = 0

log = structlog.get_logger()


class _Listed(Struct):
    id: int
    userid: int = -1
    urgency: int = 16
    queue: str | None = None
    dependencies: list[str] = []

    @property
    def awaits(self) -> list[tuple[str, int]]:
        parts = (each.partition("=") for each in self.dependencies)
        return [(_SCHEMES[kind], parse_job_id(job)) for kind, _, job in parts if kind in _SCHEMES]


class _Answer(Struct):
    """Of any of the requests that are made here."""

    id: int | None = None
    J: str = ""
    job: _Listed | None = None
    jobs: list[_Listed] = []


def _read(response: Message) -> _Answer:
    if response.aux:
        log.warning("the job manager refused a request", topic=response.topic, why=response.error_text)
        return _Answer()
    return msgspec.json.decode(response.payload or b"{}", type=_Answer)


def _signed(jobspec: Jobspec) -> str:
    """RFC 39, with the mechanism `none`."""
    header = f"version\0i1\0userid\0i{os.getuid()}\0mechanism\0snone\0".encode()
    return ".".join(
        [*(base64.b64encode(part).decode() for part in (header, msgspec.json.encode(jobspec))), "none"]
    )


def _unsigned(signed: str) -> Jobspec:
    return msgspec.json.decode(base64.b64decode(signed.split(".")[1]).rstrip(b"\0"), type=Jobspec)


def _table(jobspec: Jobspec, *path: str) -> dict[str, Any]:
    for key in ("attributes", *path):
        jobspec = jobspec.setdefault(key, {})
    return jobspec


def _submission(job: _Listed, jobspec: Jobspec) -> tuple[str, Any]:
    if job.queue:  # `flux update` may have moved it
        _table(jobspec, "system")["queue"] = job.queue
    return "job-ingest.submit", {"J": _signed(jobspec), "urgency": job.urgency, "flags": 0}


def _resuming(jobspec: Jobspec, old: int, remaining: float | None) -> Jobspec:
    system = _table(jobspec, "system")
    system["dependencies"] = [{"scheme": "afterany", "value": str(old)}]
    _table(jobspec, "system", "environment")["FLUXSCHED_RESUMING"] = "1"
    _table(jobspec, "user")[_MARK] = str(old)
    if remaining is not None:
        system["duration"] = max(remaining, 1.0)
    if output := system.get("shell", {}).get("options", {}).get("output"):
        output["mode"] = "append"
    return jobspec


def _redirected(jobspec: Jobspec, job: _Listed, moved: dict[int, int]) -> Jobspec:
    system = _table(jobspec, "system")
    others = [each for each in system.get("dependencies", ()) if not each["scheme"].startswith("after")]
    awaited = [{"scheme": scheme, "value": str(moved.get(other, other))} for scheme, other in job.awaits]
    system["dependencies"] = others + awaited
    return jobspec


class Resubmissions:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc
        self.enabled = True  # or else the owner's jobs fare as other users' do
        self._successors: dict[int, int | None] = {}  # of the jobs that have hibernated
        self._line: deque[tuple[_Calls, Callable[[str], None]]] = deque()

    def check(self, jobspec: Raw) -> None:
        """Refuse a job that Flux has let go because one that it depends on hibernated."""
        if not self._successors or b"dependencies" not in (text := bytes(jobspec)):
            return
        spec = msgspec.json.decode(text)
        resumes = (spec["attributes"].get("user") or {}).get(_MARK)
        for each in _table(spec, "system").get("dependencies", ()):
            if each["scheme"] in ("afterok", "afterany", "afternotok") and each["value"] != resumes:
                job = None
                with suppress(FormatError):
                    job = parse_job_id(each["value"])
                if job is not None and job in self._successors:
                    raise FormatError(self._half_done(job))

    def _half_done(self, job: int) -> str:
        successor = self._successors[job]
        remedy = "submit both again" if successor is None else f"depend on {format_f58(successor)}"
        return f"it depends on {format_f58(job)}, which hibernated before it was done: {remedy}"

    def hibernate(self, job: int, remaining: float | None, then: Callable[[str], None]) -> None:
        """`then` is told what becomes of the job. One at a time, since two may have a dependent in common."""
        if len(self._successors) >= _MOST_REMEMBERED:
            del self._successors[next(iter(self._successors))]
        self._successors[job] = None
        self._line.append((self._move(job, remaining), then))
        if len(self._line) == 1:
            self._advance(None)

    def _advance(self, responses: list[Message] | None) -> None:
        while self._line:
            calls, then = self._line[0]
            try:
                requests = next(calls) if responses is None else calls.send(responses)
            except StopIteration as done:
                successor = done.value
            except (ValueError, LookupError, TypeError, AttributeError) as fault:  # users write jobspecs
                log.warning("cannot submit a hibernated job again", why=repr(fault))
                successor = None
            else:
                if requests:
                    return self._call_all(requests)
                responses = []
                continue
            self._line.popleft()
            responses = None
            then(
                "Flux cannot requeue it: submit it again"
                if successor is None
                else f"it goes on as {format_f58(successor)}"
            )

    def _call_all(self, requests: list[tuple[str, Any]]) -> None:
        responses: dict[int, Message] = {}

        def heard(at: int, response: Message) -> None:
            responses[at] = response
            if len(responses) == len(requests):
                self._advance([responses[each] for each in range(len(requests))])

        for at, (topic, payload) in enumerate(requests):
            self._rpc.call(topic, payload, partial(heard, at))

    def _move(self, old: int, remaining: float | None) -> _Calls:
        attrs = ["userid", "urgency", "queue", "dependencies"]
        itself, waiting = map(_read, (yield [
            ("job-list.list-id", {"id": old, "attrs": attrs}),
            ("job-list.list", {"max_entries": 0, "attrs": attrs, "constraint": {"states": ["depend"]}}),
        ]))  # fmt: skip
        affected, dependents = {old}, []
        for job in sorted(waiting.jobs, key=lambda job: job.id):  # a job depends only on earlier ones
            if any(other in affected for _, other in job.awaits):
                affected.add(job.id)
                dependents.append(job)
        own = [job for job in (itself.job, *dependents) if job and job.userid == os.getuid() and self.enabled]
        found = yield [("job-info.lookup", {"id": job.id, "keys": ["J"], "flags": 0}) for job in own]
        jobspecs = {
            job.id: _unsigned(signed)
            for job, each in zip(own, found, strict=True)
            if (signed := _read(each).J)
        }

        # A scheduler that stopped half-way may have left a successor.
        successor = next(
            (job for job, spec in jobspecs.items() if _table(spec, "user").get(_MARK) == str(old)), None
        )
        if successor is None and itself.job and old in jobspecs:
            (answer,) = yield [_submission(itself.job, _resuming(jobspecs[old], old, remaining))]
            successor = _read(answer).id
        self._successors[old] = successor
        moved = {} if successor is None else {old: successor, successor: successor}
        left = [job for job in dependents if job.id in jobspecs and job.id != successor]
        while ready := [
            job for job in left if all(each in moved or each not in affected for _, each in job.awaits)
        ]:
            answers = yield [_submission(job, _redirected(jobspecs.pop(job.id), job, moved)) for job in ready]
            moved |= {
                job.id: new for job, each in zip(ready, answers, strict=True) if (new := _read(each).id)
            }
            left = [job for job in left if job.id in jobspecs]

        def note(job: int) -> str:
            if job not in moved:
                return self._half_done(old)
            return (
                f"{format_f58(old)}, which it waits for, hibernates: it goes on as {format_f58(moved[job])}"
            )

        # The last first, or one's end would let the next go.
        doomed = [job.id for job in reversed(dependents) if job.id != successor]
        yield [
            ("job-manager.raise", RaiseRequest(job, _FATAL, "dependency", shown(note(job)))) for job in doomed
        ]
        return successor

"""Asks the broker what there is to record, until it is told to stop. It waits for a Flux that restarts."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Any

from msgspec import Struct

from fluxsched.fluxion import survey
from fluxsched.fluxion.broker import Broker, Refusal, open_broker
from fluxsched.fluxion.tables import QMANAGER, table
from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.job_id import parse_job_id
from fluxsched.protocol.decoding import reader
from fluxsched.protocol.link import LinkLost
from fluxsched.shadow import entries
from fluxsched.shadow.jobs import EVENTS, JobWatcher
from fluxsched.shadow.nodes import NodeWatcher, Status
from fluxsched.shadow.record import Record

_POLL = 1.0  # seconds; Flux has no events for stopped queues, housekeeping or its configuration
_POLLS_FOR_CONFIGURATION = 60
_LAST_PATIENCE = 5.0


class _NodeEvents(Struct):
    events: list[survey.JobEvent]


class _QueueNames(Struct):
    queues: list[str]


class _QueueStatus(Struct):
    start: bool


_read_job = reader(survey.ActiveJob)
_read_nodes = reader(_NodeEvents)


async def watch(uri: str, path: Path, say: Callable[[str], None]) -> None:
    """Returns at SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    broker: Broker | None = await open_broker(uri)
    with closing(Record(path, time.time())) as record:
        has_begun = False
        while broker:
            record.read_back()
            connection = _Connection(broker, record, say)
            try:
                await connection.run(stop)
            except (LinkLost, Refusal) as fault:
                if not (has_begun or connection.is_watching):
                    raise FluxschedError(f"cannot watch this instance: {fault}") from None
                if connection.is_watching:
                    say(f"waiting for Flux to come back ({fault})")
            finally:
                broker.close()
                if connection.is_watching:
                    record.add(entries.Leave(time.time()))
            record.flush()
            has_begun, broker = True, await _open_again(uri, stop)


async def _open_again(uri: str, stop: asyncio.Event) -> Broker | None:
    while not await _is_set_within(stop, _POLL):
        with suppress(FluxschedError, LinkLost):
            return await open_broker(uri)
    return None


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


class _Connection:
    def __init__(self, broker: Broker, record: Record, say: Callable[[str], None]) -> None:
        self._broker, self._record, self._say = broker, record, say
        self.is_watching = False

    async def run(self, stop: asyncio.Event) -> None:
        work = (self._follow_jobs(), self._follow_nodes(), self._keep_polling(), stop.wait())
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            if not stop.is_set():
                raise LinkLost("Flux has ended its journal")
            with suppress(TimeoutError):  # the answers come after every event that is already on its way
                await asyncio.wait_for(asyncio.gather(self._poll(), self._describe()), _LAST_PATIENCE)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _follow_jobs(self) -> None:
        """After a gap it also asks for the jobs that have ended, of which Flux keeps the events."""
        record, jobs = self._record, JobWatcher(self._record)
        wanted = {"full": not record.is_new, "allow": dict.fromkeys(EVENTS, 1)}
        async for response in self._broker.stream("job-manager.events-journal", wanted):
            job = _read_job(response.payload)
            if self.is_watching:
                jobs.follow(job)
            elif job.id >= 0:
                jobs.catch_up(job)
            else:
                self.is_watching = True
                jobs.caught_up()
                record.add(entries.Watch(time.time()))
                record.flush()
                self._say("watching" if record.is_new else "watching again, and caught up")

    async def _follow_nodes(self) -> None:
        nodes = NodeWatcher(self._record)
        await self._describe()
        async for response in self._broker.stream("resource.journal", {}):
            if events := _read_nodes(response.payload).events:
                nodes.follow(events)
            else:
                nodes.settle(await self._broker.get(Status, "resource.status"), time.time())

    async def _describe(self) -> None:
        inventory = await survey.read_inventory(self._broker)
        self._record.add_state(entries.Machine(time.time(), inventory.to_r()))

    async def _keep_polling(self) -> None:
        for turn in count():
            if not turn % _POLLS_FOR_CONFIGURATION:
                tables = await survey.read_configuration(self._broker)
                if QMANAGER not in tables and await survey.runs_fluxion(self._broker):
                    tables[QMANAGER] = {"queue-policy": "fcfs"}  # its default
                self._record.add_state(entries.Configuration(time.time(), tables))
            await self._poll()
            self._record.flush()
            await asyncio.sleep(_POLL)

    async def _poll(self) -> None:
        broker, record = self._broker, self._record
        stopped = []
        for name in (await broker.get(_QueueNames, "job-manager.queue-list", {})).queues or [""]:
            with suppress(Refusal):  # it has just been removed
                asked = {"name": name} if name else {}
                if not (await broker.get(_QueueStatus, "job-manager.queue-status", asked)).start:
                    stopped.append(name)
        record.add_state(entries.Queues(time.time(), stopped))
        running = table(await broker.get(dict[str, Any], "job-manager.stats-get"), "housekeeping", "running")
        held = {parse_job_id(name): each["allocated"] for name, each in running.items()}
        for job_id, ranks in (dict.fromkeys(record.in_housekeeping, "") | held).items():
            if record.in_housekeeping.get(job_id) != ranks:
                record.add(entries.Housekeeping(time.time(), job_id, ranks))
        record.in_housekeeping = held

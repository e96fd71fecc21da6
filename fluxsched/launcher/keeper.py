"""A process that executes one batch job after another, and leaves when none comes."""

import asyncio
import os
import select
import signal
from collections.abc import Coroutine
from contextlib import suppress
from itertools import count
from math import inf

import msgspec
from setproctitle import setproctitle

from fluxsched.api.client.async_client import AsyncClient
from fluxsched.api.client.channel import Channel
from fluxsched.api.client.launchers import Post, summon
from fluxsched.api.schema import messages as api
from fluxsched.api.schema.batch_messages import REPORT, TAKE, Report, Take, Taken
from fluxsched.api.schema.messages import Event, Job
from fluxsched.api.schema.rpc import ApiError, Unreachable, decoder
from fluxsched.formats.errors import FluxschedError
from fluxsched.launcher.attempt import Attempt, read_program
from fluxsched.launcher.remains import keeper_name, write_receipt
from fluxsched.runner import processes
from fluxsched.runner.order import FAILED
from fluxsched.runner.supervisor import ENDING_SIGNALS

_IDLE = 1.0  # seconds that it waits for another job
_PAUSE = 0.2  # between tries to reach a daemon that is away

_decode_taken = decoder(Taken)


def client_for(post: Post) -> AsyncClient:
    client = AsyncClient(post.address, key=post.key, server_key=post.server_key, insecure=post.insecure)
    client._owner = post.owner
    return client


class Keeper:
    def __init__(self, post: Post, launcher: int) -> None:
        """`launcher` is a pipe that closes when the launcher ends, after a byte if it was meant to."""
        self._post, self._launcher = post, launcher
        self._name = keeper_name(os.getpid())
        self._client = client_for(post)
        self._listening: Channel | None = None
        self._stirred = asyncio.Event()
        self._job: Job | None = None  # the last that it has heard of
        self._attempt: Attempt | None = None
        self._errand: asyncio.Task[None] | None = None
        self._leaving = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        processes.adopt_orphans()
        loop.add_signal_handler(signal.SIGCHLD, self._stirred.set)
        for signum in ENDING_SIGNALS:
            loop.add_signal_handler(signum, self._interrupt, signum)
        loop.add_reader(self._launcher, self._launcher_ended)
        report = None
        for number in count():
            setproctitle("fluxsched: idle keeper")
            taken = await self._exchange(report, claim := f"{self._name}/{number}")
            if not taken or taken.id is None:
                return
            setproctitle(f"fluxsched: job {taken.id}")
            report = await self._execute(taken, claim)

    def _interrupt(self, signum: int) -> None:
        self._leaving = True
        if self._attempt:
            self._attempt.supervisor.pass_on(signum, from_terminal=False)
            self._stirred.set()

    def _launcher_ended(self) -> None:
        asyncio.get_running_loop().remove_reader(self._launcher)
        poll = select.poll()
        poll.register(self._launcher)
        if not self._leaving and not poll.poll(0)[0][1] & select.POLLIN:
            self._replace_launcher(patience=0.2)  # its lock may go a moment after its pipe
        self._leaving = True

    def _replace_launcher(self, patience: float = 0.0) -> None:
        with suppress(FluxschedError, OSError), processes.not_adopting():  # or it would count as the job's
            if not self._post.is_gone:
                summon(self._post, patience)

    async def _channel(self) -> Channel:
        if (channel := await self._client._channel()) is not self._listening:
            self._listening = channel
            channel.listeners.append(self._hear)
        return channel

    def _hear(self, event: Event | Unreachable) -> None:
        if not isinstance(event, Unreachable):
            self._job = event.job
        self._stirred.set()

    async def _exchange(self, report: Report | None, claim: str) -> Taken | None:
        """Report one job and claim the next, so that both share a commit."""
        host = self._post.host
        while True:
            calls = []
            try:
                channel = await self._channel()
                calls = [channel.call(REPORT.name, report)] if report else []
                calls.append(channel.call(TAKE.name, Take(host, claim, 0 if self._leaving else _IDLE)))
                return _decode_taken((await asyncio.gather(*calls))[-1])
            except (Unreachable, ApiError):  # either may have taken effect
                if calls and calls[0].done() and not calls[0].exception():
                    report = None
                reports = [each for each in (report, Report(host, claim, started=False)) if each]
            try:
                write_receipt(self._post.folder, self._name, reports)
            except FileNotFoundError:  # the state directory has been deleted
                return None
            except OSError:
                await asyncio.sleep(5 * _PAUSE)
            else:
                if report and not self._leaving:
                    self._replace_launcher()  # somebody must pass it on
                return None

    async def _execute(self, taken: Taken, claim: str) -> Report:
        job, host = self._job, self._post.host
        if not job or job.id != taken.id or job.state != "running" or job.notice:
            return Report(host, claim, started=False)
        try:
            program = read_program(bytes(taken.program))
        except msgspec.DecodeError:
            return Report(host, claim, api.Exit(FAILED, note="the daemon's store has lost its command"))
        self._attempt = attempt = Attempt(job, program, claim, self._confirm)
        try:
            while True:
                self._stirred.clear()
                if (seconds := attempt.step(self._job or job)) is None:
                    return attempt.close(host)
                if not self._errand and self._listening and self._listening.lost:
                    self._start_errand(self._reattach(claim))
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if seconds == inf else seconds):
                        await self._stirred.wait()
        finally:
            self._attempt = None
            if self._errand:
                self._errand.cancel()
            processes.kill_all()

    def _start_errand(self, work: Coroutine[object, object, None]) -> None:
        """In the background, since the daemon may be away."""

        def done(_: object) -> None:
            self._errand = None
            self._stirred.set()

        self._errand = asyncio.create_task(work)
        self._errand.add_done_callback(done)

    async def _reattach(self, claim: str) -> None:
        while True:
            with suppress(Unreachable, ApiError):
                taken = _decode_taken(
                    await (await self._channel()).call(TAKE.name, Take(self._post.host, claim))
                )
                if taken.id is None and self._attempt:  # its resources may be another's already
                    self._attempt.supervisor.abort()
                return
            await asyncio.sleep(_PAUSE)

    def _confirm(self, job: Job) -> None:
        async def confirm(channel: Channel) -> None:
            try:
                await channel.call(api.CONFIRM.name, api.Confirm(job.id, job.step))
            except FluxschedError:  # the next step tries again
                await asyncio.sleep(_PAUSE)

        if not self._errand and self._listening and not self._listening.lost:
            self._start_errand(confirm(self._listening))

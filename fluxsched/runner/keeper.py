"""The process that holds the lease, from the submit until the command's last process has gone."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf

from fluxsched.api.client.async_client import AsyncClient
from fluxsched.api.client.lease import AsyncLease, LeaseEvent
from fluxsched.api.schema.messages import Execution, Job
from fluxsched.formats.errors import FluxschedError
from fluxsched.runner.command import start_command
from fluxsched.runner.order import SIGNALLED, Order
from fluxsched.runner.processes import die_with_parent, kill_all
from fluxsched.runner.supervisor import ENDING_SIGNALS, Supervisor

FROM_TERMINAL = 0x80  # the front writes each signal as one byte, with this flag

_RELEASE_PATIENCE, _HURRIED_PATIENCE = 60.0, 2.0


class Keeper:
    def __init__(self, order: Order, front: int, group: int, signals: int, mask: Iterable[int]) -> None:
        """`signals` is a pipe from the front. The command gets the process group `group` and this mask."""
        self._order, self._signals = order, signals
        self._group, self._mask = group, mask
        self._supervisor = Supervisor(order, front, self._start, self._confirm)
        self._stirred = asyncio.Event()
        self._interrupted: asyncio.Future[int]
        self._lease: AsyncLease
        self._confirming: dict[int, asyncio.Task[None]] = {}

    async def run(self, on_submitted: Callable[[int], None]) -> int:
        loop, order = asyncio.get_running_loop(), self._order
        self._interrupted = loop.create_future()
        loop.add_reader(self._signals, self._read_signals)
        loop.add_signal_handler(signal.SIGCHLD, self._stirred.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        async with AsyncClient(order.address, patience=inf, **order.security) as client:
            submitting = asyncio.create_task(self._submit(client))
            await asyncio.wait((submitting, self._interrupted), return_when=asyncio.FIRST_COMPLETED)
            if not submitting.done():
                submitting.cancel()
                return SIGNALLED + self._interrupted.result()
            self._lease, failed = submitting.result(), True
            try:
                on_submitted(self._lease.id)
                code = await self._follow()
                failed = code != 0
                return code
            finally:
                kill_all()
                await self._release(failed)

    async def _submit(self, client: AsyncClient) -> AsyncLease:
        order = self._order
        return await client.lease(
            order.jobspec_for(await client.find_host(order.host)),
            priority=order.priority,
            end_together=order.end_together,
            hibernate_at_limit=order.hibernate_at_limit,
            executes=Execution(order.log_pattern.encode(errors="replace").decode()),
        )

    def _start(self) -> int:
        def prepare() -> None:
            die_with_parent()
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        return start_command(
            self._lease.job, self._order.command, os.environ, self._order.warn,
            close_fds=False, process_group=self._group, preexec_fn=prepare,
        )  # fmt: skip

    def _read_signals(self) -> None:
        if not (written := os.read(self._signals, 256)):  # the front was killed
            asyncio.get_running_loop().remove_reader(self._signals)
            self._supervisor.abort()
            self._interrupt(signal.SIGKILL)
        for byte in written:
            self._supervisor.pass_on(signum := byte & ~FROM_TERMINAL, bool(byte & FROM_TERMINAL))
            if signum in ENDING_SIGNALS:
                self._interrupt(signum)
        self._stirred.set()

    def _interrupt(self, signum: int) -> None:
        if not self._interrupted.done():
            self._interrupted.set_result(signum)

    async def _follow(self) -> int:
        listening = asyncio.create_task(self._listen())
        listening.add_done_callback(lambda _: self._stirred.set())
        try:
            while True:
                self._stirred.clear()
                if listening.done():
                    listening.result()
                seconds = self._supervisor.step(self._lease.job)
                if self._supervisor.exit_code is not None:
                    return self._supervisor.exit_code
                if self._lease.job.state == "pending":  # a new reason for waiting is not an event
                    seconds = min(seconds, 0.5)
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if seconds == inf else seconds):
                        await self._stirred.wait()
        finally:
            listening.cancel()

    async def _listen(self) -> None:
        while (event := await self._lease.next_event()) and event.kind != "ended":
            self._stirred.set()

    def _confirm(self, job: Job) -> None:
        """In the background, since the daemon may be away."""

        async def confirm() -> None:
            with suppress(FluxschedError):  # the record shows what comes of it
                await self._lease.confirm(LeaseEvent("pause", job))
            self._stirred.set()

        if job.step not in self._confirming:
            self._confirming[job.step] = asyncio.create_task(confirm())

    async def _release(self, failed: bool) -> None:
        releasing = asyncio.create_task(self._lease.release(failed, self._supervisor.exit))
        await asyncio.wait([releasing], timeout=_HURRIED_PATIENCE)
        if not releasing.done() and not self._interrupted.done():
            self._order.inform(f"waiting for the daemon, to free job {self._lease.id}")
            await asyncio.wait(
                (releasing, self._interrupted), timeout=_RELEASE_PATIENCE, return_when=asyncio.FIRST_COMPLETED
            )
        if not releasing.done():
            self._order.warn(f"the daemon is away; it will free job {self._lease.id} after it is back")
        else:
            with suppress(FluxschedError):  # it is tied to this connection, and so ends anyway
                releasing.result()

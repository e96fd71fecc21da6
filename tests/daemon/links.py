"""The scripted job manager behind each kind of real socket."""

import asyncio
from contextlib import suppress
from functools import partial

import zmq
import zmq.asyncio

from fluxsched.api.transport.security import load_security
from fluxsched.daemon.links.flux_link import connect_flux
from fluxsched.daemon.links.zmq_link import connect_manager
from fluxsched.protocol.framing import FrameReader, frame
from fluxsched.protocol.message import from_parts, to_parts
from tests.protocol.scripted import GRANT, Manager


class _Listening(Manager):
    def __init__(self, broker):
        super().__init__(broker)
        self._faults = []

    def receive(self, message):
        try:
            super().receive(message)
        except Exception as fault:
            self._faults.append(fault)

    async def until(self, condition, seconds=20):
        async with asyncio.timeout(seconds):
            while not (found := condition()) and not self._faults:
                await asyncio.sleep(0.005)
        assert not self._faults
        return found

    async def run(self, *args, **keys):
        job = self.submit(*args, **keys)
        await self.until(lambda: job.verdict is not None)
        assert job.verdict == GRANT, job
        return job

    async def waiting(self, *args, **keys):
        """A job that has been told why it waits."""
        job = self.submit(*args, **keys)
        await self.until(lambda: job.annotations or job.verdict is not None)
        assert job.verdict is None, job
        return job


class Broker(_Listening):
    def __init__(self, folder):
        super().__init__(broker=True)
        self.path = folder / "local"
        self.arguments = ["--flux", f"local://{self.path}"]
        self.connect = partial(connect_flux, self.arguments[1])
        self.greeting, self.writer = b"\0", None

    async def listen(self):
        self._server = await asyncio.start_unix_server(self._accepted, self.path)

    async def _accepted(self, reader, writer):
        self.writer, frames = writer, FrameReader()
        writer.write(self.greeting)
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                for parts in frames.feed(data):
                    self.receive(from_parts(parts))
        writer.close()

    def send(self, message):
        self.writer.write(frame([message]))

    def send_garbage(self):
        self.writer.write(frame([self.stream])[:4] + (3).to_bytes(4) + b"\x09ab")

    async def close(self):
        self.ready = False
        self._server.close()
        if self.writer:
            self.writer.close()
        await asyncio.sleep(0)


class Router(_Listening):
    def __init__(self, folder):
        super().__init__(broker=False)
        self.arguments = ["--connect", f"ipc://{folder}/manager"]
        self.connect = partial(connect_manager, self.arguments[1], load_security(None, None, {}, False))

    async def listen(self):
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.sndhwm = 0
        self._socket.bind(self.arguments[1])
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        while True:
            self._peer, *parts = await self._socket.recv_multipart()
            self.receive(from_parts(parts))

    def send(self, message):
        self._socket.send_multipart([self._peer, *to_parts(message)])

    def send_garbage(self):
        self._socket.send_multipart([self._peer, b"not", b"a message"])

    async def close(self):
        self.ready = False
        self._reading.cancel()
        self._context.destroy(linger=0)

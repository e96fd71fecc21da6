"""Serves the metrics over HTTP from the daemon's own loop, so that a scrape never sees half of a change.

Metrics never stop the daemon: a port that cannot be had is only logged.
"""

import asyncio
import json
import re
import time
from contextlib import suppress
from http import HTTPStatus
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
from msgspec import Struct

from fluxsched.formats.errors import FormatError, quoted

if TYPE_CHECKING:
    from fluxsched.daemon.metrics.counters import Counters
    from fluxsched.daemon.metrics.metrics import Metrics
    from fluxsched.manager.service import ManagerService

TARGET_FILE = "metrics.json"
MAX_REQUEST = 2**14
MAX_SCRAPERS = 64

_PATIENCE = 10.0
_REST = 9  # times the work of a scrape, so that scrapers get at most a tenth of the loop
_RETRY = 5.0
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63})):([0-9]{1,5})", re.A)
_ACCEPT = re.compile(r"^accept:(.*)\r$", re.I | re.M)

log = structlog.get_logger()


class MetricsSettings(Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True
    listen: str = "127.0.0.1:0"  # port 0 is any free one, so that daemons on one host never clash

    @property
    def address(self) -> tuple[str, int]:
        if not (found := _ADDRESS.fullmatch(self.listen)) or int(found[3]) >= 2**16:
            raise FormatError(f"metrics.listen is HOST:PORT, as in 127.0.0.1:9411, not {quoted(self.listen)}")
        return found[1] or found[2], int(found[3])


class MetricsPort:
    def __init__(
        self,
        settings: MetricsSettings,
        state_dir: Path,
        counters: "Counters",
        manager: "ManagerService | None",
    ) -> None:
        self._settings, self._target = settings, state_dir / TARGET_FILE
        self._counters, self._manager = counters, manager
        self._metrics: Metrics | None = None
        self._changed = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()
        self._scrapers = 0
        self._complaint = ""

    def configure(self, settings: MetricsSettings) -> None:
        if settings != self._settings:
            self._settings = settings
            self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            self._withdraw()
            wanted = self._settings.enabled
            server = await self._listen() if wanted else None
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY if wanted and not server else None):
                        await self._changed.wait()
            finally:
                self._withdraw()
                if server:
                    server.close()

    async def _listen(self) -> asyncio.Server | None:
        try:
            server = await asyncio.start_server(self._answer, *self._settings.address, limit=MAX_REQUEST)
        except OSError as fault:
            if str(fault) != self._complaint:
                log.error("cannot serve metrics; trying again", listen=self._settings.listen, why=str(fault))
            self._complaint = str(fault)
            return None
        host, port = server.sockets[0].getsockname()[:2]
        self._publish(address := f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        log.info("serving metrics", url=f"http://{address}/metrics")
        self._complaint = ""
        return server

    def _publish(self, address: str) -> None:
        """In the form of Prometheus's file-based service discovery."""
        draft = self._target.with_suffix(".new")
        with suppress(OSError):
            draft.write_text(json.dumps([{"targets": [address]}]) + "\n")
            draft.chmod(0o644)
            draft.replace(self._target)

    def _withdraw(self) -> None:
        with suppress(OSError):
            self._target.unlink()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._scrapers += 1
        # A cancel is the daemon's stop, which Python 3.11's streams would log as a fault.
        with suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            try:
                if self._scrapers <= MAX_SCRAPERS:
                    async with asyncio.timeout(_PATIENCE):
                        writer.write(
                            await self._respond((await reader.readuntil(b"\r\n\r\n")).decode("latin-1"))
                        )
                        writer.close()
                        await writer.wait_closed()
            finally:
                self._scrapers -= 1
                writer.transport.abort()

    async def _respond(self, request: str) -> bytes:
        method, _, rest = request.partition(" ")
        status, body, content_type = HTTPStatus.OK, b"GET /metrics\n", "text/plain"
        if method not in ("GET", "HEAD"):
            status = HTTPStatus.NOT_IMPLEMENTED
        elif re.split("[ ?]", rest, maxsplit=1)[0] not in ("/", "/metrics"):
            status = HTTPStatus.NOT_FOUND
        else:
            body, content_type = await self._scrape(",".join(_ACCEPT.findall(request)))
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {content_type}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode("latin-1") + (b"" if method == "HEAD" else body)

    async def _scrape(self, accept: str) -> tuple[bytes, str]:
        async with self._one_at_a_time:
            if self._metrics is None:  # the import would stall the loop
                module = await asyncio.to_thread(import_module, "fluxsched.daemon.metrics.metrics")
                self._metrics = module.Metrics(self._counters, self._manager)
            began = time.perf_counter()
            page = self._metrics.render(accept)
            await asyncio.sleep(_REST * (time.perf_counter() - began))
            return page

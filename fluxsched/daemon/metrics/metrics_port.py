"""Opens and moves the metrics' port. One that cannot be had is only logged, and never stops the daemon."""

import asyncio
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
from msgspec import Struct

from fluxsched.formats.errors import FormatError, quoted

if TYPE_CHECKING:
    from socketserver import TCPServer

    from fluxsched.daemon.metrics.counters import Counters
    from fluxsched.manager.service import ManagerService

TARGET_FILE = "metrics.json"

_RETRY = 5.0
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63})):([0-9]{1,5})", re.A)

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
        self._changed = asyncio.Event()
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
                await asyncio.to_thread(server.shutdown)
                server.server_close()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> "TCPServer":
        from fluxsched.daemon.metrics.metrics import Metrics, serve

        return serve(Metrics(self._counters, self._manager, loop), *self._settings.address)

    async def _listen(self) -> "TCPServer | None":
        try:  # on a thread, since the import and the host's name would stall the loop
            server = await asyncio.to_thread(self._serve, asyncio.get_running_loop())
        except OSError as fault:
            if str(fault) != self._complaint:
                log.error("cannot serve metrics; trying again", listen=self._settings.listen, why=str(fault))
            self._complaint = str(fault)
            return None
        host, port = server.socket.getsockname()[:2]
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

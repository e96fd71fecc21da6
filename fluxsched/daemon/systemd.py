"""Tells systemd how the daemon is, as in sd_notify(3). Without NOTIFY_SOCKET it does nothing."""

import asyncio
import os
import socket
import time

import structlog

_FEEDS_A_PERIOD = 4

log = structlog.get_logger()


class Systemd:
    def __init__(self) -> None:
        """Takes its variables out of the environment, so that no child speaks for the daemon."""
        address = os.environ.pop("NOTIFY_SOCKET", "")
        period, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = address and period.isdecimal() and pid in ("", str(os.getpid()))
        self.watchdog_period = int(period) / 1e6 if watched else 0.0
        self._ready = self._complained = False

    def ready(self, status: str) -> None:
        self._ready = True
        self._notify("READY=1", f"STATUS={' '.join(status.split())}")

    def reloading(self) -> None:
        if self._ready:
            self._notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def reloaded(self, status: str) -> None:
        if self._ready:  # a reload during the start must not end the start
            self.ready(status)

    def stopping(self) -> None:
        self._notify("STOPPING=1")

    async def feed_watchdog(self) -> None:
        """On the daemon's own loop, so that a stuck loop starves it."""
        while True:
            self._notify("WATCHDOG=1")
            await asyncio.sleep(self.watchdog_period / _FEEDS_A_PERIOD)

    def _notify(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto("\n".join(lines).encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
        except OSError as fault:
            if not self._complained:
                log.warning("cannot notify systemd", why=str(fault))
            self._complained = True

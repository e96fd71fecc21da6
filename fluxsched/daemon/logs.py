"""Logging: coloured on a terminal, and otherwise one JSON object a line."""

import logging
import sys
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any, Literal

import structlog
from msgspec import Struct


class LogSettings(Struct, frozen=True, forbid_unknown_fields=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "text", "json"] = "auto"


class _Stderr:
    """A log that cannot be written, as on a full disk, must not stop the daemon."""

    def _write(self, line: str) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = _write


def _escape(_logger: object, _level: str, entry: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """Users' text must not reach a terminal as escape codes or as further lines."""
    for key, value in entry.items():
        if isinstance(value, str) and not value.isprintable() and key != "exception":
            entry[key] = repr(value)[1:-1]
    return entry


def configure_logs(settings: LogSettings) -> None:
    terminal = sys.stderr is not None and sys.stderr.isatty()
    renderers: list[Any] = [structlog.processors.JSONRenderer()]
    if settings.format == "text" or (settings.format == "auto" and terminal):
        plain = structlog.dev.plain_traceback
        renderers = [_escape, structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=plain)]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, settings.level.upper())),
        logger_factory=lambda *_: _Stderr(),
    )

"""Errors that are the user's to fix. Their text is one line that names the cause."""

from fluxsched.formats.invisible import character_name, first_invisible


class FluxschedError(Exception):
    """Shown to the user as it is, without a traceback."""

    exit_code = 1


class FormatError(FluxschedError, ValueError):
    """Input that does not follow its format, or is past a stated limit."""


def quoted(value: object, limit: int = 60) -> str:
    """A user's value for an error message: escaped, and cut where it is long."""
    text = repr(value[: limit + 1] if isinstance(value, str | bytes) else value)
    text = text if len(text) <= limit else text[:limit] + "..."
    hidden = first_invisible(value[:limit]) if isinstance(value, str) and not value.isascii() else None
    return f"{text} with {character_name(hidden)}" if hidden else text


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"

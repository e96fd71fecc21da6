"""JSON documents that hold a list of jobs, also several of them in a row."""

import json
import re
from collections.abc import Callable
from typing import Any

from fluxsched.formats.errors import FormatError

_SPACE = re.compile(r"\s*")


def take_objects(text: str, position: int, take: Callable[[dict[str, Any]], Any]) -> None:
    """Call `take` with each object from `position` on, innermost first. Only what it returns is kept."""
    decoder = json.JSONDecoder(object_hook=take)
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            position = decoder.raw_decode(text, space.end())[1]
    except json.JSONDecodeError as fault:
        raise FormatError(f"line {fault.lineno}, column {fault.colno}: bad JSON: {fault.msg}") from None
    except FormatError:
        raise
    except (RecursionError, ValueError):
        raise FormatError("the JSON is nested too deeply, or has a number that is too long") from None

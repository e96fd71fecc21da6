"""Reads YAML that may be hostile. Its size with every alias written out is measured before it is built."""

import re
from contextlib import suppress
from typing import Any

import msgspec
import yaml

from fluxsched.formats.errors import FormatError
from fluxsched.formats.invisible import invisible_cause

MAX_TEXT = 2**23
MAX_DEPTH = 64
MAX_VALUES = 300_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_CHARACTERS_A_VALUE = 64
_LONG_NUMBER = re.compile(r"[-+]?[0-9_:.]{256}")  # base 60 takes quadratic time


def parse_documents(text: str) -> list[Any]:
    """The documents that are not empty, as JSON would hold them. JSON itself is taken too."""
    try:
        with suppress(msgspec.DecodeError):  # YAML does not allow the tabs that JSON does
            return [_plain(msgspec.json.decode(text), 0)]
        _measure(text)
        return [_plain(each, 0) for each in yaml.load_all(text, _Loader) if each is not None]
    except FormatError:
        raise
    except yaml.MarkedYAMLError as fault:
        line = f" on line {fault.problem_mark.line + 1}" if fault.problem_mark else ""
        raise FormatError(f"bad YAML{line}: {fault.problem}{invisible_cause(fault, text)}") from None
    except RecursionError:
        raise FormatError(_TOO_DEEP) from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as fault:
        # PyYAML lets these escape for a value that does not suit its tag, such as `!!int x`.
        said = " ".join(str(fault).split())[:200]
        raise FormatError(f"bad YAML: {said}{invisible_cause(fault, text)}") from None


def _measure(text: str) -> None:
    sizes: dict[str | None, int] = {}  # of anchors
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            if (event.tag or not event.style) and _LONG_NUMBER.match(event.value):
                raise FormatError("it has a number of more than 255 digits")
            sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_A_VALUE
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise FormatError("it has an alias inside its own anchor")
            total += sizes.get(event.anchor, 1)
        _check_depth(len(opened))
        if total > MAX_VALUES:
            raise FormatError(f"it has more than {MAX_VALUES:,} values, counting those that aliases repeat")


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FormatError(_TOO_DEEP)


def _plain(value: Any, depth: int) -> Any:
    _check_depth(depth)
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)

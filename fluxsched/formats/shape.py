"""RFC 46 shapes, such as `slot=4/node/[core=8;gpu]`: a jobspec's resources on one line."""

import re
from typing import Any

import msgspec

from fluxsched.formats.count import parse_count
from fluxsched.formats.errors import FormatError, quoted
from fluxsched.formats.scanner import Scanner

_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_BARE = re.compile(r'[^\s\[\]{}=;:,/"]+')
_COUNT = re.compile(r"\[[^\]]*\]|[^\s\[\]{};/]+")
_RESERVED = ("type", "count", "with")


def parse_shape(text: str) -> list[dict[str, Any]]:
    """The `resources` list of a jobspec."""
    parser = _Parser(text, "shape")
    resources = parser.vertices(1)
    parser.expect(r"\Z", "its end (a list goes in [ ], with ; between its items)")
    labels = [slot.get("label") for slot in parser.slots]
    if len(labels) > 1 and (None in labels or len(set(labels)) < len(labels)):
        raise FormatError(
            f"bad shape {quoted(text)}: each of several slots needs its own label, as in slot{{a}}"
        )
    for slot in parser.slots:
        slot.setdefault("label", "default")
    return resources


class _Parser(Scanner):
    def __init__(self, text: str, what: str) -> None:
        super().__init__(text, what)
        self.slots: list[dict[str, Any]] = []

    def vertices(self, depth: int) -> list[dict[str, Any]]:
        self.check_depth(depth)
        if not self.take(r"\["):
            return [self._vertex(depth)]
        found = [self._vertex(depth)]
        while self.take(";"):
            found.append(self._vertex(depth))
        self.expect(r"\]", "; or ]")
        return found

    def _vertex(self, depth: int) -> dict[str, Any]:
        kind = self._string("a type of resource")
        vertex: dict[str, Any] = {"type": kind, "count": self._count() if self.take("=") else 1}
        if self.take("{") and not self.take("}"):
            label = {"label": self._string("the slot's label")} if kind == "slot" else {}
            if not label or self.expect("[,}]", ", or } after the slot's label")[0] == ",":
                items = self._items(depth)
                if repeated := items.keys() & {*_RESERVED, *label}:
                    self.fail(f"{min(repeated)} cannot be a key in the braces")
                vertex |= items
            vertex |= label
        if self.take("/"):
            vertex["with"] = self.vertices(depth + 1)
        if kind == "slot":
            if "with" not in vertex:
                self.fail("expected / and what the slot holds")
            self.slots.append(vertex)
        return vertex

    def _count(self) -> int | str | dict[str, Any]:
        text = self.expect(_COUNT, "a count")[0]
        try:
            count = parse_count(text)
        except FormatError as fault:
            self.fail(f"{fault},")
        if count.listed:
            return text.strip("[]")
        if count.fixed:
            return count.min
        if count.max is None and ":" not in text:
            return {"min": count.min}
        limits = {"min": count.min} | ({} if count.max is None else {"max": count.max})
        return {**limits, "operator": count.operator, "operand": count.operand}

    def _items(self, depth: int) -> dict[str, Any]:
        """Up to and with the closing brace."""
        items = {}
        while True:
            sign = self.take("[+-]")
            key = "exclusive" if self.take(r"x(?=\s*[,:}])") else self._string("a key")
            items[key] = self._value(depth + 1) if not sign and self.take(":") else not sign or sign[0] == "+"
            if self.expect("[,}]", ", or }")[0] == "}":
                return items

    def _value(self, depth: int) -> Any:
        self.check_depth(depth)
        if self.take("{"):
            return {} if self.take("}") else self._items(depth)
        if self.take(r"\["):
            values: list[Any] = []
            while not self.take(r"\]"):
                if values:
                    self.expect(",", ", or ]")
                values.append(self._value(depth + 1))
            return values
        if self.sees('"'):
            return self._string("a value")
        word = self.expect(_BARE, "a value")[0]
        try:
            return msgspec.json.decode(word)
        except (msgspec.DecodeError, UnicodeError):
            return word

    def _string(self, expected: str) -> str:
        if not (match := self.take(_QUOTED)):
            return self.expect(_BARE, expected)[0]
        try:
            return msgspec.json.decode(match[0], type=str)
        except (msgspec.DecodeError, UnicodeError):
            self.fail("expected a JSON string")

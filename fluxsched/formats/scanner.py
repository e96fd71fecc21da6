"""A place in a line of text, for the small languages of the command line."""

import re
from typing import NoReturn

from fluxsched.formats.errors import FormatError, quoted

MAX_LENGTH = 2**17
MAX_DEPTH = 30

_SPACE = re.compile(r"\s*")


class Scanner:
    """Space between tokens is skipped."""

    def __init__(self, text: str, what: str) -> None:
        if len(text) > MAX_LENGTH:
            raise FormatError(f"a {what} has at most {MAX_LENGTH:,} characters")
        self._text, self._what = text, what
        self._at = 0
        self.take(_SPACE)

    def sees(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._at)

    def take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        if match := self.sees(pattern):
            space = _SPACE.match(self._text, match.end())
            self._at = space.end() if space else match.end()
        return match

    def expect(self, pattern: re.Pattern[str] | str, expected: str) -> re.Match[str]:
        return self.take(pattern) or self.fail(f"expected {expected}")

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.fail(f"it is nested more than {MAX_DEPTH} deep")

    def fail(self, reason: str) -> NoReturn:
        raise FormatError(f"bad {self._what} {quoted(self._text)}: {reason} at column {self._at + 1}")

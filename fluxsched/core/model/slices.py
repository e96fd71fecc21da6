"""Work that only reads is a generator that yields after each small slice, so that grants can go first."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
Slices = Generator[None, None, T]
Late = Callable[[], bool]
"""Whether an answer's time has run out. The clock is the caller's."""


def never_late() -> bool:
    return False


def finish(work: Slices[T]) -> T:
    """Do all the slices at once."""
    while True:
        try:
            next(work)
        except StopIteration as done:
            result: T = done.value
            return result


def unless_late(work: Slices[T], late: Late) -> Slices[T | None]:
    """None, if the work had to be given up."""
    with closing(work):
        while not late():
            try:
                next(work)
            except StopIteration as done:
                result: T = done.value
                return result
            yield
    return None

"""Locks: counts of which every node has one, lent to the terms by which pods repel their own kind.

With a lock the scheduler places a gang of such pods in one decision, plans their starts, and preempts for a
port. Each count costs it time, so there are few. A term without one is kept by the node sets.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

LOCK = "hostPort-or-antiAffinity-"

_FEWEST, _MOST = 4, 32


class Locks:
    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.name_of: dict[Hashable, str] = {}
        self._users: Counter[Hashable] = Counter()
        self._free: list[str] = []

    def acquire(self, terms: Iterable[Hashable]) -> tuple[Hashable, ...]:
        """Returns the terms that have a lock."""
        locked = tuple(term for term in terms if term in self.name_of or self._lend(term))
        self._users.update(locked)
        return locked

    def release(self, terms: Iterable[Hashable]) -> None:
        for term in terms:
            self._users[term] -= 1
            if not self._users[term]:
                del self._users[term]
                self._free.append(self.name_of.pop(term))

    def _lend(self, term: Hashable) -> bool:
        if not self._free and (have := len(self.names)) < _MOST:
            more = [f"{LOCK}{number}" for number in range(have, max(_FEWEST, 2 * have))]
            self.names += tuple(more)
            self._free = more[::-1]
        if self._free:
            self.name_of[term] = self._free.pop()
        return term in self.name_of

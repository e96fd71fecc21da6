"""When deciding has to wait: for the queue that ready announced, and for a KVS that is failing."""

_QUIET = 0.25  # seconds without an alloc after which the announced queue is given up on
_SLOWEST_ALLOC = 0.005  # Flux counts held jobs, which never come: a trickle of new ones is not the queue
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.1, 5.0


class Hold:
    def __init__(self) -> None:
        self.until = 0.0
        self._missing = 0
        self._latest = 0.0
        self._back_off = _FIRST_BACK_OFF

    def holds(self, now: float) -> bool:
        """A clock that has been set back does not prolong the wait."""
        if not now < self.until <= now + _LONGEST_BACK_OFF:
            self._missing, self.until = 0, 0.0
        return bool(self.until)

    def announced(self, count: int, now: float) -> None:
        """The queue may come in any order, so none of it starts until all of it is known."""
        if count > 0:
            self._missing = count
            self.until = self._latest = now + _QUIET

    def alloc_came(self, now: float) -> None:
        if self._missing:
            self._missing -= 1
            self._latest += _SLOWEST_ALLOC
            self.until = min(now + _QUIET, self._latest) if self._missing else 0.0

    def commit_failed(self, now: float) -> None:
        self.until = now + self._back_off
        self._back_off = min(2 * self._back_off, _LONGEST_BACK_OFF)

    def commit_succeeded(self) -> None:
        self._back_off = _FIRST_BACK_OFF

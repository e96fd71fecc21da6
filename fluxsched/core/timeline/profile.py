"""How much of one resource is free over time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate, islice
from math import inf


class Profile:
    """A step function: `_free[i]` from `_times[i]` until the next time. The last step lasts for ever."""

    __slots__ = ("_free", "_times")

    def __init__(self, free: int, changes: Iterable[tuple[float, int]]) -> None:
        steps: dict[float, int] = {-inf: free}
        for time, change in changes:
            steps[time] = steps.get(time, 0) + change
        self._times = sorted(time for time, change in steps.items() if change or time == -inf)
        self._free = list(accumulate(steps[time] for time in self._times))

    def add(self, start: float, end: float, amount: int) -> None:
        if start >= end or not amount:
            return
        low, high = self._split(start), self._split(end)
        free = self._free
        free[low:high] = [each + amount for each in free[low:high]]
        for at in (high, low):
            if at and free[at] == free[at - 1]:
                del free[at], self._times[at]

    def _split(self, time: float) -> int:
        at = bisect_left(self._times, time)
        if at == len(self._times) or self._times[at] != time:
            self._times.insert(at, time)
            self._free.insert(at, self._free[at - 1])
        return at

    def trim(self, now: float) -> None:
        if past := bisect_right(self._times, now) - 1:
            del self._times[1 : past + 1], self._free[:past]

    def earliest(self, amount: int, duration: float, after: float, latest: float = inf) -> float:
        """The first start from `after` with room for the duration. From `latest` on, room is assumed."""
        times, free = self._times, self._free
        at, stop = bisect_right(times, after) - 1, bisect_left(times, latest)
        while at < stop:
            if free[at] < amount:
                for at in range(at + 1, stop):  # noqa: B020
                    if free[at] >= amount:
                        break
                else:
                    return latest
            start = max(times[at], after)
            # From the far end back, so that a gap lets the search skip all that lies before it.
            for last in range(bisect_left(times, start + duration, at, stop) - 1, at, -1):
                if free[last] < amount:
                    at = last
                    break
            else:
                return min(start, latest)
        return latest

    def lasts(self, amount: int, now: float) -> float:
        """Until when `amount` stays free."""
        at = bisect_right(self._times, now) - 1
        steps = islice(zip(self._times, self._free, strict=True), at, None)
        return max(now, next((time for time, free in steps if free < amount), inf))

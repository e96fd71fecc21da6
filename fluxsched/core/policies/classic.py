"""The textbook policies."""

from fluxsched.core.policies.policy import Policy


class FirstComeFirstServed(Policy):
    """No job starts before an earlier one that can use any of its nodes."""

    backfills = False


class Easy(Policy):
    """Each head has a planned start, and a later job may start if it delays no head."""


class ShortestJobBackfilledFirst(Policy):
    """EASY, with the shortest jobs tried first."""

    shortest_first = True


class Conservative(Policy):
    """Every job is promised a start, and promises only ever move earlier."""

    reserved_for = "other jobs"

    def depth(self, plan_depth: int, reservation_depth: int) -> int:
        return plan_depth


class Hybrid(Conservative):
    """As in Fluxion: only the first jobs are promised a start, and a higher priority goes ahead of them."""

    priority_passes = True

    def depth(self, plan_depth: int, reservation_depth: int) -> int:
        return reservation_depth

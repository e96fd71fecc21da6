"""A job's one state, and the moves between states."""

from enum import StrEnum

from msgspec import Struct


class JobState(StrEnum):
    PARKED = "parked"  # it waits outside the queue, as a member of a gang does
    QUEUED = "queued"
    NOMINATED = "nominated"  # room is kept for it while its victims leave
    RUNNING = "running"
    PAUSING = "pausing"  # told to stop; the job manager has yet to confirm
    PAUSED = "paused"  # it lends its cores
    RESUMING = "resuming"
    HIBERNATING = "hibernating"  # told to save its state and free, within its grace time
    EVICTED = "evicted"  # told to end
    ENDING = "ending"  # its work is over, and it frees node by node
    STUCK = "stuck"  # it was ending, and is no longer waited for


# Looking a member up on the class is slow for a hot path.
PARKED, QUEUED, NOMINATED, RUNNING, PAUSING, PAUSED, RESUMING, HIBERNATING, EVICTED, ENDING, STUCK = JobState

STOPPED = frozenset({PAUSING, PAUSED, RESUMING})
LEAVING = frozenset({HIBERNATING, EVICTED})

TRANSITIONS: dict[JobState, frozenset[JobState]] = {
    PARKED: frozenset({QUEUED, NOMINATED, RUNNING}),
    QUEUED: frozenset({PARKED}),
    NOMINATED: frozenset({PARKED}),
    RUNNING: LEAVING | {PAUSING, RESUMING, ENDING},  # RESUMING: it was found paused at a start
    PAUSING: LEAVING | {PAUSED, RESUMING},
    PAUSED: LEAVING | {RESUMING},
    RESUMING: LEAVING | {RUNNING, PAUSING, RESUMING},  # RESUMING: the signal is sent again
    HIBERNATING: frozenset({EVICTED}),
    EVICTED: frozenset(),
    ENDING: LEAVING | {STUCK},  # it goes with the rest of its gang
    STUCK: LEAVING,
}
"""A cancel or a denial ends a parked job, and the last free a job in any state from RUNNING on."""


class InvariantError(AssertionError):
    """The core cannot be trusted any more. A restart recovers, since the job manager knows the truth."""


class Stateful(Struct, gc=False, eq=False):
    """A job, or what stands for a gang in the queue."""

    id: int
    state: JobState

    def move(self, state: JobState) -> None:
        if state not in TRANSITIONS[self.state]:
            raise InvariantError(f"job {self.id} is {self.state}, and cannot become {state}")
        self.state = state

"""What must be true of the books between any two events."""

from fluxsched.core.books import Books
from fluxsched.core.claim import holder_of
from fluxsched.core.gangs import Gangs
from fluxsched.core.placement import NOTHING
from fluxsched.core.preemption import Preemption
from fluxsched.core.view import View


class BrokenBooks(AssertionError):
    """The core cannot be trusted any more. A restart recovers, since the job manager knows the truth."""


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise BrokenBooks(complaint)


def check_books(books: Books, gangs: Gangs, preemption: Preemption) -> None:
    machine, board = books.machine, books.board
    rebuilt = View(machine, machine.ranks)
    for _, holder, placement in board.by_end:
        _require(rebuilt.covers(placement), f"resources of holder {holder} are given out twice")
        rebuilt.take(placement)
    _require(
        (rebuilt.idle, rebuilt.partial) == (board.view.idle, board.view.partial), "the free index has leaked"
    )
    _require(rebuilt.partial_cores == board.view.partial_cores, "the count of free cores is off")
    _require(len(board.by_end) == len(board.tenures), "the list of ends is off")
    for job, holding in books.running.items():
        held = board.tenures[job][2] if job in board.tenures else NOTHING
        booked = books.booked(holding)
        same = held is booked or not (machine.minus(held, booked) or machine.minus(booked, held))
        _require(same, f"job {job} is not booked for what it holds")
    kept = {*map(holder_of, preemption.claims), *gangs.floors.open_gangs}
    _require(
        all(holder in books.running or holder in kept for holder in board.tenures), "room is held for nobody"
    )
    for borrower, loans in books.borrowed.items():
        _require(
            borrower in books.running and loans.keys() <= books.running.keys(), "a loan has outlived its job"
        )
    _require(preemption.pauses.paused.keys() <= books.running.keys(), "a paused job holds nothing")
    queued = 0
    for job_waiting in books.waiting:
        gang = gangs.of(job_waiting)
        placed = (
            job_waiting.queued
            or job_waiting.id in preemption.claims
            or (gang and job_waiting.id in gang.waiting)
        )
        _require(placed and job_waiting.id not in books.running, f"job {job_waiting.id} waits nowhere")
        queued += job_waiting.queued
    queued += sum(gang.group.queued for gang in gangs.all.values() if gang.group)
    _require(queued == books.planner.queue.size, "the queue's size is off")

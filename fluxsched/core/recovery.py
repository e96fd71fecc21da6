"""Puts the jobs that were already running back into the books, after a start."""

from typing import Any

from fluxsched.core.books import Books, Holding
from fluxsched.core.events import Restore
from fluxsched.core.lane import FOREVER
from fluxsched.core.placement import Placement


def restore(books: Books, events: list[Restore], notes: dict[str, Any]) -> list[Holding]:
    """Takes the jobs' memory notes out of `notes`."""

    def lenders_first(event: Restore) -> tuple[bool, float, int]:
        """The first to hold a core owns it. A lender is paused, and started before its borrowers."""
        paused = f"pause/{event.id}" in notes
        return not paused, event.start if paused else event.expiration, event.id

    view = books.board.view
    holdings = []
    for event in sorted(events, key=lenders_first):
        if event.id in books.running:
            continue
        placement = _with_memory(books, event, notes)
        holding = Holding(
            event.id,
            event.ask,
            event.user,
            event.priority,
            event.submitted,
            placement,
            event.start,
            event.expiration,
        )
        if not view.covers(placement):
            _settle_overlap(books, holding)
        books.running[event.id] = holding
        if booked := books.booked(holding):
            end = books.planned_end(holding)
            if end == FOREVER:  # it may have been backfilled, so a head must not count on its room
                end += event.start
            books.planner.hold(event.id, end, booked, books.price(event.id, booked))
        holdings.append(holding)
    books.planner.rule.disturb()
    return holdings


def _with_memory(books: Books, event: Restore, notes: dict[str, Any]) -> Placement:
    machine, ask = books.machine, event.ask
    placement = machine.placement(event.entries)
    size = books.shapes.get(ask.request).size if ask else None
    noted = notes.pop(f"memory/{event.id}", None)
    if not ask or not size or not size.memory or (size.whole and noted is None):
        return placement
    if noted is not None:
        books.noted_memory.add(event.id)
    amounts = dict(noted or ())
    shares = {}
    for rank in placement.ranks:
        cores, gpus, memory = machine.share(placement, rank)
        memory = books.memory_for(ask, cores) if noted is None else amounts.get(rank, memory)
        shares[rank] = (cores, gpus, min(memory, books.board.view.free(rank)[2]))
    return Placement(placement.whole - placement.ranks, shares)


def _settle_overlap(books: Books, holding: Holding) -> None:
    """What another job holds too counts as borrowed from it, so that it is free only when both have ended."""
    machine = books.machine
    rest = machine.minus(holding.placement, books.board.view.available(holding.placement))
    ranks = rest.ranks
    for lender, (_, _, booked) in books.board.tenures.items():
        if booked.touches(ranks) and (
            loan := machine.common(rest, machine.minus(booked, books.lent(lender)))
        ):
            books.borrowed.setdefault(holding.id, {})[lender] = loan
            rest = machine.minus(rest, loan)
    holding.placement = machine.minus(holding.placement, rest)

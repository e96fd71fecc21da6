"""A class whose entries belong to accounts: a tree that mirrors theirs, with a line of entries at each leaf.

Each branch keeps its children sorted by their first entries, so a change of a share or a gauge moves one
branch, and no job. A branch whose account bars the class's jobs is left out of its parent, with all below it.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush, merge
from itertools import chain
from math import inf
from typing import Any
from weakref import WeakSet

from fluxsched.core.accounts.account import WITHIN, Account, Step
from fluxsched.core.accounts.ledger import Ledger
from fluxsched.core.matching.shape import Shape
from fluxsched.core.model.teams import CORES, GPUS
from fluxsched.core.pending.job_class import JobClass, Line, NodePool, read_once
from fluxsched.core.pending.queue_entry import BORROWING, QueueEntry, SortKey

Place = tuple[Any, ...]
"""Precedence, tier, the shares from the top down, then rank, time, id and entry, and at last the branch."""

Branches = dict[Account, dict["Branch", None]]


class Branch:
    """One account's entries in one class: either all that can be preempted, or all that cannot."""

    __slots__ = (
        "account",
        "children",
        "firm",
        "job_class",
        "line",
        "parent",
        "place",
        "places",
        "shortest",
        "step",
    )

    def __init__(
        self, job_class: "SharedClass", account: Account, firm: bool, parent: "Branch | None"
    ) -> None:
        self.job_class, self.account, self.firm, self.parent = job_class, account, firm, parent
        self.step: Step | None = WITHIN  # None: it is left out
        self.children = 0
        self.places: list[Place] = []  # of the children that are not left out
        self.line: Line | None = None  # at a leaf
        self.place: Place | None = None  # as its parent has it
        self.shortest = inf  # no entry in `places` has a shorter duration

    @property
    def first_entry(self) -> QueueEntry | None:
        """Whether or not the branch itself is left out."""
        if self.line is not None:
            return self.line.first.entry if self.line.first else None
        return self.places[0][-2] if self.places else None

    def lift(self, place: Place, ahead: float = 0.0) -> Place:
        """A child's place as this branch's parent sees it, were its account to hold `ahead` more."""
        precedence, account, step = place[0], self.account, self.step
        if step is not WITHIN and step:
            precedence += BORROWING * step[precedence > 0]
        if account.weight:
            return (precedence, place[1], account.share + ahead / account.weight, *place[2:-1], self)
        return (precedence, *place[1:-1], self)

    def _in_line(self, key: SortKey) -> Place:
        return (
            key.precedence,
            key.tier,
            *self.account.padding,
            key.rank,
            key.submitted,
            key.id,
            key.entry,
            self,
        )

    def first(self) -> Place | None:
        if self.line is None:
            if not self.places:
                return None
            return self.lift(self.places[0]) if self.parent else self.places[0]  # the root adds nothing
        return self.lift(self._in_line(self.line.first)) if self.line.first else None

    def settle(self) -> bool:
        """Take its true place in its parent. Returns whether the parent's first place has changed."""
        old, new = self.place, self.first() if self.step else None
        if old == new:
            return False
        self.place = new
        if (parent := self.parent) is None:
            return True
        places = parent.places
        was_first = bool(old) and places[0] is old
        if old:
            del places[bisect_left(places, old)]
        elif self.shortest < parent.shortest:
            parent.shorten(self.shortest)
        if new:
            insort(places, new)
        return was_first or (bool(new) and places[0] is new)

    def shorten(self, duration: float) -> None:
        branch: Branch | None = self
        while branch:
            if duration < branch.shortest:
                branch.shortest = duration
            branch = branch.parent

    def first_within(self, limit: float) -> Place | None:
        """A search that fails leaves `shortest` above the limit."""
        if self.line is not None:
            if key := self.line.first_within(limit):
                return self.lift(self._in_line(key))
            self.shortest = self.line.duration_bound
            return None
        best: Place | None = None
        for place in self.places:
            if best and best < place:
                break
            child: Branch = place[-1]
            if (
                child.shortest <= limit
                and (found := child.first_within(limit))
                and (not best or found < best)
            ):
                best = found
        if best is None:
            self.shortest = min([place[-1].shortest for place in self.places], default=inf)
        return best and self.lift(best)

    def in_turn(self, cost: float) -> Iterator[Place]:
        """Its entries in the order in which they would start, as each start moves its accounts back."""
        places = self._merged(cost) if self.line is None else map(self._in_line, self.line)
        for ahead, place in enumerate(places):
            yield self.lift(place, ahead * cost)

    def _merged(self, cost: float) -> Iterator[Place]:
        """A child is opened only when its turn has come."""
        opened: list[tuple[Place, Iterator[Place]]] = []
        for waiting in chain(self.places, [None]):
            while opened and (waiting is None or opened[0][0] < waiting):
                place, rest = heappop(opened)
                yield place
                if following := next(rest, None):
                    heappush(opened, (following, rest))
            if waiting:
                rest = waiting[-1].in_turn(cost)
                heappush(opened, (next(rest), rest))


def key_at(place: Place) -> SortKey:
    return SortKey(place[0], place[1], place[2:-4], place[-4], place[-3], place[-2])


class _Reading:
    """The keys of many lines as they were at one moment. Each line is frozen only when it has to be."""

    def __init__(self, lines: dict[Line, SortKey]) -> None:
        self._lines: dict[Line, Any] = lines.copy()  # a line's first key gives way to all of its keys

    def keep(self, line: Line) -> None:
        if isinstance(self._lines.get(line), SortKey):
            self._lines[line] = read_once(line.freeze())

    def __iter__(self) -> Iterator[SortKey]:
        for line in self._lines:
            self.keep(line)
            yield from self._lines[line]
            self._lines[line] = None


class SharedClass(JobClass):
    """`first` is None where every entry is barred. The keys that it is given are the entries' own."""

    def __init__(self, shape: Shape, pool: NodePool, ledger: Ledger, by_account: Branches) -> None:
        super().__init__(shape, pool)
        self._ledger, self._by_account = ledger, by_account
        self.demand = ledger.demand(shape)
        self.branches: dict[tuple[Account, bool], Branch] = {}
        self.left_out: dict[Branch, None] = {}
        self.roots: list[Branch] = []
        self._first_place: Place | None = None
        self._firsts: dict[Line, SortKey] = {}
        self._readings: WeakSet[_Reading] = WeakSet()

    def leaf_of(self, entry: QueueEntry) -> Branch:
        assert entry.payer
        return self.branches[entry.payer.account, entry.payer.firm]

    def _branch(self, account: Account, firm: bool) -> Branch:
        if branch := self.branches.get((account, firm)):
            return branch
        parent = self._branch(account.parent, firm) if account.parent else None
        branch = self.branches[account, firm] = Branch(self, account, firm, parent)
        if not (siblings := self._by_account.setdefault(account, {})):
            self._ledger.changed[account] = None  # its share was not kept up while nothing waited
        siblings[branch] = None
        if parent:
            parent.children += 1
        else:
            self.roots.append(branch)
        self.set_step(branch, account.step(self.demand, firm))
        return branch

    def set_step(self, branch: Branch, step: Step | None) -> None:
        branch.step = step
        if step is None:
            self.left_out[branch] = None
        elif self.left_out:
            self.left_out.pop(branch, None)

    def add(self, key: SortKey) -> None:
        assert key.entry.payer
        leaf = self._branch(key.entry.payer.account, key.entry.payer.firm)
        if leaf.line is None:
            leaf.line = Line()
        if self._readings:
            self._before_change(leaf.line)
        leaf.line.add(key)
        leaf.shorten(key.entry.duration)
        self.size += 1
        if leaf.line.first is key:
            self._firsts[leaf.line] = key
            self.settle(leaf)

    def remove(self, key: SortKey) -> None:
        leaf = self.leaf_of(key.entry)
        assert leaf.line
        if self._readings:
            self._before_change(leaf.line)
        leaf.line.remove(key)
        self.size -= 1
        if leaf.line.first:
            self._firsts[leaf.line] = leaf.line.first
        else:
            del self._firsts[leaf.line]
        self.settle(leaf)
        branch: Branch | None = None if leaf.line.size else leaf
        while branch and not branch.children:
            del self.branches[branch.account, branch.firm], self._by_account[branch.account][branch]
            self.left_out.pop(branch, None)
            branch.step = None
            if branch.parent:
                branch.parent.children -= 1
            else:
                self.roots.remove(branch)
            branch = branch.parent

    def settle(self, branch: Branch) -> None:
        """The branch has changed."""
        while branch.settle():
            if branch.parent is None:
                return self.find_first()
            branch = branch.parent

    def find_first(self) -> None:
        place = min([root.place for root in self.roots if root.place], default=None)
        if place is not self._first_place:
            self._first_place, self.first = place, key_at(place) if place else None

    def admits(self, entry: QueueEntry) -> bool:
        branch: Branch | None = self.leaf_of(entry) if self.left_out else None
        while branch and branch.step:
            branch = branch.parent
        return branch is None

    def own_first(self) -> SortKey | None:
        return min(self._firsts.values(), default=None)

    def entries(self) -> Iterator[QueueEntry]:
        return (key.entry for line in self._firsts for key in line)

    def _cost(self) -> float:
        amounts = self.demand.amounts
        return (amounts.get(CORES, 0) + self._ledger.settings.gpu_weight * amounts.get(GPUS, 0)) / 1000

    def __iter__(self) -> Iterator[SortKey]:
        """The entries that are not barred. It must be used up before anything changes."""
        return map(key_at, merge(*(root.in_turn(self._cost()) for root in self.roots)))

    def entries_of(self, branch: Branch) -> Iterator[QueueEntry]:
        return (place[-2] for place in branch.in_turn(self._cost()))

    def freeze(self) -> Sequence[Iterable[SortKey]]:
        """In the order of `entries`, which a class that is filled from them then has too."""
        self._readings.add(reading := _Reading(self._firsts))
        return [reading]

    def _before_change(self, line: Line) -> None:
        for reading in self._readings:
            reading.keep(line)

    def first_within(self, limit: float) -> SortKey | None:
        found = [root.first_within(limit) for root in self.roots if root.shortest <= limit]
        place = min(filter(None, found), default=None)
        return key_at(place) if place else None

    def shortest(self) -> SortKey | None:
        while self.first:
            if key := self.first_within(min([root.shortest for root in self.roots if root.place])):
                return key
        return None

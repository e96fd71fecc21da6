"""The shape of a gang that has assembled: enough of its members, and room for those still to come."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from pyroaring import BitMap

from fluxsched.core.jobs.job import PendingJob
from fluxsched.core.matching.denial import amounts, explain, unsatisfiable
from fluxsched.core.matching.matcher import Answer, Fit, Misfit, match
from fluxsched.core.matching.members import fillers, mergeable, merged, split
from fluxsched.core.matching.need import AnyNeed, GroupedNeed, Size, level_named, size_of
from fluxsched.core.matching.packing import capacity
from fluxsched.core.matching.search import Budget
from fluxsched.core.matching.shape import JobShape, Shape
from fluxsched.core.model.placement import NOTHING
from fluxsched.core.resources.cluster import Cluster, union
from fluxsched.core.resources.free_index import FreeIndex
from fluxsched.formats.errors import FormatError
from fluxsched.formats.request import GangTerms

Selection = tuple[int, ...]
"""How many members of each class start."""

_MOST_SELECTIONS = 64


class GangShape(Shape):
    """Its fit has a placement for each of `members` (nothing for those left out), then the floor's."""

    def __init__(
        self, cluster: Cluster, steps: int, terms: GangTerms, members: Sequence[tuple[PendingJob, JobShape]]
    ) -> None:
        super().__init__(cluster, steps, members[0][1].reserved_for)
        self.queue = members[0][1].queue
        self.terms = terms
        self.members = [job for job, _ in members]
        classes: dict[tuple[str, JobShape], list[int]] = {}
        for index, (job, shape) in enumerate(members):
            classes.setdefault((job.ask.role, shape), []).append(index)
        self.classes = [(role, shape, indices) for (role, shape), indices in classes.items()]
        self._roles = {role.name: role for role in terms.roles}
        class_of = {index: at for at, (_, _, indices) in enumerate(self.classes) for index in indices}
        oldest = self._select(class_of[index] for index in range(len(members)))
        assert oldest
        self._oldest = oldest
        self._has_choice = len(members) > terms.min and len(self.classes) > 1
        self._needs: dict[Selection, tuple[list[AnyNeed], int]] = {}
        self.matching = union(shape.matching for _, shape, _ in self.classes)
        self.needs = self._needs_of(oldest)[0]
        self.eligible = union(
            [*(shape.eligible for _, shape, _ in self.classes), *(need.eligible for need in self.needs)]
        )
        self.size = size_of(self.needs)
        if self._has_choice:
            sizes = [shape.size for _, shape, indices in self.classes for _ in indices[: terms.min]]
            whole, cores, gpus = (
                sum(sorted(getattr(size, name) for size in sizes)[: terms.min])
                for name in ("whole", "cores", "gpus")
            )
            self.size = Size(whole, cores, gpus, node_cores=min(1, *(size.node_cores for size in sizes)))
        try:
            self.within = level_named(cluster, terms.within) if terms.within else None
        except FormatError as fault:
            self.refusal = unsatisfiable(str(fault))
            return
        if self.never_fits(cluster.present):
            constrained = len(self.matching) < len(cluster.present)
            self.refusal = explain(cluster, self.needs, self.matching, self.within, constrained)
            if floor := terms.floor:
                self.refusal += f"; that counts its floor of {amounts(floor.cores, floor.gpus, floor.memory)}"

    @property
    def reach(self) -> BitMap:
        return union([super().reach, *(shape.reach for _, shape, _ in self.classes)])

    def resolve(self) -> None:
        """A gang gets a new shape when the machine changes."""

    def _select(self, preference: Iterable[int]) -> Selection | None:
        """Each role's minimum and then any members. `preference` names a class once for each member."""
        counts = [0] * len(self.classes)
        by_role: Counter[str] = Counter()
        others = []
        for at in preference:
            role = self._roles.get(self.classes[at][0])
            if role and by_role[role.name] < role.min:
                counts[at] += 1
                by_role[role.name] += 1
            else:
                others.append(at)
        missing = self.terms.min - by_role.total()
        for at in others:
            role = self._roles.get(name := self.classes[at][0])
            if missing > 0 and not (role and role.max is not None and by_role[name] >= role.max):
                counts[at] += 1
                by_role[name] += 1
                missing -= 1
        return tuple(counts) if self._is_valid(counts) else None

    def _is_valid(self, counts: Sequence[int]) -> bool:
        by_role: Counter[str] = Counter()
        for (role, _, _), count in zip(self.classes, counts, strict=True):
            by_role[role] += count
        within_limits = all(
            role.min <= by_role[role.name] <= (role.max or by_role[role.name]) for role in self.terms.roles
        )
        return within_limits and sum(counts) >= self.terms.min

    def _needs_of(self, selection: Selection) -> tuple[list[AnyNeed], int]:
        """Equal members merge into one need where they can. Also gives how many needs are the members'."""
        if selection not in self._needs:
            needs: list[AnyNeed] = []
            for (_, shape, _), count in zip(self.classes, selection, strict=True):
                if count and (only := mergeable(shape)):
                    needs.append(merged(only, count))
                else:
                    needs += _own_needs(shape) * count
            own = len(needs)
            if self.terms.floor:
                needs += fillers(self.cluster, self.terms.floor, size_of(needs).amounts, self.matching)
            if len(self._needs) > _MOST_SELECTIONS:
                self._needs.clear()
            self._needs[selection] = (needs, own)
        return self._needs[selection]

    def match(self, view: FreeIndex, allowed: BitMap) -> Answer:
        budget = Budget(self.steps)
        misfit = Misfit.NO
        for selection in self._selections(view, allowed):
            if selection is None:
                return Misfit.UNKNOWN
            answer = match(self._needs_of(selection)[0], view, allowed, budget, self.within)
            if not isinstance(answer, Misfit):
                return self._deal(selection, answer)
            misfit = answer if answer is Misfit.UNKNOWN else misfit
        return misfit

    def _selections(self, view: FreeIndex, allowed: BitMap) -> Iterator[Selection | None]:
        """The oldest members first, then the smallest, then any. None: there are too many to try."""
        yield self._oldest
        if not self._has_choice:
            return
        rooms = []
        for _, shape, indices in self.classes:
            count, nodes = min(len(indices), self.terms.min), allowed & shape.eligible
            if only := mergeable(shape):
                count = capacity(merged(only, count), view, nodes)
                count //= only.count
            rooms.append(count)
        by_size = sorted(
            range(len(rooms)), key=lambda at: (self.classes[at][1].size.gpus, self.classes[at][1].size.cores)
        )
        if (smallest := self._select(at for at in by_size for _ in range(rooms[at]))) is None:
            return
        yield smallest
        if len(rooms) > _MOST_SELECTIONS:
            yield None
        tried = 0
        for seen, counts in enumerate(_compositions(rooms, self.terms.min)):
            if tried > _MOST_SELECTIONS or seen > self.steps:
                yield None
            if counts not in (smallest, self._oldest) and self._is_valid(counts):
                tried += 1
                yield counts

    def _deal(self, selection: Selection, answer: Fit) -> Fit:
        fit = [NOTHING] * len(self.members)
        placements = iter(answer)
        for (_, shape, indices), count in zip(self.classes, selection, strict=True):
            if count and (only := mergeable(shape)):
                own = split(self.cluster, only, next(placements), count)
            else:
                own = [self.cluster.join(islice(placements, len(_own_needs(shape)))) for _ in range(count)]
            for index, placement in zip(indices, own, strict=False):
                fit[index] = placement.with_slots(shape.slots)
        return [*fit, self.cluster.join(placements)]


def _own_needs(shape: JobShape) -> list[AnyNeed]:
    return [GroupedNeed(shape.within, 1, shape.needs, shape.eligible)] if shape.within else shape.needs


def _compositions(rooms: Sequence[int], total: int) -> Iterator[Selection]:
    if not rooms:
        yield ()
        return
    for count in range(min(rooms[0], total), max(0, total - sum(rooms[1:])) - 1, -1):
        for rest in _compositions(rooms[1:], total - count):
            yield (count, *rest)

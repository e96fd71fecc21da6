"""The hardware that alike nodes share, and how a job's units are cut from one such node."""

from pyroaring import BitMap

from fluxsched.core.model.parts import Unit
from fluxsched.core.model.placement import NO_SHARE, Counts, NodeShare, Parts
from fluxsched.core.resources import stocks
from fluxsched.core.resources.arithmetic import add, thousandths
from fluxsched.core.resources.gpu_links import lowest
from fluxsched.core.resources.locality import Locality
from fluxsched.formats.idset import bits
from fluxsched.formats.share import WHOLE
from fluxsched.formats.topology import Layout

_NO_CUT = (NO_SHARE, 0)


class NodeType:
    def __init__(self, ranks: BitMap, cores: int, gpus: int, layout: Layout) -> None:
        self.ranks = ranks
        self.layout = layout
        self.core_ids, self.gpu_ids = cores, gpus
        self.cores, self.gpus, self.memory = cores.bit_count(), gpus.bit_count(), layout.memory
        self.unpinned = bool(layout.millicores)  # as on Kubernetes: amounts count, and ids mean nothing
        offered, parts = _first_thousandths(cores, (), layout.millicores) if self.unpinned else (cores, ())
        self.full = NodeShare(offered, gpus, layout.memory, parts, (), stocks.counts_of(layout.stocks))
        self._locality = Locality(cores, gpus, layout)
        self.domains, self.flat = self._locality.domains, self._locality.flat

    def least(self, unit: Unit) -> tuple[int, int, int]:
        """The core ids, GPU ids and memory that a unit takes here at least, if it fits."""
        if unit.exclusive:
            return self.cores, self.gpus, self.memory
        cores, gpus = unit.cores, unit.gpus
        for piece in unit.pieces:
            if piece.whole:
                domains = self.domains[piece.domain]
                cores += piece.count * max(0, min(each[0].bit_count() for each in domains) - piece.cores)
                gpus += piece.count * max(0, min(each[1].bit_count() for each in domains) - piece.gpus)
        return cores, gpus, unit.memory

    def capacity(self, free: NodeShare, unit: Unit, most: int) -> int:
        """How many units fit in `free`, up to `most`."""
        if unit.structured:
            return self.cut(free, unit, most)[1]
        if not unit.plain:
            return self._room(free, unit, most)
        most = min(most, free.cores.bit_count() // unit.cores)
        if unit.gpus:
            most = min(most, free.gpus.bit_count() // unit.gpus)
        return max(0, min(most, free.memory // unit.memory)) if unit.memory else most

    def cut(self, free: NodeShare, unit: Unit, most: int, local: bool = False) -> tuple[NodeShare, int]:
        """What up to `most` units take of `free`, and how many they are.

        With `local`, only units whose domains and links are as good as on an empty node.
        """
        if not unit.plain:
            return self._cut_amounts(free, unit, most, local)
        cores, gpus = free.cores, free.gpus
        if (room := cores.bit_count() // unit.cores) < most:
            most = room
        if unit.gpus and (room := gpus.bit_count() // unit.gpus) < most:
            most = room
        if unit.memory and (room := free.memory // unit.memory) < most:
            most = room
        if most <= 0:
            return _NO_CUT
        if self.flat and not unit.structured:  # as `Locality` would, without the call
            cores, gpus = lowest(cores, most * unit.cores), lowest(gpus, most * unit.gpus) if unit.gpus else 0
        else:
            cores, gpus, most = self._locality.carve(cores, gpus, unit, most, local)
        return NodeShare(cores, gpus, most * unit.memory), most

    def is_filled_by(self, share: NodeShare) -> bool:
        """Whether a job with this share gets the node whole. Memory goes with the rest, if none was asked."""
        full = self.full
        if share.cores != full.cores or share.gpus != full.gpus:
            return False
        return share.memory in (0, full.memory) and (share.core_parts, share.counts) == (
            full.core_parts,
            full.counts,
        )

    def gpu_share(self, unit: Unit, gpu: int) -> int:
        """The thousandths that a unit takes of this GPU. They are over 1000 where it will not do."""
        if not unit.gpu_memory:
            return unit.gpu_share or WHOLE
        size = self.gpu_memory(gpu)
        return -(-WHOLE * unit.gpu_memory // size) if size else WHOLE + 1

    def gpu_memory(self, gpu: int) -> int:
        sizes = self.layout.gpu_memory
        return sizes[gpu] if gpu < len(sizes) else 0

    def gpus_for(self, free: NodeShare, unit: Unit) -> int:
        """The GPUs that suit a unit, and of which enough is free."""
        gpus = free.gpus
        if unit.gpu_memory:
            gpus = sum(1 << gpu for gpu in bits(gpus) if self.gpu_share(unit, gpu) <= WHOLE)
        for gpu, amount in free.gpu_parts:
            if amount >= self.gpu_share(unit, gpu):
                gpus |= 1 << gpu
        return gpus & dict(unit.gpu_filter).get(self.layout.gpu_properties, gpus) if unit.gpu_filter else gpus

    def _room(self, free: NodeShare, unit: Unit, most: int) -> int:
        """How many units the amounts allow."""
        if unit.alone and (free.cores, free.memory) != (self.full.cores, self.full.memory):
            return 0
        if unit.millicores:
            most = min(most, thousandths(free.cores, free.core_parts) // unit.millicores)
        elif unit.cores:
            most = min(most, _cores_for(free, unit).bit_count() // unit.cores)
        if unit.gpus:
            owed = sum(amount for _, amount in free.gpu_parts if amount < 0) // WHOLE if self.unpinned else 0
            most = min(most, (self.gpus_for(free, unit).bit_count() + owed) // unit.gpus)
        if unit.memory:
            most = min(most, free.memory // unit.memory)
        for name, amount in unit.counts:
            most = stocks.draw(stocks.of_type(free.counts, name), amount, most)[1]
        return max(0, most)

    def _cut_amounts(self, free: NodeShare, unit: Unit, most: int, local: bool) -> tuple[NodeShare, int]:
        if not (units := self._room(free, unit, most)):
            return _NO_CUT
        cores, gpus = _cores_for(free, unit), self.gpus_for(free, unit) if unit.gpus else 0
        if not unit.structured:  # begun cores and GPUs are filled first, so that whole ones stay whole
            local = local and not (cores & ~free.cores or gpus & ~free.gpus)
            cores = _begun_first(cores, free.core_parts, units * unit.cores)
            gpus = _begun_first(gpus, free.gpu_parts, units * unit.gpus)
        if unit.cores:
            cores, gpus, units = self._locality.carve(cores, gpus, unit, units, local)
        else:
            cores, gpus = 0, self._locality.best_gpus(gpus, units * unit.gpus)
        if unit.alone or not units:
            return (free, units) if units else _NO_CUT
        return self._with_amounts(free, unit, units, cores, gpus), units

    def _with_amounts(self, free: NodeShare, unit: Unit, units: int, cores: int, gpus: int) -> NodeShare:
        ids = self.shares_of(unit, cores, gpus)
        cores, core_parts = ids.cores, ids.core_parts
        if unit.millicores:
            cores, core_parts = _first_thousandths(free.cores, free.core_parts, units * unit.millicores)
        counts: Counts = ()
        for name, amount in unit.counts:
            counts += tuple(sorted(stocks.draw(stocks.of_type(free.counts, name), amount, units)[0]))
        return NodeShare(cores, ids.gpus, units * unit.memory, core_parts, ids.gpu_parts, counts)

    def shares_of(self, unit: Unit, cores: int, gpus: int) -> NodeShare:
        """A unit's share of each of these cores and GPUs."""
        core_parts: Parts = ()
        gpu_parts: Parts = ()
        if unit.core_share:
            cores, core_parts = 0, tuple([(core, unit.core_share) for core in bits(cores)])
        if unit.gpu_share or unit.gpu_memory:
            shares = [(gpu, self.gpu_share(unit, gpu)) for gpu in bits(gpus)]
            gpus = sum(1 << gpu for gpu, share in shares if share >= WHOLE)
            gpu_parts = tuple([part for part in shares if part[1] < WHOLE])
        return NodeShare(cores, gpus, 0, core_parts, gpu_parts)

    def overdraw(self, free: NodeShare, unit: Unit, units: int) -> NodeShare:
        """The share of units that run here already, whether or not there is room for them."""
        share, fitted = self.cut(free, unit, units)
        if fitted == units:
            return share
        cores = _owing(free.cores, free.core_parts, units * unit.thousandths_of_cores)
        gpus = _owing(free.gpus, free.gpu_parts, units * unit.gpus * (unit.gpu_share or WHOLE))
        counts = tuple(((name, ""), units * amount) for name, amount in unit.counts)
        return NodeShare(
            cores.cores, gpus.cores, units * unit.memory, cores.core_parts, gpus.core_parts, counts
        )


def _cores_for(free: NodeShare, unit: Unit) -> int:
    if not unit.core_share:
        return free.cores
    return free.cores | sum(1 << core for core, amount in free.core_parts if amount >= unit.core_share)


def _begun_first(ids: int, parts: Parts, count: int) -> int:
    """Narrows `ids` to `count` of them, where some are partly used: those with the least left go first."""
    begun = sorted([(amount, id) for id, amount in parts if ids >> id & 1])[:count]
    if not begun:
        return ids
    chosen = sum(1 << id for _, id in begun)
    return chosen | lowest(ids ^ chosen, count - len(begun))


def _first_thousandths(mask: int, parts: Parts, wanted: int) -> tuple[int, Parts]:
    """Up to `wanted` thousandths from any ids: the remainders first, and then whole ones."""
    taken = []
    for id, amount in parts:
        if amount > 0 and wanted:
            taken.append((id, min(amount, wanted)))
            wanted -= taken[-1][1]
    whole = lowest(mask, min(wanted // WHOLE, mask.bit_count()))
    if wanted % WHOLE and whole != mask:
        taken.append((next(bits(mask ^ whole)), wanted % WHOLE))
    return whole, tuple(sorted(taken))


def _owing(mask: int, parts: Parts, wanted: int) -> NodeShare:
    """As `_first_thousandths`, in the fields for cores. What is missing is charged to id 0."""
    mask, parts = _first_thousandths(mask, parts, wanted)
    missing = wanted - thousandths(mask, parts)
    return add(NodeShare(mask, core_parts=parts), NodeShare(core_parts=((0, missing),)))

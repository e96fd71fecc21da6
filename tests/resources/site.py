"""A job manager for tests of shares, counts and devices. It keeps its own ledger of every amount."""

from collections import Counter

from pyroaring import BitMap

from fluxsched.core import Continue, Core, Inventory, events
from fluxsched.formats.idset import bits
from fluxsched.formats.resource_set import Entry
from fluxsched.formats.topology import Device, Layout, Level, Stock, Topology
from tests.core.world import World


def drives(count, size=100, prefix="ssd"):
    return tuple(Stock("ssd", size, f"{prefix}{number}") for number in range(count))


def node(cores=4, gpus=0, stocks=(), counts=None, **layout):
    plain = tuple(Stock(name, size) for name, size in (counts or {}).items())
    return cores, gpus, Layout(stocks=(*stocks, *plain), **layout)


def inventory(*nodes, first=0, chassis=(), counts=None, growing=False):
    """`chassis` lists (ranks, stocks). Rank N is the host nN."""
    entries, layouts, properties = [], [], {}
    for rank, (cores, gpus, layout) in enumerate(nodes, first):
        entries.append(Entry(BitMap([rank]), 2**cores - 1, 2**gpus - 1))
        layouts.append((BitMap([rank]), layout))
        for name, _ in layout.gpu_properties:
            properties.setdefault(name, BitMap()).add(rank)
    groups = {f"c{min(ranks)}": BitMap(ranks) for ranks, _ in chassis}
    levels = [Level("chassis", groups, {f"c{min(ranks)}": stocks for ranks, stocks in chassis})] * bool(
        chassis
    )
    topology = Topology(
        layouts, levels, {}, tuple(Stock(name, size) for name, size in (counts or {}).items())
    )
    ranks = BitMap(range(first, first + len(nodes)))
    return Inventory(entries, ",".join(f"n{rank}" for rank in ranks), properties, ranks, 0, topology, growing)


def _stocks(place, stocks):
    return {(place, stock.type, stock.id): stock.size for stock in stocks}


class Site(World):
    """The ledger's keys are (rank, group or None for the cluster; type; id). A core or GPU has 1000."""

    def __init__(self, machine, **settings):
        self.sizes, self.drained = {}, set()
        self._enter(machine)
        super().__init__(machine, **settings)

    def _enter(self, machine):
        topology = machine.topology
        for entry, (_, layout) in zip(machine.entries, topology.layouts, strict=True):
            (rank,) = entry.ranks
            self.sizes = {key: size for key, size in self.sizes.items() if key[0] != rank}
            self.sizes |= {(rank, "core", core): 1000 for core in bits(entry.cores)}
            if layout.millicores % 1000:
                self.sizes[rank, "core", entry.cores.bit_length() - 1] = layout.millicores % 1000
            self.sizes |= {(rank, "gpu", gpu): 1000 for gpu in bits(entry.gpus)}
            self.sizes |= {(rank, "memory", ""): layout.memory} | _stocks(rank, layout.stocks)
        for level in topology.levels:
            for group, stocks in level.stocks.items():
                self.sizes |= _stocks(f"{level.type}/{group}", stocks)
        self.sizes |= _stocks(None, topology.stocks)

    def amounts_of(self, placement):
        held = Counter({key: size for key, size in self.sizes.items() if key[0] in set(placement.whole)})
        for rank, share in placement.shares.items():
            for kind, mask, parts in (
                ("core", share.cores, share.core_parts),
                ("gpu", share.gpus, share.gpu_parts),
            ):
                held.update(
                    {(rank, kind, id): amount for id, amount in [*parts, *((id, 1000) for id in bits(mask))]}
                )
            held.update(
                {(rank, *key): amount for key, amount in [*share.counts, (("memory", ""), share.memory)]}
            )
        held.update({(pool or None, name, id): amount for (pool, name, id), amount in placement.pooled})
        return +held

    def held(self, without=()):
        """A stopped job has lent its cores, and the memory that it did not ask for."""
        total = Counter()
        for job in self.having("running"):
            if job not in without:
                lent = ("core", "memory") if job.stopped else ()
                total.update({key: amount for key, amount in job.held.items() if key[1] not in lent})
        return total

    def free_now(self, without=()):
        held = self.held(without)
        return {
            key: 0 if key in self.drained else max(0, size - held[key]) for key, size in self.sizes.items()
        }

    def _check_grant(self, job, grant):
        job.start, job.expiration = grant.start, grant.expiration
        job.entries, job.held = self.core.cluster.entries(grant.placement), self.amounts_of(grant.placement)
        job.units = {(key[0], key[1], key[2]) for key in job.held if key[1] in ("core", "gpu")}
        job.nodes = sorted(grant.placement.ranks)
        assert set(job.nodes) <= self.up, f"{job} is on a node that is down"
        free = self.free_now(without=[job])
        for key, amount in job.held.items():
            assert amount <= free.get(key, 0), f"{job} got {amount} of {key}, where {free.get(key)} is free"
            assert not isinstance(key[2], str) or not key[2] or amount == self.sizes[key], (
                "a device was split"
            )

    def _carry_out(self, decision):
        if not isinstance(decision, Continue):
            return super()._carry_out(decision)
        job = self.jobs[decision.id]
        job.stopped = False
        if f"leave/{job.id}" not in self.notes:
            held = self.held()
            assert all(held[key] <= 1000 for key in job.units), f"{job} goes on while its cores are lent"
        return events.Signalled(job.id, False, True)

    def add(self, machine):
        self._enter(machine)
        self.up |= set(machine.up)
        for job in self.having("running"):
            job.held = self.amounts_of(self.core.running[job.id].placement) | job.held
        self.tell(events.AddNodes(machine))

    def drain(self, place, kind, id, reason="", drained=True):
        (self.drained.add if drained else self.drained.discard)((place, kind, id))
        devices = (Device(kind, str(id), place if isinstance(place, int) else None),)
        self.tell(events.Drain(devices, reason) if drained else events.Undrain(devices))

    def undrain(self, place, kind, id):
        self.drain(place, kind, id, drained=False)

    def restart(self):
        """As after `kill -9`: the drains come back from the notes alone."""
        machine, before = self.core.cluster.inventory(), self.held()
        machine.topology.drained = []
        self.core, self.twin = Core(self.settings, machine), None
        for job in self.having("running"):
            old = job.submit
            restore = events.Restore(
                job.id, old.ask, old.user, old.priority, old.submitted, job.entries, job.start, job.expiration
            )
            self.core.apply(restore, self.now)
        self.core.apply(events.Recall(dict(self.notes)), self.now)
        for job in self.having("running"):
            job.held = self.amounts_of(self.core.running[job.id].placement)
        assert by_node(self.held()) == by_node(before), "a restart changed what jobs hold"
        self.tell(*(job.submit for job in self.having("waiting")))

    def reason(self, job):
        self.annotate()
        return job.reason


def by_node(held):
    totals = Counter()
    for (place, kind, _), amount in held.items():
        totals[place, kind] += amount
    return totals


def gpus_of(job):
    return {(rank, id): amount for (rank, kind, id), amount in job.held.items() if kind == "gpu"}


def devices_of(job):
    return sorted(id for _, kind, id in job.held if kind == "ssd")

"""Cores that two jobs hold: a running borrower, and a paused lender in whose name they stay booked."""

from pyroaring import BitMap

from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.resources.cluster import Cluster


class Loans(dict[int, dict[int, Placement]]):
    """By borrower, then lender."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.lenders: dict[int, set[int]] = {}  # each with its borrowers

    def lend(self, lender: int, borrower: int, loan: Placement) -> None:
        self.setdefault(borrower, {})[lender] = loan
        self.lenders.setdefault(lender, set()).add(borrower)

    def lent(self, lender: int) -> Placement:
        if lender not in self.lenders:
            return NOTHING
        return self._cluster.join(self[borrower][lender] for borrower in self.borrowers(lender))

    def borrowers(self, lender: int) -> list[int]:
        return sorted(self.lenders.get(lender, ()))

    def own(self, job: RunningJob) -> Placement:
        """What a job has from the free index."""
        loans = self.get(job.id)
        return (
            self._cluster.minus(job.placement, self._cluster.join(loans.values())) if loans else job.placement
        )

    def borrow(self, borrower: int, wanted: Placement, offers: dict[int, Placement]) -> Placement:
        """Takes what it can out of the lenders' `offers`, and returns the rest of what is wanted."""
        cluster = self._cluster
        for lender, offer in offers.items():
            if loan := cluster.common(wanted, offer):
                self.lend(lender, borrower, loan)
                offers[lender], wanted = cluster.minus(offer, loan), cluster.minus(wanted, loan)
        return wanted

    def end_beyond(self, job: int, ranks: BitMap) -> None:
        """End a job's loans, either way, on all nodes but these."""
        pairs = [(lender, job) for lender in self.get(job, ())] + [
            (job, each) for each in self.borrowers(job)
        ]
        for lender, borrower in pairs:
            if loan := self[borrower][lender].on(ranks):
                self[borrower][lender] = loan
                continue
            del self[borrower][lender]
            self.lenders[lender].remove(borrower)
            if not self[borrower]:
                del self[borrower]
            if not self.lenders[lender]:
                del self.lenders[lender]

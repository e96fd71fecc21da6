"""Cores that two jobs hold: a running borrower, and a paused lender in whose name they stay booked."""

from pyroaring import BitMap

from fluxsched.core.jobs.job import RunningJob
from fluxsched.core.model.placement import NOTHING, Placement
from fluxsched.core.resources.cluster import Cluster


class Loans(dict[int, dict[int, Placement]]):
    """By borrower, then lender."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def lent(self, lender: int) -> Placement:
        return self._cluster.join(loans.get(lender, NOTHING) for loans in self.values())

    def borrowers(self, lender: int) -> list[int]:
        return [borrower for borrower, loans in self.items() if lender in loans]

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
                self.setdefault(borrower, {})[lender] = loan
                offers[lender], wanted = cluster.minus(offer, loan), cluster.minus(wanted, loan)
        return wanted

    def end_beyond(self, job: int, ranks: BitMap) -> None:
        """End a job's loans, either way, on all nodes but these."""
        for borrower, loans in list(self.items()):
            for lender in [lender for lender in loans if job in (borrower, lender)]:
                loans[lender] = loans[lender].on(ranks)
                if not loans[lender]:
                    del loans[lender]
            if not loans:
                del self[borrower]

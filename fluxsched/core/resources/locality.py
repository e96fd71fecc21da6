"""Chooses which of a node's free cores and GPUs a job gets: near each other, and well linked."""

from fluxsched.core.model.parts import Piece, Unit
from fluxsched.core.resources.gpu_links import GpuLinks, lowest
from fluxsched.formats.topology import Domain, Layout

Masks = tuple[int, int]
_Cut = tuple[int, int, int]  # cores, GPUs, and how far up the tree its slots reach, summed

_CACHE_SIZE = 2**14
_NONE = (0, 0, 0)


class Locality:
    def __init__(self, cores: int, gpus: int, layout: Layout) -> None:
        self._cores, self._gpus = cores, gpus
        self.domains: dict[str, list[Masks]] = {}
        by_height: dict[int, list[Masks]] = {}
        for domain in layout.domains:
            self._index(domain, by_height)
        self._tiers: list[list[Masks]] = []  # the smallest domains first; the last tier is the node
        for tier in [*(by_height[height] for height in sorted(by_height)), [(cores, gpus)]]:
            if tier not in self._tiers[-1:]:
                self._tiers.append(tier)
        self._links = GpuLinks(layout, gpus) if layout.links or layout.cards else None
        self.flat = len(self._tiers) == 1 and not self._links
        self._carved: dict[tuple[int, int, Unit, int, bool], tuple[int, int, int]] = {}
        self._ideal: dict[Unit, int] = {}

    def _index(self, domain: Domain, by_height: dict[int, list[Masks]]) -> int:
        height = 1 + max((self._index(child, by_height) for child in domain.children), default=0)
        masks = (domain.cores & self._cores, domain.gpus & self._gpus)
        if not masks[0]:
            return 0
        self.domains.setdefault(domain.type, []).append(masks)
        by_height.setdefault(height, []).append(masks)
        return height

    def best_gpus(self, gpus: int, count: int) -> int:
        return self._links.best(gpus, count, gpus)[2] if self._links and count else lowest(gpus, count)

    def carve(self, cores: int, gpus: int, unit: Unit, most: int, local: bool) -> tuple[int, int, int]:
        """(cores, GPUs, how many) for up to `most` units, for which the masks have enough ids.

        With `local`, only units whose domains and links are as good as on an empty node.
        """
        if self.flat and not unit.structured:
            return lowest(cores, most * unit.cores), lowest(gpus, most * unit.gpus), most
        key = (cores, gpus, unit, most, local)
        carved = self._carved.get(key)
        if carved is None:
            if len(self._carved) >= _CACHE_SIZE:
                self._carved.clear()
            carved = self._carved[key] = self._carve_linked(cores, gpus, unit, most, local)
        return carved

    def _carve_linked(
        self, cores: int, gpus: int, unit: Unit, most: int, local: bool
    ) -> tuple[int, int, int]:
        """Slot by slot, unless choosing all of the job's GPUs here as one set links them better."""
        carved = self._carve_each(cores, gpus, unit, most, local)
        total = carved[2] * unit.gpus
        if not self._links or total < 2 or unit.structured:
            return carved
        score, _, chosen = self._links.best(gpus, total, gpus)
        if local and score < self._links.best(self._gpus, total, self._gpus)[0]:
            return _NONE
        if self._links.score(carved[1]) < score:
            return self._carve_each(cores, chosen, unit, carved[2], False)
        return carved

    def _carve_each(self, cores: int, gpus: int, unit: Unit, most: int, local: bool) -> tuple[int, int, int]:
        if local and unit not in self._ideal:
            if len(self._ideal) >= _CACHE_SIZE:
                self._ideal.clear()
            self._ideal[unit] = (self._cut(self._cores, self._gpus, unit.pieces) or _NONE)[2]
        left_cores, left_gpus, done = cores, gpus, 0
        while done < most:
            cut = self._cut(left_cores, left_gpus, unit.pieces)
            if cut is None or (local and cut[2] > self._ideal[unit]):
                break
            left_cores ^= cut[0]
            left_gpus ^= cut[1]
            done += 1
        return cores ^ left_cores, gpus ^ left_gpus, done

    def _cut(self, cores: int, gpus: int, pieces: tuple[Piece, ...]) -> _Cut | None:
        left_cores, left_gpus, reach = cores, gpus, 0
        for piece in pieces:
            domains = self._ranked_domains(left_cores, piece) if piece.domain else []
            for _ in range(piece.count):
                if piece.domain:
                    cut = self._cut_domain(left_cores, left_gpus, piece, domains)
                else:
                    cut = self._cut_slot(left_cores, left_gpus, piece.cores, piece.gpus)
                if cut is None:
                    return None
                left_cores ^= cut[0]
                left_gpus ^= cut[1]
                reach += cut[2]
        return cores ^ left_cores, gpus ^ left_gpus, reach

    def _ranked_domains(self, cores: int, piece: Piece) -> list[Masks]:
        """The tightest last, judged also by the domains around each, so that those stay whole."""

        def room(domain: Masks) -> list[int]:
            around = [masks[0] for tier in self._tiers for masks in tier if masks[0] & domain[0] == domain[0]]
            return [(cores & mask).bit_count() for mask in around]

        return sorted(self.domains.get(piece.domain, ()), key=room)[::-1]

    def _cut_domain(self, cores: int, gpus: int, piece: Piece, untried: list[Masks]) -> _Cut | None:
        while untried:
            domain_cores, domain_gpus = untried.pop()
            cut = self._cut(cores & domain_cores, gpus & domain_gpus, piece.inner)
            if cut and not piece.whole:
                return cut
            if cut and not domain_cores & ~cores and not domain_gpus & ~gpus:
                return domain_cores, domain_gpus, 0
        return None

    def _cut_slot(self, cores: int, gpus: int, want_cores: int, want_gpus: int) -> _Cut | None:
        """From the tightest of the smallest domains that hold the slot with its GPUs linked at their best."""
        if gpus.bit_count() < want_gpus:
            return None
        links = self._links if want_gpus else None
        best_score = links.best(gpus, want_gpus, gpus)[0] if links and want_gpus > 1 else 0
        for height, tier in enumerate(self._tiers):
            best = None
            for domain_cores, domain_gpus in tier:
                free_cores = (cores & domain_cores).bit_count()
                if free_cores < want_cores or (free_gpus := (gpus & domain_gpus).bit_count()) < want_gpus:
                    continue
                score, cut, chosen = links.best(gpus & domain_gpus, want_gpus, gpus) if links else _NONE
                if score >= best_score and (best is None or (cut, free_gpus, free_cores) < best[:3]):
                    best = (cut, free_gpus, free_cores, domain_cores, chosen or gpus & domain_gpus)
            if best:
                chosen = lowest(best[4], want_gpus)
                cores &= best[3]
                taken = self._near(cores, want_cores, chosen) if height else lowest(cores, want_cores)
                return taken, chosen, height
        return None

    def _near(self, cores: int, count: int, gpus: int) -> int:
        """Cores from few of the smallest domains, beginning with those of the GPUs."""
        leaves = sorted(self._tiers[0], key=lambda leaf: (not leaf[1] & gpus, -(leaf[0] & cores).bit_count()))
        taken = 0
        for leaf_cores, _ in [*leaves, (cores, 0)]:
            here = cores & leaf_cores & ~taken
            taken |= lowest(here, min(here.bit_count(), count - taken.bit_count()))
        return taken

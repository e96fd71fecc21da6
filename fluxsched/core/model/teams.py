"""Teams, caps and fair share as the core is told them: users by id, and amounts as integers."""

from msgspec import Struct

NODES, CORES, GPUS, MEMORY = "nodes", "cores", "gpus", "memory"
MODEL = "gpu_models."  # followed by a node property: the GPUs on such nodes
COUNT = "counts."  # followed by the count's name

Limits = tuple[tuple[str, int], ...]
"""The most of each resource named. Cores and GPUs are in thousandths, and memory is in MiB."""


def scale(resource: str) -> int:
    """How many of a resource's integer units make one."""
    return 1000 if resource in (CORES, GPUS) or resource.startswith(MODEL) else 1


def in_units(amounts: dict[str, int]) -> dict[str, float]:
    """As users count them: whole cores and GPUs."""
    return {resource: amount / scale(resource) for resource, amount in amounts.items()}


class Team(Struct, frozen=True, array_like=True):
    name: str
    users: tuple[int, ...] = ()
    quota: Limits = ()  # its own, with that of the teams below it
    limit: Limits = ()  # the most that it holds with what it borrows
    weight: float = 1.0
    parent: str = ""
    namespaces: tuple[str, ...] = ()  # of Kubernetes


class AccountSettings(Struct, frozen=True, array_like=True):
    teams: tuple[Team, ...] = ()  # in the order of the file, which decides a user's first team
    caps: Limits = ()  # for each user
    user_caps: tuple[tuple[int, Limits], ...] = ()  # each stands in place of `caps`
    fair_share: bool = False  # between users; teams always share by weight
    half_life: float = 7 * 86400.0
    gpu_weight: float = 10.0  # cores that weigh as much as one GPU
    owners: tuple[int, ...] | None = None  # who may name any team; None: whoever submits has checked

    def __bool__(self) -> bool:
        return bool(self.teams or self.caps or self.user_caps or self.fair_share)

"""Quotas, limits and caps in the words that users read."""

from collections.abc import Iterator

from fluxsched.core.accounts.account import Account
from fluxsched.core.accounts.directory import Directory
from fluxsched.core.accounts.footprint import Footprint
from fluxsched.core.accounts.gauge import Bound, Gauge
from fluxsched.core.model.teams import COUNT, GPUS, MEMORY, MODEL, scale
from fluxsched.formats.memory import format_memory


def figure(resource: str, amount: int) -> str:
    if resource == MEMORY:
        return format_memory(amount)
    return f"{amount / scale(resource):.3f}".rstrip("0").rstrip(".")


def amount_of(resource: str, amount: int) -> str:
    """Such as `4 GPUs`, `0.5 h100 GPUs` or `2 solver`."""
    if resource == MEMORY:
        noun = "of memory"
    elif resource.startswith(COUNT):
        noun = resource.removeprefix(COUNT)
    else:
        noun = f"{resource.removeprefix(MODEL)} GPUs" if resource.startswith(MODEL) else resource
        noun = ("GPUs" if noun == GPUS else noun).removesuffix("s" if amount == scale(resource) else "")
    return f"{figure(resource, amount)} {noun}"


def _bound(gauge: Gauge) -> str:
    most = amount_of(gauge.resource, gauge.most)
    if gauge.bound is Bound.SPARE:
        return f"the {most} that no team's quota covers{f' in {gauge.team}' * bool(gauge.team)}"
    return f"{gauge.team or 'its user'}'s {gauge.bound.value} of {most}"


def never(account: Account, demand: Footprint) -> str:
    """Why the job is over a limit or cap by itself, or nothing."""
    for gauge in account.on_chain:
        if gauge.hard and (needed := demand.amounts.get(gauge.resource, 0)) > gauge.most:
            whose, most = gauge.team or "its user", figure(gauge.resource, gauge.most)
            return (
                f"it needs {amount_of(gauge.resource, needed)}, and {whose}'s {gauge.bound.value} is {most}"
            )
    return ""


def waits_for(gauge: Gauge) -> str:
    """Without the figures that change, so that it seldom has to be sent again."""
    if gauge.bound is Bound.CAP:
        return f"its user is at the cap of {amount_of(gauge.resource, gauge.most)}"
    return f"it would go over {_bound(gauge)}{'' if gauge.hard else ', and is not preemptible'}"


def in_figures(gauge: Gauge, demand: Footprint, alone: bool = True) -> str:
    """Such as `it waits for quota: vision holds 4 of its 4 GPUs, and it needs 1`."""
    resource, most = gauge.resource, amount_of(gauge.resource, gauge.most)
    held = figure(resource, gauge.held.amount)
    if gauge.bound is Bound.QUOTA:
        text = f"{gauge.team} holds {held} of its {most}"
    elif gauge.bound is Bound.SPARE:
        text = f"jobs without a quota hold {held} of {_bound(gauge)}"
    else:
        text = f"{gauge.team or 'its user'} holds {held} of the {gauge.bound.value} of {most}"
    if alone:
        text = f"it waits for {f'a {gauge.bound.value}' if gauge.hard else 'quota'}: {text}"
    if alone and not gauge.hard and gauge.firm.amount != gauge.held.amount:
        text += f", {figure(resource, gauge.firm.amount)} in jobs that cannot be preempted"
    needed = demand.amounts.get(resource)
    return f"{text}, and it needs {figure(resource, needed)}" if needed else text


def missing_resources(directory: Directory, capacity: dict[str, int]) -> list[str]:
    """The counts and GPU models that the settings name, and the machine has none of."""
    return [each for each in directory.resources if each.startswith((COUNT, MODEL)) and each not in capacity]


def oversold(directory: Directory, capacity: dict[str, int]) -> Iterator[str]:
    """A warning for each sum of quotas that cannot be kept."""
    for parent, divided in directory.divided.items():
        whole = directory.quotas[parent] if parent else capacity
        for resource, total in divided.items():
            if total > (there := whole.get(resource, 0)):
                teams, has = (f"the teams in {parent}", parent) if parent else ("the teams", "the machine")
                yield (
                    f"the quotas of {teams} add up to {amount_of(resource, total)}, "
                    f"and {has} has {figure(resource, there)}: not all of them can be used at once"
                )

"""Teams for tests of the core."""

from fluxsched.core import AccountSettings, Team
from fluxsched.core.model.teams import scale
from tests.core.world import World, machine

VISION, SPEECH, ROBOTS, NOBODYS = 1, 2, 3, 9


def limits(**amounts):
    named = {name.replace("__", "."): amount for name, amount in amounts.items()}
    return tuple((name, round(amount * scale(name))) for name, amount in named.items())


def team(name, *users, limit=None, weight=1, parent="", **quota):
    return Team(name, users, limits(**quota), limits(**limit or {}), weight, parent)


def accounts(*teams, caps=None, **keys):
    return AccountSettings(teams, limits(**caps or {}), owners=(0,), **keys)


def gpu_nodes(count, **keys):
    return machine((f"0-{count - 1}", "0-7", "0-3"), **keys)


def two_teams(**settings):
    """Each owns one of two nodes of four GPUs."""
    teams = accounts(team("vision", VISION, gpus=4), team("speech", SPEECH, gpus=4))
    return World(gpu_nodes(2), accounts=teams, **settings)


def gpus(count):
    """On one node."""
    return f"slot/[core;gpu={count}]"


def loose(mode="cancel", after=0, **sched):
    return {"preemptible_after": after, "sched": {"preempt": mode, **sched}}


def told_to_go(world):
    return [job for job in world.having("running") if {"Evict", "Hibernate"} & set(job.told)]

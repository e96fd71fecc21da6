"""Random work with shares, counts, drives and drains, against brute force and the site's own ledger."""

import os
import random
from math import inf

import pytest

from fluxsched.core import POLICIES
from tests.resources.oracle import fits, random_site, random_want
from tests.resources.site import inventory, node

SEEDS = range(int(os.environ.get("FLUXSCHED_TEST_SEEDS", 6)))


def offer(site, want, duration=3600, sched=None, **keys):
    job = site.offer(want.resources, duration, sched=want.sched | (sched or {}), **keys)
    job.want = want
    return job


def submit(site, want, *args, **keys):
    site.tell((job := offer(site, want, *args, **keys)).submit)
    return job


def drain_or_undrain(site, rng):
    key = rng.choice([key for key in site.sizes if key[1] in ("gpu", "ssd")])
    site.drain(*key, drained=key not in site.drained)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_starts_exactly_when_it_fits_and_is_denied_exactly_when_it_never_can(seed):
    rng = random.Random(seed)
    site = random_site(rng)
    for _ in range(25):
        want, drained = random_want(rng), site.drained
        now = fits([want], site, site.free_now())
        site.drained = set()
        ever = fits([want], site, site.sizes)
        site.drained = drained
        job = submit(site, want)
        assert job.state == ("running" if now else "waiting" if ever else "denied"), (want, job)
        assert not now or want.is_met_by(job.held), (want, job.held)
        site.cancel(job)
        if rng.random() < 0.3 and site.having("running"):
            site.free(rng.choice(site.having("running")))
        if rng.random() < 0.15:
            drain_or_undrain(site, rng)
        if rng.random() < 0.1:
            site.restart()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gang_starts_when_its_members_fit_together(seed):
    rng = random.Random(seed)
    site = random_site(rng)
    for number in range(8):
        wants = [random_want(rng)._replace(count=rng.choice([1, 1, 2])) for _ in range(2)]
        wants = rng.choice([wants, wants[:1] * 3, [*wants, wants[0]._replace(count=1)]])
        now = fits(wants, site, site.free_now())
        members = [offer(site, want, sched={"gang": {"name": number, "min": len(wants)}}) for want in wants]
        site.tell(*(job.submit for job in members))
        (state,) = {job.state for job in members}
        if state == "running":
            assert now and all(job.want.is_met_by(job.held) for job in members)
        elif now:  # the exact search places nodes first, and then may find their chassis short
            assert state == "waiting" and any(want.drives for want in wants), members
        for job in members:
            site.cancel(job)
        site.free(*(job for job in site.having("running") if rng.random() < 0.6))
        if rng.random() < 0.2:
            drain_or_undrain(site, rng)


def earliest_start(site, job):
    running = site.having("running")
    for time in sorted({site.now, *(each.expiration for each in running)}):
        if fits([job.want], site, site.free_now([each for each in running if each.expiration <= time])):
            return time
    return inf


@pytest.mark.parametrize("policy", ["easy", "conservative", "hybrid"])
@pytest.mark.parametrize("seed", SEEDS[::3])
def test_backfill_never_delays_the_first_job_in_line(seed, policy):
    rng = random.Random(seed)
    site, promised = random_site(rng, policy=policy), {}
    for step in range(60):
        if step < 30:
            site.advance(1e-3)
            submit(site, random_want(rng), rng.choice([60, 300, 1000, 3000]) + step)
        if step >= 30 or rng.random() < 0.3:
            site.next_end()
        waiting = site.having("waiting")
        if waiting and (policy == "easy" or len(waiting) == 1):  # else later jobs have promises too
            promised.setdefault(waiting[0], earliest_start(site, waiting[0]))
    assert promised and not site.having("waiting")
    assert all(job.start <= time for job, time in promised.items())


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", SEEDS[::6])
def test_nothing_is_given_twice_or_lost_through_preemption_changes_and_restarts(seed, policy):
    rng = random.Random(f"{seed}{policy}")
    site = random_site(rng, policy=policy)
    for step in range(70):
        dice, running = rng.random(), site.having("running")
        if dice < 0.5:
            terms = {"preempt": rng.choice(["cancel", "pause"])}
            terms |= {"gang": {"name": step // 8, "min": 2, "timeout": 100}} if rng.random() < 0.2 else {}
            system = {"preemptible_after": 0} if rng.random() < 0.6 else {}
            submit(
                site, random_want(rng), rng.choice([100, 1000]), terms, priority=rng.randint(1, 4), **system
            )
        elif dice < 0.7 and running:
            site.free(*([job for job in running if "Evict" in job.told] or [rng.choice(running)]))
        elif dice < 0.78:
            drain_or_undrain(site, rng)
        elif dice < 0.82:
            site.add(inventory(counts={"solver": rng.randint(2, 4)}))
        elif dice < 0.85:
            site.add(
                inventory(node(2, 2, counts={"nic": 2}, memory=4096), first=len(site.core.cluster.ranks))
            )
        elif dice < 0.9:
            site.annotate()
            site.advance(30)
        else:
            site.restart() if dice < 0.95 else site.split()
    for key in list(site.drained):
        site.undrain(*key)
    site.advance(200)
    while running := site.having("running"):
        site.free(*running)
        site.advance(200)
    assert not site.having("waiting")
    assert not site.core.state.timeline.view.held() and not [key for key in site.notes if "policy" not in key]

import json
import math

from fluxsched.core.model.orders import QueuedJob
from fluxsched.core.policies.swift import Swift


def job(limit=3600.0, cores=1, user=1, gpus=0, submitted=0.0):
    return QueuedJob(1, user, 16, submitted, limit, 0, cores, gpus, "")


def test_short_and_narrow_jobs_rank_first():
    swift = Swift()
    jobs = [job(60), job(3600), job(3600, cores=8), job(math.inf, cores=8)]
    ranks = [swift.rank(each) for each in jobs]
    assert ranks == sorted(set(ranks)) and math.isfinite(ranks[-1])


def test_a_user_whose_jobs_end_early_goes_ahead_of_one_whose_jobs_do_not():
    swift = Swift()
    swift.observe(job(user=1), 0, 3600)
    swift.observe(job(user=2), 0, 20)
    assert swift.rank(job(user=2)) < swift.rank(job(user=3)) < swift.rank(job(user=1))
    assert swift.rank(job(7200, user=2)) < swift.rank(job(7200, user=1))


def test_jobs_without_a_limit_are_ranked_by_their_users_past():
    swift = Swift()
    swift.observe(job(math.inf, user=1), 0, 50_000)
    swift.observe(job(math.inf, user=2), 0, 5)
    assert swift.rank(job(math.inf, user=2)) < swift.rank(job(math.inf, user=1))


def test_wide_jobs_and_brief_jobs_are_overdue_sooner():
    swift = Swift()
    widest, narrow = swift.age_limit(job(cores=100, gpus=8)), swift.age_limit(job())
    assert 0 < swift.age_limit(job(300)) < widest < narrow <= 3 * 86400
    assert swift.age_limit(job(gpus=8)) == widest


def test_the_age_limit_rises_with_the_waits_on_this_machine_up_to_three_days():
    swift = Swift()
    limits = [swift.age_limit(job(cores=1000))]
    for now in (1e4, 1e5, 1e7):
        swift.observe(job(submitted=0.0), now, now + 100)
        limits.append(swift.age_limit(job(cores=1000)))
    assert limits == sorted(set(limits))
    assert 2 * 86400 < swift.age_limit(job()) <= 3 * 86400


def test_the_state_is_bounded_plain_data_that_restores_the_same_answers():
    swift = Swift()
    swift.age_limit(job(cores=64, submitted=5000.0))
    for user in range(6000):
        swift.observe(job(user=user), 0, user % 3600)
    state = json.loads(json.dumps(swift.state()))
    assert len(state["run_times"]) < 10_000
    restored = Swift()
    restored.restore(state)
    probe = job(cores=4, user=5999)
    assert restored.rank(probe) == swift.rank(probe) != Swift().rank(probe)
    assert restored.age_limit(probe) == swift.age_limit(probe)


def test_the_state_in_a_journal_of_version_1_is_restored():
    swift = Swift()
    swift.restore({"widest": [4, 8, 1], "clock": 9.0, "longest_wait": 3600.0, "habits": [[1, 60.0, -1.0]]})
    assert swift.age_limit(job(cores=8)) == 3600

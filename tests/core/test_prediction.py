import json
import math

from fluxsched.core import QueuedJob
from fluxsched.core.policies.prediction import RunTimePredictor, StartPredictor


def job(limit=3600.0, cores=1, user=1):
    return QueuedJob(1, user, 16, 0.0, limit, 0, cores, 0, "")


def taught(*runs):
    predictor = RunTimePredictor()
    for each, ran in runs:
        predictor.observe(each, ran)
    return predictor


def test_the_prediction_settles_on_a_steady_run_time_and_never_passes_the_limit():
    predictor = taught(*[(job(), 900)] * 30)
    assert 850 < predictor.predict(job()) <= 900
    assert predictor.predict(job(60)) <= 60
    assert math.isfinite(predictor.predict(job(math.inf)))


def test_one_early_failure_counts_for_much_and_then_fades():
    steady = [(job(), 3000)] * 30
    assert taught(*steady, (job(), 2)).predict(job()) < 60
    assert taught((job(), 2), *steady).predict(job()) > 2000


def test_the_closest_history_counts_most_and_other_users_not_at_all():
    predictor = taught(*[(job(cores=1), 20), (job(cores=64), 3000), (job(7200), 7000)] * 20)
    narrow, unseen, wide = (predictor.predict(job(cores=cores)) for cores in (1, 8, 64))
    assert narrow < unseen < wide < predictor.predict(job(7200))
    assert predictor.predict(job(user=2)) == RunTimePredictor().predict(job(user=2))


def test_the_state_is_bounded_plain_data_that_goes_on_learning_alike():
    predictor = taught(*((job(user=user), user % 3600) for user in range(10_000)))
    state = json.loads(json.dumps(predictor.state()))
    restored, probe = RunTimePredictor(state), job(user=9_999)
    for each in predictor, restored:
        each.observe(probe, 50)
    assert len(state) < 10_000 and restored.state() == predictor.state()
    assert restored.predict(probe) == predictor.predict(probe) != RunTimePredictor().predict(probe)


def test_a_likely_start_is_the_usual_share_of_the_first_estimates_wait():
    predictor = StartPredictor()
    for job_id in range(20):
        assert predictor.likely(5000, 5400) == (5100 if job_id >= 8 else None)
        predictor.told(job_id, 100, 1100)
        predictor.told(job_id, 300, 400)
        predictor.started(job_id, 9000 if job_id == 3 else 350)
    for job_id in range(50):
        predictor.told(job_id, 0, 100)
        predictor.started(job_id, 120)
    assert predictor.likely(5000, 5400) is None

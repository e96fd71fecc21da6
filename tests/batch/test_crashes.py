"""A pipeline of 200 tasks, with failures and retries, while the daemon and the launcher are killed."""

import os
import random
import signal
import time
from collections import defaultdict
from contextlib import closing, suppress

from tests.batch.conftest import Lab
from tests.daemon.running import until

SEED = int(os.environ.get("CRASH_SEED", 1))
KILLS = int(os.environ.get("CRASH_KILLS", 4))
RETRIES = 2
# A task fails as many times as its index leaves over from MODULUS. It logs its start and its end.
TASK = """
echo $FLUXSCHED_JOB_ID $FLUXSCHED_ATTEMPT start >> ledger
code=$((FLUXSCHED_ATTEMPT <= FLUXSCHED_ARRAY_INDEX % MODULUS ? 3 : 0))
sleep 0.00$((FLUXSCHED_ARRAY_INDEX % 10))
echo $FLUXSCHED_JOB_ID $FLUXSCHED_ATTEMPT $code >> ledger
exit $code
"""


def test_every_attempt_is_accounted_for(tmp_path):
    dice = random.Random(SEED)
    with closing(Lab(tmp_path)) as lab:

        def stage(tasks, modulus, **after):
            return lab.batch(
                TASK.replace("MODULUS", str(modulus)), array=range(tasks), retries=RETRIES, **after
            )

        prepare = stage(80, 2)
        train = stage(80, 4, after_ok=prepare)  # every fourth uses up its retries
        publish = stage(10, 1, after_ok=train)
        rescue = stage(20, 3, after_fail=train)
        report = stage(10, 1, after_any=[*publish, *rescue])
        everything = range(prepare[0], report[-1] + 1)

        for number, lines in enumerate(sorted(dice.sample(range(1, 700), KILLS))):
            until(lambda: lab.read("ledger").count("\n") >= lines, 60)  # noqa: B023
            time.sleep(dice.random() / 100)
            victims = [{"daemon"}, {"launcher"}, {"daemon", "launcher"}][number % 3]
            if "launcher" in victims:
                with suppress(ProcessLookupError):
                    os.kill(until(lab.launcher), signal.SIGKILL)
            if "daemon" in victims:
                lab.daemon.restart()
        lab.client.join(everything, timeout=120)
        records = {job_id: lab.client.job(job_id) for job_id in everything}

    ledger = [line.split() for line in lab.read("ledger").splitlines()]
    seen, place = defaultdict(list), defaultdict(list)
    for at, (job_id, attempt, what) in enumerate(ledger):
        seen[int(job_id)].append((int(attempt), what))
        place[int(job_id)].append(at)
    for tasks, modulus in (prepare, 2), (train, 4), (rescue, 3), (report, 1):
        for index, job_id in enumerate(tasks):
            codes = ([3] * (index % modulus) + [0])[: RETRIES + 1]
            job = records[job_id]
            assert seen[job_id] == [
                (at, what) for at, code in enumerate(codes, 1) for what in ("start", str(code))
            ]
            assert [each.exit_code for each in (*job.attempts, job)] == codes and job.attempt == len(codes)
            assert all(os.path.exists(each.log) for each in (*job.attempts, job))
    assert {(records[job_id].cause, job_id in seen) for job_id in publish} == {("dependency", False)}
    for earlier, later in (prepare, train), (train, rescue), (rescue, report):
        assert max(place[job_id][-1] for job_id in earlier) < min(place[job_id][0] for job_id in later)
    assert len(everything) == 200 and not lab.daemon.logged("failed")

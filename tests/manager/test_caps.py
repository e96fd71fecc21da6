"""Caps move a split in each user's queue, which must stand where a whole pass would put it."""

import random

import pytest

from fluxsched.api.schema.rpc import ApiError
from fluxsched.formats.idset import format_mask
from fluxsched.manager.caps import Admission
from fluxsched.manager.settings import Caps
from tests.manager.desk import Desk, resource_set


def one_pass(jobs, cores, gpus):
    """The waiting jobs that fit under the cap."""
    cores -= sum(job.cores for job in jobs if job.R)
    gpus -= sum(job.gpus for job in jobs if job.R)
    admitted = set()
    for job in sorted(jobs, key=lambda job: (-job.priority, job.id)):
        if job.R or job.held:
            continue
        if job.gpus > gpus:
            gpus = 0
        elif job.cores > cores:
            break
        else:
            cores, gpus = cores - job.cores, gpus - job.gpus
            admitted.add(job.id)
    return admitted


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_that_of_a_whole_pass(seed):
    chance, desk = random.Random(seed), Desk(caps=Caps(cores=9, gpus=3))
    manager = desk.manager
    for _ in range(400):
        for _ in range(chance.randint(1, 3)):
            job = chance.choice([*manager.index.jobs.values(), *[None] * 6])
            if job is None:
                size = {"cores": chance.randint(1, 4), "gpus": chance.randint(0, 2)}
                desk.submit(priority=chance.choice([15, 16, 17]), **size)
            elif chance.random() < 0.5 or job.record.R:
                manager.finish(job, "cancelled", desk.now)
            elif chance.random() < 0.3:
                manager.hold(job, not job.record.held)
            else:
                desk.sent()
                if manager.wants_resources(job):
                    cores, gpus = (format_mask(2**count - 1) for count in job.size[1:])
                    desk.grant(job, core=cores, gpu=gpus)
        desk.sent()
        asked = {job_id for job_id, job in manager.index.jobs.items() if manager.wants_resources(job)}
        assert asked == one_pass([job.record for job in manager.index.jobs.values()], 9, 3)


def test_a_release_moves_one_job_however_many_wait(monkeypatch):
    desk = Desk(caps=Caps(cores=1))
    running = desk.run()
    for _ in range(500):
        desk.submit()
    desk.sent()
    moved, put = [], Admission._put
    monkeypatch.setattr(Admission, "_put", lambda *arguments: moved.append(put(*arguments)))
    desk.manager.release(running, desk.now)
    assert desk.told() == [("free", 1), ("alloc", 2)] and len(moved) == 1


def test_a_gang_passes_with_its_smaller_members_and_is_denied_when_only_too_large_ones_are_left():
    desk = Desk(caps=Caps(cores=4))
    gang = {"sched": {"gang": {"name": "g", "min": 2}}}
    small, other, large, larger = (desk.submit(cores=cores, system=gang) for cores in (1, 1, 4, 3))
    desk.manager.finish(other, "cancelled", desk.now)
    assert desk.told() == [("alloc", small.record.id), ("alloc", larger.record.id)]
    desk.manager.finish(small, "cancelled", desk.now)
    desk.sent()
    assert (large.record.state, larger.record.state) == ("denied", "denied")
    assert large.record.note == "the gang can never run: it needs 7 cores, and its user's cap is 4"


def test_a_whole_node_counts_as_the_smallest_that_could_be_granted():
    inventory = resource_set("0-3", "0-7", "0-3", "n[0-5]", properties={"h100": "0-3"})
    inventory["execution"]["R_lite"].append({"rank": "4-5", "children": {"core": "0-1"}})
    desk = Desk(inventory=inventory, caps=Caps(gpus=8))
    assert desk.submit(nodes=2, exclusive=True).size == (2, 4, 0)
    assert desk.submit(nodes=2, exclusive=True, gpus=1).size == (2, 16, 8)
    with pytest.raises(ApiError, match="it needs 16 GPUs, and its user's cap is 8"):
        desk.submit(nodes=4, exclusive=True, requires=["h100"])

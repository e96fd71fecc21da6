import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from fluxsched.client import FluxschedError
from fluxsched.formats.idset import format_idset
from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.manager.lookup import outcome
from fluxsched.manager.manager import Manager
from fluxsched.manager.settings import ManagerSettings
from fluxsched.manager.store import Store
from tests.manager.desk import Desk, resource_set


@pytest.fixture
def path(tmp_path):
    """A store with a running job on n0, 200 finished ones, n2 drained and n3 shrunk."""
    desk = Desk()
    desk.run(name="kept")
    for _ in range(200):
        desk.sleep(1)
        desk.manager.release(desk.run(), desk.now)
    targets = desk.manager.targets
    targets.drain(targets.select("2"), "fan")
    targets.shrink(targets.select("3"))
    desk.manager.targets_changed()
    with closing(Store(tmp_path / "jobs.sqlite")) as store:
        store.save(desk.manager.index.take_changes())
    return store.path


def load(path):
    with closing(Store(path)) as store:
        return store.load()


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


def test_jobs_and_marks_come_back(path):
    desk = Desk(load(path))
    assert [job.record.name for job in desk.manager.index.jobs.values()] == ["kept"]
    assert format_idset(desk.manager.targets.up) == "0-1"
    assert list(desk.manager.index.running) == [1] and desk.submit().record.id == 202


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (lambda path: overwrite(path, 5 * 4096, b"\xff" * 4096), "damaged"),
        (lambda path: execute(path, "UPDATE jobs SET body = x'7b' WHERE id = 1"), "damaged"),
        (lambda path: execute(path, "DROP TABLE parts"), "damaged"),
        (lambda path: execute(path, "PRAGMA application_id = 1"), "another program's"),
        (lambda path: execute(path, "PRAGMA user_version = 3"), "format version 3.*upgrade"),
    ],
)
def test_an_unfit_store_is_refused_and_left_as_it_is(path, spoil, complaint):
    spoil(path)
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    with pytest.raises(FluxschedError, match=complaint):
        Store(path)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


def test_a_store_that_another_program_writes_is_refused(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(FluxschedError, match="in use"):
            Store(path)


def test_pruning_goes_by_age_and_by_number_and_spares_active_jobs(path):
    with closing(Store(path)) as store:
        store.prune(before=1050.5, keep=1000)
        assert len(store.finished(None, 1000)) == 150
        store.prune(before=0, keep=2)
        assert [job.record.id for job in store.finished(None, 1000)] == [201, 200]
        store.prune(before=1e9, keep=0)
        assert store.job(1) and not store.job(201) and store.load().next_id == 202


def test_marks_follow_their_hosts_into_a_new_inventory(path):
    targets = Desk(load(path), resource_set("0-4", hosts="n0,new,n[1-3]")).manager.targets
    assert (format_idset(targets.drained["fan"]), format_idset(targets.shrunk)) == ("2", "3")


@pytest.mark.parametrize(
    "inventory", [resource_set(hosts="m[0-3]"), resource_set(core="1-3"), resource_set("1-3")]
)
def test_an_inventory_without_a_running_jobs_resources_needs_a_reset(path, inventory):
    with pytest.raises(FluxschedError, match=r"job 1 on n.*--reset-resources"):
        Desk(load(path), inventory)
    manager = Desk(load(path), inventory, reset=True).manager
    assert manager.index.changes.jobs[1].record.cause == "inventory" and not manager.targets.shrunk


def test_a_store_of_version_1_is_converted_whole(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "released/f20b54b/state/jobs.sqlite", tmp_path))

    def rows(query):
        with closing(sqlite3.connect(path)) as db:
            return db.execute(query).fetchall()

    kept = "SELECT id, user, key, ended, body FROM jobs", "SELECT * FROM parts WHERE name = 'accounts'"
    before, ((targets,),) = list(map(rows, kept)), rows("SELECT body FROM parts WHERE name = 'targets'")
    with closing(Store(path)) as store:
        ended, saved = store.finished(None, 100), store.load()
        assert ended and store.outcomes(0, 10**6) == {job.record.id: outcome(job.record) for job in ended}
    assert list(map(rows, kept)) == before and rows("PRAGMA user_version") == [(2,)]
    drained = {key[1:]: {"ranks": mark.ranks, "hosts": mark.hosts} for key, mark in saved.drained.items()}
    assert drained and drained == json.loads(targets)["drained"]
    assert saved.shrunk.hosts == json.loads(targets)["shrunk"]["hosts"]


def test_jobs_outlast_a_start_that_discovers_no_gpus(tmp_path):
    desk = Desk()
    running, waiting = desk.submit(gpus=1), desk.submit(gpus=1)
    desk.sent()
    desk.grant(running, gpu="0")
    with closing(Store(tmp_path / "jobs.sqlite")) as store:
        store.save(desk.manager.index.take_changes())
        without = parse_resource_set(resource_set(gpu=""))
        manager = Manager(without, ManagerSettings(), store.load(), desk.now, discovered=True)
    running, waiting = manager.index.jobs.values()
    assert running.record.R and not manager.wants_resources(waiting)
    assert "GPUs were not found" in waiting.record.reason_pending

"""Against the results of the pyss simulator. The longer logs are in bench/replay.py."""

import csv
import gzip

import pytest

from bench.replay import DATA, LEARNED, REFERENCE

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the logs in ../shared/data")

KTH = DATA / "swf/KTH-SP2.swf.gz"


def test_fcfs_gives_every_published_start(replay):
    with gzip.open(DATA / "swf/KTH-SP2.fcfs.csv.gz", "rt") as file:
        published = {row["job_id"]: float(row["start"]) for row in csv.DictReader(file)}
    _, rows = replay(KTH, "--policy", "fcfs")
    assert {name: row["start"] for name, row in rows.items()} == published


@pytest.mark.parametrize(("policy", "within"), [("easy", 0.03), ("sjbf", 0.03), ("conservative", 0.1)])
def test_backfill_is_close_to_the_published_figures(replay, policy, within):
    figures, _ = replay(KTH, "--policy", policy)
    wait, slowdown, _ = REFERENCE["KTH-SP2", policy]
    assert figures["mean_wait"] == pytest.approx(wait, rel=within)
    assert figures["mean_bounded_slowdown"] == pytest.approx(slowdown, rel=within)


def test_swift_beats_the_published_learned_policy(replay):
    figures, _ = replay(KTH, "--policy", "swift")
    assert figures["mean_bounded_slowdown"] < LEARNED["KTH-SP2"]
    assert figures["max_wait"] <= 1.5 * REFERENCE["KTH-SP2", "easy"][2]


@pytest.mark.parametrize(
    ("name", "jobs", "skipped"),
    [
        ("swf/HPC2N-first3170.swf.gz", 3145, 25),
        ("slurm/sacct-sonar.txt", 87, 214),
        ("slurm/sacct-gcm-all-fields.txt", 1, 67),
        ("slurm/sacct-gcm-multiple-multiline.txt", 2, 4),
        ("slurm/sacct-gcm-output-invalid-utf8.txt", 2, 9),
    ],
)
def test_real_files_replay(replay, name, jobs, skipped):
    figures, _ = replay(DATA / name)
    assert (figures["jobs"], figures["skipped"]) == (jobs, skipped)

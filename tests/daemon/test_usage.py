"""The history of usage: its sums over any period, through crashes and the merging of old spans."""

import asyncio
import random
import sqlite3

import pytest

from fluxsched.core import AccountSettings, Directory
from fluxsched.daemon.usage.history import History
from fluxsched.daemon.usage.meter import Held
from fluxsched.formats.errors import FluxschedError

HOUR, DAY = 3600, 86400
LONG_AGO = 1_600_000_000 // DAY * DAY
TWO_GPUS = Held(1, 4000, 2000)


def opened(folder):
    return History(folder, Directory(AccountSettings()))


def hours(history, by="team", since=None, until=None):
    rows = asyncio.run(history.report(by, since, until, 10))
    return {name: (round(row.gpu_hours, 6), row.jobs) for name, row in rows.items()}


def ran(history, job, team, start, end, held=TWO_GPUS):
    history.meter.hold(job, (team, 7), held, start, start)
    history.meter.release(job, end)
    history.meter.told_until = end


def test_a_period_counts_the_part_of_each_job_that_lies_in_it(tmp_path):
    history = opened(tmp_path)
    ran(history, 1, "vision", LONG_AGO, LONG_AGO + 10 * HOUR)
    ran(history, 2, "speech", LONG_AGO + 400 * DAY, LONG_AGO + 400 * DAY + HOUR, Held(1, 1000, 250))
    assert hours(history) == {"vision": (20, 1), "speech": (0.25, 1)}
    assert hours(history, "user") == {7: (20.25, 2)}
    assert hours(history, since=LONG_AGO + HOUR, until=LONG_AGO + 4 * HOUR) == {"vision": (6, 0)}
    assert hours(history, until=LONG_AGO) == {}


def test_a_crash_counts_a_job_that_runs_on_once_and_one_that_has_ended_up_to_the_crash(tmp_path):
    history = opened(tmp_path)
    history.meter.hold(1, ("goes on", 7), TWO_GPUS, LONG_AGO, LONG_AGO)
    history.meter.hold(2, ("ended", 7), TWO_GPUS, LONG_AGO, LONG_AGO)
    history.meter.told_until = LONG_AGO + HOUR
    history.save()
    history = opened(tmp_path)
    history.meter.hold(1, ("goes on", 7), TWO_GPUS, LONG_AGO, LONG_AGO + 3 * HOUR)
    history.meter.hold(3, ("unheard of", 7), TWO_GPUS, LONG_AGO + 2 * HOUR, LONG_AGO + 3 * HOUR)
    history.meter.keep_only([], LONG_AGO + 4 * HOUR)
    assert hours(history) == {"goes on": (8, 1), "ended": (2, 1), "unheard of": (4, 1)}


def test_merging_old_spans_keeps_each_hours_sum(tmp_path):
    history, chance, now = opened(tmp_path), random.Random(1), LONG_AGO
    for job in range(600):
        start = now + chance.uniform(1, 20)
        ran(history, job, "vision", start, now := start + chance.uniform(1, 60))
    periods = [(LONG_AGO + hour * HOUR, LONG_AGO + (hour + 1) * HOUR) for hour in range(8)]
    before = [hours(history, "team", *period) for period in periods]
    asyncio.run(history.merge_old(now + 3 * DAY))
    assert [hours(history, "team", *period) for period in periods] == before
    history.close()
    assert (
        sqlite3.connect(tmp_path / "usage.sqlite").execute("SELECT count(*) FROM spans").fetchone()[0] <= 16
    )


def test_usage_counts_half_after_a_half_life(tmp_path):
    history = opened(tmp_path)
    ran(history, 1, "vision", LONG_AGO, LONG_AGO + 7 * DAY)
    averages = [history.averages(10, LONG_AGO + weeks * 7 * DAY)[0][2] for weeks in (1, 2)]
    assert averages == pytest.approx([12, 6])


def test_a_damaged_or_newer_store_is_named_and_left_as_it_is(tmp_path):
    path = tmp_path / "usage.sqlite"
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(FluxschedError, match=r"usage\.sqlite.*move it away"):
        opened(tmp_path)
    assert path.read_bytes() == b"not a database" * 100
    path.unlink()
    sqlite3.connect(path).execute("PRAGMA user_version = 2")
    with pytest.raises(FluxschedError, match="newer fluxsched"):
        opened(tmp_path)

"""Fluxion's settings, as its manual pages define them, and what they become."""

import tomllib

import pytest

from fluxsched.core import QueueSpec, Settings
from fluxsched.fluxion import tables
from fluxsched.fluxion.takeover import take_over
from fluxsched.formats.constraint import Constraint

QUEUES = """
queues = { batch.requires = ["big"], debug = {}, soon.parent = "batch" }
[sched-fluxion-qmanager]
queue-policy = "easy"
queue-policy-per-queue = "debug:hybrid gone:fcfs"
policy-params-per-queue = "debug:reservation-depth=3"
"""


def taken(text, ours=None, given=(), **more):
    configuration = tables.in_force(tomllib.loads(text), {}, {})
    return take_over(configuration, ours or Settings(), frozenset(given), **more)


def test_an_instance_without_settings_for_fluxion_keeps_our_defaults():
    found = taken("queues.batch = {}")
    assert (found.settings, found.match_format, found.taken, found.unmatched) == (Settings(), "", [], [])


@pytest.mark.parametrize(
    ("policy", "exclusive", "ordered"),
    [
        ("lonodex", True, False),
        ("firstnodex", True, False),
        ("hinodex", True, True),
        ("policy=low node_exclusive=true", True, False),
        ("policy=high node_exclusive=false", False, True),
        ("lonode", False, False),
    ],
)
def test_a_match_policy_says_whether_nodes_are_whole_and_brings_fluxions_defaults(policy, exclusive, ordered):
    found = taken(f'sched-fluxion-resource.match-policy = "{policy}"')
    assert found.settings == Settings("fcfs", exclusive=exclusive) and found.match_format == "rv1_nosched"
    assert bool(found.unmatched) == ordered


@pytest.mark.parametrize(
    ("table", "policy", "depth"),
    [
        ('queue-policy = "hybrid"', "hybrid", 64),
        ('queue-policy = "hybrid"\npolicy-params.reservation-depth = 8', "hybrid", 8),
        (
            'queue-policy = "hybrid"\npolicy-params = {reservation-depth = 80, max-reservation-depth = 9}',
            "hybrid",
            9,
        ),
        ('queue-policy = "conservative"', "conservative", 64),
        ('queue-policy = "conservative"\npolicy-params.max-reservation-depth = 5', "hybrid", 5),
    ],
)
def test_the_depths_bound_the_promises_and_priority_passes_them(table, policy, depth):
    settings = taken("[sched-fluxion-qmanager]\n" + table).settings
    assert settings == Settings(policy, reservation_depth=depth, priority_passes=True)


def test_a_written_queue_depth_bounds_the_backfill():
    found = taken('sched-fluxion-qmanager = { queue-policy = "easy", queue-params.queue-depth = 100 }')
    assert found.settings == Settings("easy", backfill_depth=100) and not found.unmatched


def test_ours_win_where_they_are_given():
    text = """sched-fluxion-qmanager.queue-policy = "hybrid"
    sched-fluxion-resource = { match-policy = "lonodex", match-format = "rv1" }"""
    found = taken(text, Settings("conservative"), ["scheduler.policy"], match_format="rv1_shorthand")
    assert found.settings == Settings("conservative", exclusive=True)
    assert found.match_format == "rv1_shorthand" and len(found.overridden) == 2
    assert not taken(text, given=["scheduler.exclusive"]).settings.exclusive


def test_each_queue_is_a_line_and_a_virtual_one_shares_its_parents():
    assert taken(QUEUES).settings.queues == (
        QueueSpec("batch", Constraint("properties", ("big",)), aliases=("soon",)),
        QueueSpec("debug", None, "hybrid", 3, backfill_depth=0),
    )
    ours = Settings(queues=(QueueSpec("debug", policy="sjbf", exclusive=False),))
    found = taken(QUEUES, ours)
    assert found.settings.queues[0] == QueueSpec("debug", None, "sjbf", 3, False, backfill_depth=0)
    assert found.settings.queues[1].name == "batch" and "queues.debug.policy = sjbf" in found.overridden[0]


def test_what_has_no_counterpart_is_named_and_nothing_odd_is_fatal():
    found = taken("""
    sched-fluxion-resource = { load-file = "g.json", prune-filters = "ALL:core", match-format = 7, new = [1] }
    sched-fluxion-qmanager = { queue-policy = "esay", policy-params.reservation-depth = -1 }
    """)
    assert found.settings.policy == "fcfs" and any("esay" in each for each in found.taken)
    named = {each.split()[0] for each in found.unmatched}
    assert named == {"load-file", "match-format", "new", "reservation-depth"}


def test_a_modules_argument_outlives_it_until_the_key_is_written_anew():
    def policy(config):
        return tables.in_force(config, given, {})[tables.RESOURCE]["match-policy"]

    written = {tables.RESOURCE: {"match-policy": "low"}}
    params = {"policy": "lonodex", "match-format": "rv1_nosched"}
    given = {tables.RESOURCE: tables.arguments(tables.RESOURCE, params, {"match-policy": "low"})}
    assert policy(written) == "lonodex" and policy({tables.RESOURCE: {"match-policy": "first"}}) == "first"

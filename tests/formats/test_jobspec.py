"""Jobspecs and this project's attributes, as they are written and read."""

import signal

import pytest

from fluxsched.formats.errors import FormatError
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec, build_resources
from fluxsched.formats.request import Floor, GangTerms, Preemption, Role
from fluxsched.formats.shape import parse_shape


def ask(resources=None, **system):
    return parse_jobspec(build_jobspec(resources or build_resources(), system=system))


@pytest.mark.parametrize(
    ("counts", "shape"),
    [
        ({}, "slot{task}/core"),
        ({"slots": 4, "cores": 2, "gpus": 1}, "slot=4{task}/[core=2;gpu]"),
        ({"nodes": 2, "slots": 5}, "node=2/slot=3{task}/core"),
        ({"nodes": 2, "exclusive": True, "memory": 64}, "node=2{x}/slot{task}/[core;memory=64{unit:MiB}]"),
    ],
)
def test_counts_become_resources_as_in_flux_submit(counts, shape):
    assert build_resources(**counts) == parse_shape(shape)


@pytest.mark.parametrize("counts", [{"exclusive": True}, {"nodes": 3, "slots": 2}])
def test_counts_that_contradict_are_refused(counts):
    with pytest.raises(FormatError):
        build_resources(**counts)


def test_equal_requests_are_shared_whatever_their_time_limits():
    short, long = ask(duration="10m"), ask(duration=7200)
    assert (short.duration, long.duration) == (600, 7200)
    assert short.request is long.request


def test_memory_goes_to_each_slot_or_each_of_its_nodes():
    [slot] = ask(sched={"memory": "2G"}).request.resources
    assert (slot.children[-1].type, slot.children[-1].count.min) == ("memory", 2048)
    [node] = ask(parse_shape("slot/node"), sched={"memory": 1}).request.resources[0].children
    assert node.whole
    assert node.children[0].count.min == 1024


def test_loosely_typed_gang_attributes():
    roles = {"a": {"min": 1, "max": 1}, "b": {"min": "2"}}
    member = ask(
        sched={"gang": {"name": 7, "timeout": "2m", "role": "b", "roles": roles, "floor": {"memory": 1}}}
    )
    assert member.gang == GangTerms("7", 3, 120, (Role("a", 1, 1), Role("b", 2)), Floor(memory=1024))
    assert member.role == "b"


def test_only_preemptible_after_makes_a_job_preemptible():
    sched = {"preempt": "hibernate", "hibernate": {"signal": "term", "grace": 5}}
    assert ask(sched=sched).preemption is None
    assert ask(sched=sched, **{"preemptible-after": 0}).preemption == Preemption(
        0, "hibernate", signal.SIGTERM, 5
    )


def test_a_nested_instance_is_recognised():
    assert parse_jobspec(build_jobspec(build_resources(), command=["/usr/bin/flux", "broker"])).nested
    assert not parse_jobspec(build_jobspec(build_resources(), command=["flux", "jobs"])).nested


def deep(levels):
    return [{"type": "a", "count": 1} | ({"with": deep(levels - 1)} if levels else {})]


@pytest.mark.parametrize(
    ("resources", "system", "words"),
    [
        ([{"type": "slot", "count": 1}], {}, "with must be a list"),
        ([{"type": "core"}], {}, "a type and a count"),
        (parse_shape("core/gpu"), {}, "cannot hold"),
        (parse_shape("memory{unit:pints}"), {}, "unit"),
        (deep(40), {}, "nested"),
        (deep(0) * 2000, {}, "vertices"),
        (None, {"duration": -1}, "duration"),
        (None, {"sched": {"gang": {"name": "a"}}}, "min is missing"),
        (None, {"sched": {"gang": {"name": "a", "min": 2, "size": 2}}}, "no key 'size'"),
        (None, {"sched": {"gang": {"name": "a", "role": "c", "roles": {"b": {"min": 1}}}}}, "role is 'c'"),
        (None, {"sched": {"premept": "pause"}}, "no key 'premept'; did you mean preempt"),
        (None, {"sched": {"preempt": "stop"}}, "cancel, pause or hibernate"),
        (None, {"sched": {"hibernate": {"signal": "KILL"}}}, "can catch"),
    ],
)
def test_a_bad_jobspec_says_why(resources, system, words):
    with pytest.raises(FormatError, match=words):
        ask(resources, **system)


def test_another_tools_keys_under_sched_are_ignored():
    assert ask(sched={"site-account": "x", "policy": 1}) == ask()


def test_jobs_that_differ_only_in_their_hosts_share_their_resources():
    one, other = (ask(constraints={"hostlist": [host]}).request for host in "ab")
    assert one != other
    assert one.resources is other.resources

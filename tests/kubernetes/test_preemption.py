import pytest

from tests.kubernetes.plane import container, until
from tests.kubernetes.space import GPU

pytestmark = pytest.mark.usefixtures("priority_classes")


def set_budget(space, allowed):
    """What the disruption controller would write."""
    status = {
        "observedGeneration": 1,
        "disruptionsAllowed": allowed,
        "currentHealthy": 2,
        "desiredHealthy": 1,
    }
    path = f"/apis/policy/v1/namespaces/{space.name}/poddisruptionbudgets/db/status"
    space.plane.call("PATCH", path, {"status": status | {"expectedPods": 2}})


def test_the_room_is_kept_until_the_victims_have_gone(space):
    space.add_node("a", **{GPU: "3"})
    for name in "spot-0", "spot-1":
        space.add_pod(name, {GPU: "1"}, priorityClassName="spot")
    assert space.bound("spot-0") and space.bound("spot-1")
    space.add_pod("plain", {GPU: "3"})
    until(lambda: space.is_going("spot-0") and space.is_going("spot-1"))
    space.remove("spot-0")
    space.add_pod("small", {GPU: "1"}, activeDeadlineSeconds=1)
    space.waits("small")
    space.waits("plain", "give way")
    space.remove("spot-1")
    assert space.bound("plain") and not space.node_of("small")
    assert f"pod {space.name}/plain" in until(lambda: dict(space.events("Preempted")).get("spot-0"))


def test_a_class_that_never_preempts_still_goes_first(space):
    space.add_node("a", **{GPU: "1"})
    space.add_pod("running", {GPU: "1"})
    assert space.bound("running")
    space.add_pod("older", {GPU: "1"})
    space.add_pod("patient", {GPU: "1"}, priorityClassName="patient", preemptionPolicy="Never")
    space.waits("patient")
    assert not space.is_going("running")
    space.remove("running")
    assert space.bound("patient")


def test_a_disruption_budget_steers_and_delays_preemption(space):
    space.create(
        "policy/v1",
        "PodDisruptionBudget",
        "db",
        spec={"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}},
    )
    set_budget(space, 1)
    space.add_node("a", **{GPU: "2"})
    for name in "db-0", "db-1":
        space.add_pod(name, {GPU: "1"}, {"app": "db"})
        space.bound(name)
        space.set_phase(name, "Running")
    space.add_pod("agent", {GPU: "2"}, schedulerName="other", nodeName="b")
    space.add_pod("first", {GPU: "2"}, priorityClassName="high")
    space.waits("first", "busy")
    space.add_node("b", **{GPU: "2"})
    until(lambda: space.is_going("agent"))
    space.remove("agent")
    assert space.bound("first") == "b"

    space.add_pod("second", {GPU: "2"}, priorityClassName="high")
    space.waits("second", "busy")
    assert not space.is_going("db-0") and not space.is_going("db-1")  # one alone would have been of no use
    set_budget(space, 2)
    until(lambda: space.is_going("db-0") and space.is_going("db-1"))


def test_a_gang_is_preempted_whole_for_its_port_by_its_groups_class(space):
    listening = {
        "hostNetwork": True,
        "containers": [container({"cpu": "1"}, ports=[{"containerPort": 29500}])],
    }
    space.add_group("low", minMember=2)
    space.add_group("urgent", minMember=1, priorityClassName="high")
    for name in "ab":
        space.add_node(name)
        space.add_member(f"low-{name}", "low", **listening)
    assert space.bound("low-a") != space.bound("low-b")
    space.add_member("urgent", "urgent", **listening)
    until(lambda: space.is_going("low-a") and space.is_going("low-b"))
    space.remove("low-a")
    space.remove("low-b")
    assert space.bound("urgent")

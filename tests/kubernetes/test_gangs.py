import pytest

from tests.kubernetes.plane import VOLCANO, container, until
from tests.kubernetes.space import GPU, apart, ask


@pytest.fixture(scope="module")
def volcano(plane):
    """Defined while the daemon runs, and in the form that has no status subresource."""
    plane.define_pod_groups(VOLCANO, status_subresource=False)


def test_interleaved_gangs_start_whole_and_their_status_follows(space, daemon, volcano):
    for name in "ab":
        space.add_node(name, **{GPU: "2"})
    space.add_member("a0", "a", {GPU: "1"})
    space.waits("a0", "does not exist")
    for name in "ab":
        space.add_group(name, minMember=3)
    for name in "b0", "a1", "b1", "a2", "b2":
        space.add_member(name, name[0], {GPU: "1"})
    first, second = ["a0", "a1", "a2"], ["b0", "b1", "b2"]
    assert all(map(space.bound, first)) and all(map(space.waits, second))
    assert f"{space.name}/b" in ask(daemon, "gangs")
    until(lambda: space.group_status("b").get("phase") == "Scheduling")
    for name in first:
        space.set_phase(name, "Running")
    until(lambda: space.group_status("a").get("phase") == "Running")
    assert space.group_status("a")["running"] == 3 and space.group_status("a")["scheduleStartTime"]
    for name in first:
        space.set_phase(name, "Succeeded")
    assert all(map(space.bound, second))
    until(lambda: space.group_status("a").get("phase") == "Finished")


def test_a_gang_that_timed_out_says_so_and_starts_when_it_is_whole(space):
    space.add_node("a")
    space.add_group("g", minMember=2, scheduleTimeoutSeconds=1)
    space.add_member("one", "g")
    space.waits("one", "did not assemble within")
    space.add_member("two", "g")
    assert space.bound("one") and space.bound("two")

    space.set_phase("one", "Succeeded")
    space.remove("two")
    space.add_member("retry", "g")  # the member that has succeeded need not run again
    assert space.bound("retry")


def test_a_gang_is_spread_by_its_port_or_anti_affinity_and_kept_in_its_rack(space):
    for name, rack in ("a", "1"), ("b", "2"), ("c", "2"):
        space.add_node(name, {"rack": rack})
    space.add_group("ports", minMember=2, networkTopology={"mode": "hard", "highestTierName": "rack"})
    space.add_group("apart", minMember=3)
    space.add_group("mixed", minMember=3)
    for name in "p0", "p1":
        listening = [container({"cpu": "1"}, ports=[{"containerPort": 29500}])]
        space.add_member(name, "ports", hostNetwork=True, containers=listening)
    for name in "a0", "a1", "a2":
        space.add_member(name, "apart", marks={"app": "a"}, affinity=apart({"app": "a"}))
    assert set(map(space.bound, ("p0", "p1"))) == {"b", "c"}
    assert set(map(space.bound, ("a0", "a1", "a2"))) == {"a", "b", "c"}

    space.add_member("launcher", "mixed", affinity=apart({"app": "worker"}))
    for name in "w0", "w1":
        space.add_member(name, "mixed", marks={"app": "worker"})
    assert space.bound("launcher") not in (space.bound("w0"), space.bound("w1"))


def test_a_restarted_job_is_not_bound_beside_its_old_members_one_by_one(space):
    space.add_node("a", **{GPU: "3"})
    space.add_group("g", minMember=2)
    for name in "old0", "old1":
        space.add_member(name, "g", {GPU: "1"})
    for name in "old0", "old1":
        space.bound(name)
    for name in "old0", "old1":
        space.plane.call("DELETE", f"{space.pods}/{name}")
    for name in "new0", "new1":
        space.add_member(name, "g", {GPU: "1"})
    space.waits("new0")
    space.waits("new1")
    space.remove("old0")
    assert space.bound("new0") and space.bound("new1")


def test_a_gang_whose_binding_is_refused_is_undone_and_later_starts_whole(space):
    plane, api = space.plane, "admissionregistration.k8s.io/v1"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
    check = {"expression": "!request.name.startsWith('cursed')", "message": "it is cursed"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    for kind, spec in (("", policy), ("Binding", {"policyName": "curse", "validationActions": ["Deny"]})):
        kind = f"ValidatingAdmissionPolicy{kind}"
        plane.create({"apiVersion": api, "kind": kind, "metadata": {"name": "curse"}, "spec": spec})

    def is_in_force():
        with pytest.raises(Exception, match=r"it is cursed|not found") as refusal:
            space.bind("cursed-probe", "a")
        return "it is cursed" in str(refusal.value)

    until(is_in_force)
    space.add_node("a")
    space.add_group("g", minMember=2)
    space.add_member("sound", "g")
    space.add_member("cursed", "g")
    space.waits("cursed", "it is cursed")
    until(lambda: space.is_going("sound"))
    until(lambda: "sound" in dict(space.events("GangUndone")))
    space.remove("sound")
    space.remove("cursed")
    for name in "sound", "cured":
        space.add_member(name, "g")
    assert space.bound("sound") and space.bound("cured")


def test_volcanos_groups_are_admitted_and_need_each_tasks_minimum(space, volcano):
    space.add_node("a")
    space.add_group("job", VOLCANO, minMember=2, minTaskMember={"master": 1, "worker": 1})
    until(lambda: space.group_status("job", VOLCANO).get("phase") == "Inqueue")
    for name in "worker-0", "worker-1":
        space.add_member(name, "job", api=VOLCANO, marks={"volcano.sh/task-spec": "worker"})
    space.waits("worker-1", "gang")
    (condition,) = until(lambda: space.group_status("job", VOLCANO).get("conditions"))
    assert condition["type"] == "Unschedulable"
    space.add_member("master", "job", api=VOLCANO, marks={"volcano.sh/task-spec": "master"})
    assert all(map(space.bound, ("master", "worker-0", "worker-1")))
    until(lambda: space.group_status("job", VOLCANO)["phase"] == "Running")


def test_a_driver_starts_only_with_room_for_its_executors_which_grow_and_shrink(space, volcano):
    space.add_node("a", cpu="4")
    for name in "xy":
        space.add_group(name, VOLCANO, minMember=1, minResources={"cpu": "2500m"})
        until(lambda name=name: space.group_status(name, VOLCANO))
        space.add_member(f"{name}-driver", name, {"cpu": "500m"}, VOLCANO)
    assert space.bound("x-driver")
    space.waits("y-driver")
    for name in "x-1", "x-2":
        space.add_member(name, "x", api=VOLCANO)
    assert space.bound("x-1") and space.bound("x-2")
    space.remove("y-driver")
    space.add_member("x-3", "x", api=VOLCANO)
    assert space.bound("x-3")
    for name in "x-1", "x-2", "x-3":
        space.remove(name)
    space.add_member("y-driver", "y", {"cpu": "500m"}, VOLCANO)
    assert space.bound("y-driver") and not space.is_going("x-driver")


def test_a_bad_group_is_named(space):
    space.add_node("a")
    space.add_group("g", minMember="three")
    space.add_member("one", "g")
    space.waits("one", "minMember")

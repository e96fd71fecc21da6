"""Single pods: what is counted, and which nodes they may use."""

from tests.kubernetes.plane import container, until
from tests.kubernetes.space import GPU, Space, apart, ask, near, node_terms


def with_port(port, resources=None, **more):
    return [container(resources or {"cpu": "100m"}, ports=[{"containerPort": port, "hostPort": port} | more])]


def test_thousandths_init_containers_and_other_schedulers_pods_are_counted(space):
    space.add_node("a", cpu="1900m")
    space.add_pod("system", {"cpu": "400m"}, schedulerName="other", nodeName="a")
    space.add_pod("one", {"cpu": "100m"}, initContainers=[container({"cpu": "1"}, "setup")])
    space.add_pod("two", {"cpu": "500m"})
    assert space.bound("one") == space.bound("two") == "a"
    space.add_pod("three", {"cpu": "1m"})
    space.add_pod("free", {})
    space.waits("three")
    assert space.bound("free")
    space.set_phase("system", "Succeeded")
    assert space.bound("three")


def test_overhead_and_a_resize_under_way_are_counted(space):
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "vm"}}
    space.plane.create(runtime | {"handler": "vm", "overhead": {"podFixed": {"cpu": "250m"}}})
    space.add_node("a", cpu="2")
    space.add_pod("shrinking", {"cpu": "500m"}, nodeName="a")
    held = {"name": "main", "allocatedResources": {"cpu": "1"}}
    status = f"{space.pods}/shrinking/status"
    space.plane.call("PATCH", status, {"status": {"containerStatuses": [held]}})
    space.add_pod("vm", {"cpu": "1"}, runtimeClassName="vm")
    space.waits("vm", "1.25 cores")
    held["allocatedResources"]["cpu"] = "500m"
    space.plane.call("PATCH", status, {"status": {"containerStatuses": [held]}})
    assert space.bound("vm")


def test_a_pod_that_needs_the_room_of_another_schedulers_pod_holds_nobody_up(space):
    space.add_node("a", cpu="4")
    space.add_pod("agent", {"cpu": "100m"}, schedulerName="other", nodeName="a")
    space.add_pod("whole", {"cpu": "4"})
    space.waits("whole")
    space.add_pod("small")
    assert space.bound("small")
    space.remove("small")
    space.remove("agent")
    assert space.bound("whole")


def test_bytes_pods_and_extended_resources_are_counted_exactly(space):
    space.add_node("a", memory="4G", pods="6", **{"rdma/hca": "1"})
    for name in "1234":
        space.add_pod(name, {"memory": "1G"})
    assert all(map(space.bound, "1234"))
    space.add_pod("byte", {"memory": "1"})
    space.waits("byte")
    space.add_pod("rdma", {"rdma/hca": "1"})
    assert space.bound("rdma")
    space.add_pod("rdma-2", {"rdma/hca": "1"})
    space.waits("rdma-2")
    space.add_pod("sixth", {})
    assert space.bound("sixth")
    space.add_pod("seventh", {})
    space.waits("seventh")
    space.remove("1")
    until(lambda: space.node_of("byte") or space.node_of("seventh"))


def test_nodes_join_change_and_leave(space):
    space.add_pod("early", {GPU: "1"}, nodeSelector={"pool": "x"})
    space.waits("early")
    space.add_node("a", ready=False)
    space.change_node("a", status={"allocatable": {GPU: "2"}, "capacity": {GPU: "2"}})
    space.waits("early", "1 does not match its nodeSelector")
    space.change_node("a", metadata={"labels": {"pool": "x"}}, spec={"unschedulable": True})
    space.change_node("a", status={"conditions": [{"type": "Ready", "status": "True"}]})
    space.add_pod("late", {GPU: "1"})
    space.waits("late", "1 is cordoned")
    space.add_pod("anywhere", tolerations=[{"operator": "Exists"}])
    assert space.bound("anywhere") == "a"
    assert not space.node_of("early") and not space.node_of("late")
    space.change_node("a", spec={"unschedulable": False})
    assert space.bound("early") == space.bound("late") == "a"

    space.plane.call("DELETE", "/api/v1/nodes/a")
    space.add_pod("orphan", {GPU: "1"})
    space.waits("orphan")
    space.add_node("a", **{GPU: "2"})  # its old pods still count
    space.add_node("b", **{GPU: "1"})
    assert space.bound("orphan") == "b"


def test_a_node_with_two_vendors_gives_each_its_own(space):
    space.add_node("a", **{GPU: "1", "amd.com/gpu": "1"})
    space.add_pod("first", {GPU: "1"})
    assert space.bound("first")
    space.add_pod("second", {GPU: "1"})
    space.waits("second")
    space.add_pod("amd", {"amd.com/gpu": "1"})
    assert space.bound("amd")
    space.remove("first")
    assert space.bound("second")


def test_ports_and_anti_affinity_hold_both_ways(space):
    for name, zone in ("a", "1"), ("b", "1"), ("c", "2"):
        space.add_node(name, {"zone": zone})
    space.add_pod("ingress", containers=with_port(80), schedulerName="other", nodeName="a")
    for name in "web-0", "web-1", "web-2":
        space.add_pod(name, containers=with_port(80))
    assert {space.bound("web-0"), space.bound("web-1")} == {"b", "c"}
    space.waits("web-2", "hostPort 80/TCP")
    space.add_pod("udp", containers=with_port(80, protocol="UDP"))
    assert space.bound("udp")
    space.remove("ingress")
    assert space.bound("web-2") == "a"

    space.add_pod("loner", affinity=apart({"app": "noisy"}, "zone"), schedulerName="other", nodeName="a")
    space.add_pod("noisy", labels={"app": "noisy"})
    assert space.bound("noisy") == "c"
    space.add_pod("shy", affinity=apart({"app": "noisy"}), nodeSelector={"zone": "2"})
    space.waits("shy", "podAntiAffinity")
    space.plane.call("PATCH", f"{space.pods}/noisy", {"metadata": {"labels": {"app": "calm"}}})
    assert space.bound("shy") == "c"


def test_a_pod_follows_its_volume(space):
    for name in "ab":
        space.add_node(name, {"zone": name})
    mounts = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    space.add_pod("reader", volumes=mounts)
    space.waits("reader", "does not exist")
    claim = {"accessModes": ["ReadWriteOncePod"], "resources": {"requests": {"storage": "1Gi"}}}
    space.create("v1", "PersistentVolumeClaim", "data", spec=claim)
    space.waits("reader", "is not bound yet")
    volume = {"accessModes": ["ReadWriteOncePod"], "capacity": {"storage": "1Gi"}, "local": {"path": "/data"}}
    volume["nodeAffinity"] = {"required": node_terms(("zone", "In", ["b"]))}
    space.create("v1", "PersistentVolume", space.name, spec=volume)
    path = f"/api/v1/namespaces/{space.name}/persistentvolumeclaims/data"
    space.plane.call("PATCH", path, {"spec": {"volumeName": space.name}})
    assert space.bound("reader") == "b"
    space.add_pod("second", volumes=mounts)
    space.waits("second", "ReadWriteOncePod")
    space.remove("reader")
    assert space.bound("second") == "b"


def test_constraints_that_we_lack_are_named_and_preferences_refuse_nothing(space):
    space.add_node("a", spec={"taints": [{"key": "spot", "effect": "PreferNoSchedule"}]})
    term = {"topologyKey": "zone", "labelSelector": {}}
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    lacked = {
        "podAffinity": {
            "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        },
        "topologySpreadConstraints": {"topologySpreadConstraints": [spread]},
    }
    for field, spec in lacked.items():
        space.add_pod(field.lower(), **spec)
        space.waits(field.lower(), field)
    space.add_pod("gated", schedulingGates=[{"name": "example.com/gate"}])
    liking = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]}
    space.add_pod(
        "wishful",
        affinity={"podAffinity": liking, "podAntiAffinity": liking},
        topologySpreadConstraints=[spread | {"whenUnsatisfiable": "ScheduleAnyway"}],
    )
    assert space.bound("wishful") and not space.node_of("gated")
    space.plane.call("PATCH", f"{space.pods}/gated", {"spec": {"schedulingGates": []}})
    assert space.bound("gated")


def test_time_limits_give_estimates_and_let_short_pods_backfill(space, daemon):
    space.add_node("a", {"size": "12"}, cpu="4")
    space.add_node("tainted", {"size": "12"}, {"taints": [{"key": "team", "effect": "NoSchedule"}]})
    space.add_pod("running", {"cpu": "2"}, activeDeadlineSeconds=3600)
    assert space.bound("running")
    space.add_pod("wide", {"cpu": "4"}, affinity=near(("size", "Gt", ["8"])))
    said = space.waits("wide", "estimated start by 20")
    assert "1 has the untolerated taint team:NoSchedule" in said
    space.add_pod("long", {"cpu": "2"})
    space.waits("long", "reserved")
    space.add_pod("short", {"cpu": "2"}, activeDeadlineSeconds=60)
    assert space.bound("short")
    until(lambda: ("wide", said) in space.events("FailedScheduling"))
    until(lambda: "short" in dict(space.events("Scheduled")))

    why = ask(daemon, "why", f"{space.name}/wide")
    assert f"{space.name}/running" in why and "untolerated taint" in why
    assert f"{space.name}/wide" in ask(daemon, "plan")


def test_namespaces_are_teams_that_lend_and_take_back(plane, daemon):
    with Space(plane, "vision") as vision, Space(plane, "speech") as speech:
        vision.add_node("a", **{GPU: "4"})
        for name in "1234":
            vision.add_pod(name, {GPU: "1"})
        assert all(map(vision.bound, "1234"))
        vision.add_pod("thief", {GPU: "1"}, {"team": "speech"})
        vision.waits("thief", "no team of namespace vision")
        speech.add_pod("owner", {GPU: "1"})
        (victim,) = until(lambda: list(filter(vision.is_going, "1234")))
        vision.remove(victim)
        assert speech.bound("owner")

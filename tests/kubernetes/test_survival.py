"""What clusters do to a scheduler. These tests run daemons of their own."""

import signal

from tests.kubernetes.plane import until
from tests.kubernetes.space import GPU, SETTINGS, ask

LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/fluxsched"


def test_a_kill_loses_no_pod_and_a_half_bound_gang_is_completed_or_undone(bare_space):
    space, plane = bare_space, bare_space.plane
    space.add_node("a", **{GPU: "5"})
    with plane.fluxsched(plane.account, config=SETTINGS):
        space.add_pod("first", {GPU: "2"})
        assert space.bound("first")
    space.add_pod("older", {GPU: "1"})
    for group, second in ("completed", "1"), ("undone", "2"):
        space.add_group(group, minMember=2)
        space.add_member(f"{group}-0", group, {GPU: "1"})
        space.add_member(f"{group}-1", group, {GPU: second})
        space.bind(f"{group}-0", "a")
    with plane.fluxsched(plane.account, config=SETTINGS) as daemon:
        until(lambda: space.is_going("undone-0"), daemon.said)
        space.remove("undone-0")
        assert space.bound("completed-1") and space.bound("older")
        assert not space.node_of("undone-1") and not space.is_going("completed-0")
        assert daemon.stop(signal.SIGTERM) == 0
    assert not plane.call("GET", LEASE)["spec"]["holderIdentity"]


def test_a_frozen_leader_is_replaced_and_binds_nothing_when_it_wakes(bare_space):
    space, plane = bare_space, bare_space.plane
    config = SETTINGS.replace("lease_seconds = 60", "lease_seconds = 2")
    space.add_node("a", **{GPU: "1"})
    with plane.fluxsched(plane.account, "one", config) as one:
        until(lambda: "scheduling" in one.said(), one.said)
        one.process.send_signal(signal.SIGSTOP)
        space.add_pod("first", {GPU: "1"})
        with plane.fluxsched(plane.account, "two", config) as two:
            assert space.bound("first")
            assert "standing by" in two.said()
            space.add_pod("second", {GPU: "1"})
            one.process.send_signal(signal.SIGCONT)
            until(lambda: "standing by" in one.said(), one.said)
            assert "stands by" in ask(one, "why", f"{space.name}/second")
            space.waits("second")
            assert two.stop(signal.SIGTERM) == 0
        space.remove("first")
        assert space.bound("second")
        plane.call("DELETE", LEASE)
        until(
            lambda: plane.call("GET", f"{LEASE.rpartition('/')[0]}?fieldSelector=metadata.name=fluxsched")[
                "items"
            ]
        )
        assert one.stop(signal.SIGTERM) == 0


def test_it_outlives_its_token_and_the_api_server(bare_space):
    space, plane = bare_space, bare_space.plane
    secret = space.plane.create(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "old"}}, "kube-system"
    )
    token = plane.folder / "token"
    tied = {"kind": "Secret", "apiVersion": "v1", "name": "old", "uid": secret["metadata"]["uid"]}
    token.write_text(plane.account_token(boundObjectRef=tied))
    space.add_node("a", **{GPU: "1"})
    with plane.fluxsched(
        plane.write_kubeconfig("rotating", {"tokenFile": str(token)}), config=SETTINGS
    ) as daemon:
        space.add_pod("first", {GPU: "1"})
        assert space.bound("first")
        daemon.process.send_signal(signal.SIGSTOP)
        token.write_text(plane.account_token() + "\n")
        plane.call("DELETE", "/api/v1/namespaces/kube-system/secrets/old")
        plane.api_server.stop()
        plane.start_api_server()
        space.remove("first")
        space.add_pod("second", {GPU: "1"})
        daemon.process.send_signal(signal.SIGCONT)
        assert space.bound("second")
        daemon.stop(signal.SIGTERM)

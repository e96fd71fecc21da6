"""The manager in a real daemon: a cluster file that changes, and large or widely watched requests."""

import signal
from contextlib import ExitStack, closing

import pytest

from fluxsched.client import ApiError, make_jobspec
from tests.daemon.running import Daemon, rpc, until


def cluster(*hosts):
    return "".join(f'[[nodes]]\nhosts = "{host}"\ncores = 2\n' for host in hosts)


def test_hosts_join_and_leave_at_sighup_and_keep_their_ranks(tmp_path):
    def reload(*hosts):
        before = len(daemon.logged("reloaded"))
        daemon.cluster.write_text(cluster(*hosts))
        daemon.process.send_signal(signal.SIGHUP)
        return until(lambda: daemon.logged("reloaded")[before:])[0]

    def whole(host):
        return client.wait(client.submit(make_jobspec(cores=2, requires=f"host:{host}")), 20)

    def rank(job):
        return job.R.execution.R_lite[0].rank

    with Daemon(tmp_path, cluster=cluster("a", "b", "c")) as daemon, daemon.client() as client:
        on_b = whole("b")
        client.drain("c", "fan")
        assert "job 1 on b" in reload("a", "c")["why"]
        reload("new", "c", "b")
        assert (rank(whole("new")), client.resources().reasons) == ("3", {"fan": "2"})
        with pytest.raises(ApiError):
            whole("a")
        reload("c", "a", "b", "new")
        assert rank(whole("a")) == "0"
    with daemon, daemon.client() as client:
        assert (client.resources().busy, client.job(on_b.id).hosts) == ("0-1,3", "b")


def test_copies_are_refused_only_for_what_the_scheduler_needs_and_watchers_miss_nothing(tmp_path):
    with Daemon(tmp_path) as daemon, ExitStack() as stack:
        wire, *watchers = (stack.enter_context(closing(daemon.wire())) for _ in range(3))

        def copies(**system):
            return {"jobs": [{"jobspec": make_jobspec(system=system), "count": 2000}], "hold": True}

        assert "16 MiB" in wire.call("submit_many", **copies(notes="x" * 100_000))["message"]
        for each in (wire, *watchers):
            each.call("watch")
        wire.send(rpc("submit_many", 7, **copies(environment={"A": "x" * 100_000})), rpc("cancel", 8, id=1))
        heard = [wire.read() for _ in range(2003)]
        assert [each.get("id") for each in heard[-4:]] == [None, 7, None, 8]
        events = [each for each in heard if "id" not in each]
        assert [each["params"]["job"]["id"] for each in events] == [*range(1, 2001), 1]
        for each in watchers:
            assert [each.read() for _ in events] == events


def test_a_queues_longest_time_limit_holds_whatever_was_accepted_before(tmp_path):
    with Daemon(tmp_path, config='queues.short.max_time_limit = "100s"') as daemon, daemon.client() as client:
        for seconds in 0, 10, 11, 60, 99, 100:
            client.submit(make_jobspec(duration=seconds))
            with pytest.raises(ApiError, match="allows at most"):
                client.submit(make_jobspec(duration=101))

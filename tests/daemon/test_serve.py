"""The life of a daemon's process, and its ZeroMQ endpoints."""

import fcntl
import json
import os
import signal
from contextlib import closing

import pytest
import zmq
from click.testing import CliRunner

from fluxsched.api.transport.locations import default_state_dir, find_socket
from fluxsched.cli.serve import keygen
from fluxsched.client import ApiError, Client, Code, Unreachable, make_jobspec
from tests.daemon.running import Daemon, rpc, until


@pytest.fixture
def keys(tmp_path):
    for name in ("server", "owner", "guest", "stranger"):
        assert CliRunner().invoke(keygen, [str(tmp_path / name)]).exit_code == 0
    return tmp_path


def test_clients_find_the_daemon_of_their_instance_or_else_their_own(tmp_path, monkeypatch):
    monkeypatch.delenv("FLUXSCHED_STATE_DIR", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FLUX_URI", uri := f"local://{tmp_path}/local-0")
    assert find_socket() == tmp_path / "home/fluxsched/socket"
    default_state_dir(uri).mkdir()
    (tmp_path / "fluxsched/socket").touch()
    assert find_socket() == tmp_path / "fluxsched/socket"
    monkeypatch.setenv("FLUXSCHED_STATE_DIR", "/chosen")
    assert str(find_socket()) == "/chosen/socket"


def test_keygen_keeps_the_secret_private_and_overwrites_nothing(keys):
    from zmq.auth import load_certificate

    assert (keys / "owner.key_secret").stat().st_mode & 0o077 == 0
    public, secret = load_certificate(keys / "owner.key_secret")
    assert load_certificate(keys / "owner.key") == (public, None) and zmq.curve_public(secret) == public
    assert "exists already" in str(CliRunner().invoke(keygen, [str(keys / "owner")]).exception)


def test_one_daemon_a_directory_a_reload_and_a_clean_exit(tmp_path):
    with Daemon(tmp_path) as daemon, daemon.client() as client:
        assert f"in use by another daemon (pid {daemon.process.pid})" in daemon.refusal()
        daemon.config.write_text("[manager]\nmax_time_limit = '1h'\n[api]\naccess = 'all'")
        daemon.process.send_signal(signal.SIGHUP)
        assert until(lambda: daemon.logged("need a restart"))[0]["keys"] == ["api.access"]
        daemon.config.write_text("[manager]\nmax_time_limit = 5\ngrase = 1")
        daemon.process.send_signal(signal.SIGHUP)
        assert "manager.grace" in until(lambda: daemon.logged("not reloaded"))[0]["why"]
        for count, bad in enumerate(("topology.slurm = 'missing'", "api.listen = 'host:1'"), 2):
            daemon.config.write_text(f"manager.max_time_limit = 5\n{bad}")  # the next start would fail
            daemon.process.send_signal(signal.SIGHUP)
            until(lambda count=count: len(daemon.logged("not reloaded")) == count)
        assert client.job(client.submit(make_jobspec())).duration == 3600
        daemon.process.terminate()
        assert daemon.process.wait(20) == 0 and not (daemon.state / "socket").exists()


def test_tcp_needs_keys(tmp_path):
    assert "needs CURVE" in Daemon(tmp_path, "serve", "--listen", "tcp://127.0.0.1:*").refusal()


def test_remote_clients_are_known_by_their_keys(keys):
    options = [
        "--key",
        keys / "server.key_secret",
        "--allow",
        keys / "owner.key",
        "--allow",
        f"4321={keys}/guest.key",
    ]
    with Daemon(keys, "serve", "--listen", "tcp://127.0.0.1:*", *options) as daemon:
        endpoint = daemon.logged("listening for clients")[0]["endpoint"]

        def remote(name):
            return Client(endpoint, key=keys / f"{name}.key_secret", server_key=keys / "server.key")

        for unwelcome in (remote("stranger"), Client(endpoint, insecure=True)):
            with pytest.raises(Unreachable, match="check the keys"):
                unwelcome.jobs()
        with remote("owner") as owner:
            with remote("guest") as guest:
                theirs, lease = owner.submit(make_jobspec(), key="k"), guest.allocate()
                own = guest.submit(make_jobspec(), key="k", hold=True)
                owner.hold(own)
                assert (guest.job(theirs).user, lease.job.user) == (os.getuid(), 4321) and own != theirs
                for forbidden in (
                    lambda: guest.cancel(theirs),
                    lambda: guest.release(theirs),
                    lambda: guest.attach(theirs),
                    lambda: guest.unhold(own),
                    lambda: guest.drain("0"),
                    lambda: guest.submit(make_jobspec(), priority=17),
                ):
                    with pytest.raises(ApiError) as refusal:
                        forbidden()
                    assert refusal.value.code == Code.FORBIDDEN
            until(lambda: owner.job(lease.id).cause == "disconnect")


def test_a_reload_lets_a_new_schedulers_key_in(keys):
    config = f"api.key = 'server.key_secret'\napi.allow.{os.getuid()} = ['guest.key']"
    with Daemon(keys, "manager", "tcp://127.0.0.1:*", config=config) as manager, manager.client() as client:
        manager.config.write_text(config.replace("guest", "owner"))
        manager.process.send_signal(signal.SIGHUP)
        until(lambda: manager.logged("reloaded the"))
        link = ["--connect", manager.logged("listening for a scheduler")[0]["endpoint"]]
        link += ["--key", keys / "owner.key_secret", "--server-key", keys / "server.key"]
        with Daemon(keys / "s", "serve", *link, cluster=None):
            assert client.allocate(timeout=20).hosts == ["n0"]


def test_a_manager_and_a_scheduler_outlive_each_other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("z")
    link, door = f"ipc://{folder}/link", f"ipc://{folder}/door"
    with (
        Daemon(folder / "m", "manager", link, "--listen", door) as manager,
        manager.client() as client,
        Daemon(folder / "s", "serve", "--connect", link, cluster=None) as scheduler,
    ):
        first = client.allocate(nodes=3, exclusive=True, timeout=20)
        with closing(scheduler.wire()) as wire:
            assert "outside job manager" in wire.call("submit", jobspec=make_jobspec())["message"]
            assert wire.call("resources")["busy"] == "0-2"
        scheduler.kill()
        second = client.submit(make_jobspec(nodes=1, exclusive=True))
        scheduler.start()
        assert client.wait(second, 20).hosts == "n3"
        manager.restart()
        first.release()
        assert client.allocate(nodes=3, exclusive=True, timeout=20).hosts == ["n0", "n1", "n2"]
        with zmq.Context() as context, context.socket(zmq.REQ) as plain:
            plain.rcvtimeo, plain.linger = 20_000, 0
            plain.connect(door)
            plain.send_json(rpc("resources"))
            assert json.loads(plain.recv())["result"]["busy"] == "0-3"


def test_the_caps_of_a_manager_in_its_own_process_hold_and_follow_its_reload(tmp_path_factory):
    folder = tmp_path_factory.mktemp("z")
    link = f"ipc://{folder}/link"
    with (
        Daemon(folder / "m", "manager", link, config="manager.caps.nodes = 1") as manager,
        manager.client() as client,
        Daemon(folder / "s", "serve", "--connect", link, cluster=None),
    ):
        first, second = (client.submit(make_jobspec(nodes=1, exclusive=True)) for _ in range(2))
        assert client.wait(first, 20).state == "running"
        until(lambda: "cap" in (client.job(second).reason_pending or ""))
        manager.config.write_text("")
        manager.process.send_signal(signal.SIGHUP)
        assert client.wait(second, 20).state == "running"


def test_hosts_that_share_a_home_folder_each_get_a_daemon_or_hear_who_has_it(tmp_path, monkeypatch):
    monkeypatch.delenv("FLUXSCHED_STATE_DIR", raising=False)
    monkeypatch.delenv("FLUX_URI", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    daemon, shared = Daemon(tmp_path), tmp_path / "fluxsched"
    shared.mkdir()
    with (shared / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(77, file=lock, flush=True)
        (shared / "host").write_text("elsewhere\n")
        daemon.arguments = ["serve", "--resources", daemon.cluster, "--state-dir", shared]
        assert "pid 77 on the host elsewhere" in daemon.refusal()
        del daemon.arguments[-2:]
        daemon.state = tmp_path / f"fluxsched-{os.uname().nodename}"
        with daemon, Client() as client:
            job = client.submit(make_jobspec())
    with daemon, Client() as client:  # it keeps its own, though the shared one is now free
        assert [each.id for each in client.jobs()] == [job]

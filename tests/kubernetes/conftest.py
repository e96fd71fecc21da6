"""One control plane for all tests, and one daemon for those that leave it alone. It has the least RBAC."""

from pathlib import Path

import pytest

from tests.kubernetes.plane import COSCHEDULING, ControlPlane, lacking, until
from tests.kubernetes.space import SETTINGS, Space

TEAMS = """
[teams.vision]
namespaces = ["vision"]
quota = { gpus = 2 }

[teams.speech]
namespaces = ["speech"]
quota = { gpus = 2 }
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent and "plane" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("kubernetes"))


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    if reason := lacking("kube-apiserver", "etcd"):
        pytest.skip(reason)
    with ControlPlane(tmp_path_factory.mktemp("plane")) as made:
        made.account = made.install()
        made.define_pod_groups(COSCHEDULING)
        made.shared_daemon = None
        yield made


@pytest.fixture
def daemon(plane):
    if not plane.shared_daemon or plane.shared_daemon.process.poll() is not None:
        started = plane.shared_daemon = plane.fluxsched(plane.account, config=SETTINGS + TEAMS)
        until(lambda: "scheduling" in started.said(), started.said)
    seen = len(plane.shared_daemon.said())
    yield plane.shared_daemon
    said = plane.shared_daemon.said()[seen:]
    print(said)
    assert plane.shared_daemon.process.poll() is None
    assert not [
        word for word in ("Traceback", "forbidden: User", "not understood", "core refused") if word in said
    ]


@pytest.fixture
def space(plane, daemon):
    with Space(plane) as made:
        yield made


@pytest.fixture
def bare_space(plane):
    """With no daemon."""
    if plane.shared_daemon:
        plane.shared_daemon.stop(15)
    with Space(plane) as made:
        yield made


@pytest.fixture(scope="session")
def priority_classes(plane):
    values = {"spot": {"value": -10}, "high": {"value": 1000}}
    values["patient"] = {"value": 2000, "preemptionPolicy": "Never"}
    for name, fields in values.items():
        kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
        plane.create(kind | {"metadata": {"name": name}} | fields)

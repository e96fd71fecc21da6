"""What a granted R says of shares, counts and drives, and how much of the graph it carries."""

import msgspec
import pytest

from fluxsched.core import Core, Grant, Inventory, Settings, events
from fluxsched.formats.jobspec import parse_jobspec
from fluxsched.formats.jobspec_builder import build_jobspec
from fluxsched.formats.scheduling import granted_devices, read_scheduling
from fluxsched.formats.shape import parse_shape
from fluxsched.formats.topology import Device
from fluxsched.importers.cluster import parse_resources
from fluxsched.protocol.r_writer import write_r
from tests.formats.samples import graph, resources
from tests.importers.test_cluster import COUNTED


def grant(machine, shape, match_format="", **sched):
    """The R of one job on an empty machine, as JSON, and the machine's key."""
    key = read_scheduling(machine, match_format)
    core = Core(Settings(), Inventory.of(machine, topology=key.topology))
    core.apply(events.Recall({}), 0)
    core.apply(
        events.Submit(1, parse_jobspec(build_jobspec(parse_shape(shape), 60, ["a"], {"sched": sched}))), 0
    )
    [granted] = [each for each in core.decide(0) if isinstance(each, Grant)]
    return msgspec.json.encode(write_r(core.cluster, granted.placement, scheduling=key)), key


def test_r_names_a_shared_gpu_and_says_how_much_of_it():
    machine = parse_resources(COUNTED.replace("mig =", "# "))
    r, _ = grant(machine, "slot/[core;gpu;nic]", gpu_share=0.25, counts={"solver": 2})
    execution = msgspec.json.decode(r)["execution"]
    assert execution["R_lite"] == [{"rank": "0", "children": {"core": "0", "gpu": "0"}}]
    assert execution["fluxsched"] == {
        "version": 1,
        "shares": [{"type": "gpu", "rank": "0", "id": 0, "thousandths": 250, "gpu_memory_mib": 81920}],
        "counts": {"nic": 1, "solver": 2},
    }
    assert "fluxsched" not in msgspec.json.decode(grant(machine, "slot/core")[0])["execution"]


@pytest.mark.parametrize(
    ("match_format", "least", "most"),
    [("rv1_nosched", 0, 250), ("rv1_shorthand", 500, 2000), ("rv1", 50_000, 80_000)],
)
def test_the_match_format_sets_the_size_of_a_four_node_r(match_format, least, most):
    r, _ = grant(resources("0-3", "0-95", "0-1", graph(cores=48)), "node=4{x}/slot/core", match_format)
    assert least < len(r) < most


@pytest.mark.parametrize("match_format", ["rv1_nosched", "rv1", "rv1_shorthand"])
def test_drives_are_recovered_from_r_in_every_match_format(match_format):
    machine = resources("0-3", "0-3", "0-1", graph(drives=3))
    r, key = grant(machine, "slot{both}/[node{x}/slot{task}/core;ssd=150]", match_format)
    own = {Device("nvme", f"nvme{n}", 0) for n in range(3)}
    assert set(granted_devices(r, key)) == own | {Device("ssd", f"/cluster0/rack0/ssd{n}") for n in (0, 1)}
    assert r.count(b'"containment":"/cluster0/rack0/ssd') == (0 if match_format == "rv1_nosched" else 2)

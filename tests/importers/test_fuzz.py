import io
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fluxsched.formats.resource_set import parse_resource_set
from fluxsched.formats.scheduling import read_scheduling
from fluxsched.importers.cluster import parse_resources
from fluxsched.importers.discovery import find_node, resources_of
from fluxsched.importers.kubernetes import read_manifests
from fluxsched.importers.slurm.conf import read_conf
from fluxsched.importers.slurm.topology import slurm_levels
from fluxsched.importers.slurm.yaml_form import read_yaml
from fluxsched.importers.sources.kfd import read_kfd
from fluxsched.importers.submission import read_submission
from tests.formats.fuzzing import QUICK, assert_read_or_refused
from tests.formats.samples import resources
from tests.importers import samples
from tests.importers.samples import container, manifest, pod_template
from tests.importers.test_cluster import COUNTED
from tests.importers.test_devices import LISTED
from tests.importers.test_kubernetes import PATCH, SELECTOR, required


def assert_valid(found):
    """Whatever was read must be read back: a FormatError here is a failure, not a refusal."""
    try:
        read_scheduling(parse_resource_set(found.to_r()))
    except ValueError as fault:
        raise AssertionError(fault) from fault


def source(text):
    assert_valid(resources_of(find_node([io.BytesIO(text.encode())])))


def kfd(text):
    assert_valid(resources_of(read_kfd(dict(zip(samples.kfd(), text.split("~"), strict=False)))))


POD = pod_template(
    container(cpu="1", **{"nvidia.com/gpu": 1}),
    initContainers=[container(memory="1Gi") | {"ports": [{"hostPort": 0}], "command": ["a"]}],
    affinity=required(("In", ["ssd"])),
    runtimeClassName="kata",
    **SELECTOR,
)
POD_GROUP = [
    manifest("PodGroup", "g", {"minMember": 1, "minTaskMember": {"a": 1}, "minResources": {"cpu": 1}}),
    {
        "kind": "List",
        "items": [manifest("Pod", "p", POD["spec"], labels={"scheduling.x-k8s.io/pod-group": "g"})],
    },
    manifest("LimitRange", "l", {"limits": [{"type": "Container", "max": {"cpu": 2}}]}),
    manifest("RuntimeClass", "kata", {}) | {"overhead": {"podFixed": {"cpu": 1}}},
]
TRAIN_JOB = samples.train_job(
    [samples.pod_set("node", "trainer")],
    trainer={"numNodes": 2, "resourcesPerNode": {"limits": {"cpu": 2}}},
    runtimePatches=[{"trainingRuntimeSpec": {"template": {"spec": PATCH}}}],
    podSpecOverrides=[{"targetJobs": [{"name": "node"}], "containers": [{"name": "node"}]}],
)
SLURM_YAML = [
    {
        "topology": "a",
        "tree": {"switches": [{"switch": "s", "nodes": "n0"}, {"switch": "t", "children": "s"}]},
    },
    {"topology": "b", "block": {"block_sizes": [1, 2], "blocks": [{"block": "b", "nodes": "n[0-1]"}]}},
]
AMD_SMI = [
    {
        "gpu": 0,
        "asic": {"device_id": "0x74a1"},
        "vram": {"size": {"value": 1, "unit": "MB"}},
        "numa": {"node": 0},
    },
    {"gpu": 1, "links": [{"gpu": 0, "link_type": "XGMI", "num_hops": 1, "bandwidth": "1-2"}]},
]
CASES = {
    "hwloc": (source, samples.hwloc()),
    "nvidia-smi": (source, samples.QUERY + samples.MATRIX + LISTED),
    "rocm-smi": (source, samples.ROCM_SMI),
    "rocm-smi values": (lambda value: source(json.dumps(value)), json.loads(samples.ROCM_SMI)),
    "kfd": (kfd, "~".join(samples.kfd().values())),
    "cluster": (lambda text: assert_valid(parse_resources(text)), samples.CLUSTER),
    "counts": (lambda text: assert_valid(parse_resources(text)), COUNTED),
    "slurm": (lambda text: slurm_levels([read_conf(text, Path("conf"))], resources().hosts), samples.SLURM),
    "slurm yaml": (lambda value: slurm_levels(read_yaml(json.dumps(value)), resources().hosts), SLURM_YAML),
    "amd-smi": (lambda value: source(json.dumps(value)), AMD_SMI),
    "yaml": (
        lambda text: read_submission([io.BytesIO(text.encode())]),
        yaml.safe_dump(samples.volcano_job()),
    ),
    "TrainJob": (read_manifests, TRAIN_JOB),
    "PodGroup": (read_manifests, POD_GROUP),
    "Volcano": (read_manifests, [samples.volcano_job(networkTopology={"highestTierAllowed": 1})]),
}


@pytest.mark.parametrize("name", CASES)
@QUICK
@given(st.data())
def test_only_format_errors_escape(name, data):
    assert_read_or_refused(*CASES[name], data)

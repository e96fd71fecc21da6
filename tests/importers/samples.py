"""Small files as hardware tools and Kubernetes users write them."""

import json


def hwloc(version="2.0"):
    """Two packages of two cores with two threads. GPUs 1 and 0 are in the first, and NVLink joins them."""

    def gpu(index):
        return f"""<object type="PCIDev" pci_busid="0000:0{index}:00.0" pci_type="0302 [10de:20b0] [0:0] a1">
          <object type="OSDev" name="cuda{index}">
          <info name="GPUModel" value="NVIDIA A100-SXM4-40GB"/></object>
          <object type="OSDev" name="nvml{index}" gp_index="5{index}"/></object>"""

    def package(number, gpus):
        cpuset = f'cpuset="{0x33 << 2 * number:#x}"'
        cores = "".join(f'<object type="Core" cpuset="{0x11 << 2 * number + core:#x}"/>' for core in (0, 1))
        inside = cores + "".join(f'<object type="Bridge">{gpu(index)}</object>' for index in gpus)
        numa = f'<object type="NUMANode" os_index="{number}" {cpuset} local_memory="{2**31}">'
        if not version:
            return f'{numa}<object type="Socket" {cpuset}>{inside}</object></object>'
        return f'<object type="Package" {cpuset}>{numa}</object>{inside}</object>'

    return f"""<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology {f'version="{version}"' if version else ""}>
<object type="Machine" cpuset="0xff"><info name="HostName" value="box.example.org"/>
{package(0, [1, 0])}
{package(1, [2])}
</object>
<distances2 type="OSDev" name="NVLinkBandwidth" indexing="gp"><indexes>50 51 52</indexes>
<u64values>1000000 50000 0 50000 1000000 0 0 0 1000000</u64values></distances2>
</topology>
"""


def kfd():
    """Two CPU nodes of four threads, each with an xGMI pair. The last pair are partitions of one card."""
    files = {}
    for number in (0, 1):
        files[f"{number}/properties"] = "cpu_cores_count 4\nsimd_count 0\n"
        files[f"{number}/mem_banks/0/properties"] = f"heap_type 0\nsize_in_bytes {2**30}\n"
    for number, location in zip((2, 3, 4, 5), (1024, 256, 512, 513), strict=True):
        files[f"{number}/properties"] = f"simd_count 416\ndevice_id 29711\nlocation_id {location}\n"
        files[f"{number}/io_links/0/properties"] = f"type 2\nnode_to {number // 4}\nweight 20\n"
        files[f"{number}/io_links/1/properties"] = f"type 11\nnode_to {number ^ 1}\nmax_bandwidth 50000\n"
    return files


def write_tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


QUERY = "index, name\n0, NVIDIA H100 PCIe\n1, NVIDIA H100 PCIe\n2, NVIDIA H100 PCIe\n"
MATRIX = """\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV12\tSYS\tPIX\t0-1,4-5\t0\t\tN/A
GPU1\tNV12\t X \tSYS\tPXB\t0-1,4-5\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\t2-3,6-7\t1\t\tN/A
NIC0\tPIX\tPXB\tSYS\t X
"""
ROCM_SMI = json.dumps(
    {
        f"card{n}": {"Card Series": "AMD Instinct MI250X", "(Topology) Numa Node": str(n // 2)}
        for n in range(3)
    }
    | {
        "system": {
            "(Topology) Link type between DRM devices 0 and 1": "XGMI",
            "(Topology) Link type between DRM devices 0 and 2": "PCIE",
        }
    },
    indent=1,
)

CLUSTER = """version = 1

[[nodes]]
hosts = "gpu[0-3]"
cores = 8
memory = "64G"
sockets = 2
numa = 4
gpus = 4
gpu_vendor = "AMD"
gpu_model = "Instinct MI210"
gpu_links = ["0-1", "2-3"]

[[nodes]]
hosts = "cpu[0-1]"
cores = 16
properties = ["ssd"]

[levels]
row = 6
rack = { a = "gpu[0-1],cpu0", b = "gpu[2-3]" }
"""

SLURM = """# leaves
SwitchName=leaf0 Nodes=n[0-1]
switchname=leaf1 nodes=n2,\\
n3,elsewhere[0-1]x[0-1] LinkSpeed=10
SwitchName=top Switches=leaf[0-1]  # the spine
BlockName=b0 Nodes=n0
BlockName=b1 Nodes=n1
BlockName=b2 Nodes=n[2]
BlockSizes=1,2
"""


def manifest(kind, name, spec, api="v1", **metadata):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def container(name="node", **requests):
    return {"name": name, "image": "any", "resources": {"requests": requests}}


def pod_template(*containers, **spec):
    return {"spec": {"containers": list(containers or [container(cpu=1)]), **spec}}


def pod_set(name, step=None):
    labels = {"trainer.kubeflow.org/trainjob-ancestor-step": step} if step else {}
    return {"name": name, "template": {"metadata": {"labels": labels}, "spec": {"template": pod_template()}}}


def train_job(sets=None, policy=None, **spec):
    sets = sets or [
        pod_set("dataset", "dataset-initializer"),
        pod_set("model", "model-initializer"),
        pod_set("node", "trainer"),
    ]
    runtime = {
        "mlPolicy": policy or {"numNodes": 100, "torch": {}},
        "podGroupPolicy": {"coscheduling": {"scheduleTimeoutSeconds": 120}},
        "template": {"spec": {"replicatedJobs": sets}},
    }
    return [
        manifest("TrainJob", "train", {"runtimeRef": {"name": "torch", "kind": "TrainingRuntime"}, **spec}),
        manifest("TrainingRuntime", "torch", runtime),
    ]


def volcano_job(**spec):
    tasks = [
        {"name": "ps", "replicas": 1, "template": pod_template(container(cpu=2))},
        {"name": "worker", "replicas": 4, "minAvailable": 2, "template": pod_template(container(cpu="500m"))},
    ]
    return manifest("Job", "tf", {"tasks": tasks, **spec}, "batch.volcano.sh/v1alpha1")

"""This host and its device plugins, with a made-up /sys and stand-ins for the vendors' tools."""

import os
import shutil

import pytest

from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.idset import bits
from fluxsched.importers.devices.amd import Amd
from fluxsched.importers.discovery import cpus_of_cores, discover, gpu_environment
from fluxsched.importers.host import Host
from tests.formats.samples import domains
from tests.importers import samples

PLUGIN = """
from fluxsched.plugins import Device, DeviceLink

class Acme:
    def devices(self):
        return [Device(index=0, model="Rocket 1"), Device(index=1, model="Rocket 1")]
    def links(self):
        return [DeviceLink(0, 1, "rope", 100)]
    def environment(self, devices):
        return {"ACME_DEVICES": " ".join(str(device.index) for device in devices)}
"""


@pytest.fixture
def root(tmp_path):
    """Two sockets that take CPU numbers in turn. CPUs n and n + 4 are one core."""
    files = {"sys/devices/system/cpu/online": "0-7\n", "proc/meminfo": "MemTotal: 8388608 kB\n"}
    for cpu in range(8):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"] = f"{cpu % 2}\n"
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}\n"
    for number, cpus in enumerate(["0,2,4,6", "1,3,5,7"]):
        files[f"sys/devices/system/node/node{number}/cpulist"] = cpus
        files[f"sys/devices/system/node/node{number}/meminfo"] = f"Node {number} MemTotal:  4194304 kB\n"
    return samples.write_tree(tmp_path, files)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Hides the real vendors, and returns a function that installs a script as nvidia-smi."""
    cat = shutil.which("cat")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(Amd.__init__, "__defaults__", (tmp_path / "kfd",))
    samples.write_tree(tmp_path, {"query": samples.QUERY, "matrix": samples.MATRIX})

    def install(script=f'[ "$1" = topo ] && {cat} {tmp_path}/matrix || {cat} {tmp_path}/query'):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_cores_are_numbered_by_socket_and_have_all_their_threads(root):
    host = Host(root, range(8))
    layout = host.node().layout()
    assert (domains(layout, "numa"), layout.memory) == ([(0b0011, 0), (0b1100, 0)], 8192)
    assert [host.cpus([core]) for core in range(4)] == [{0, 4}, {2, 6}, {1, 5}, {3, 7}]
    with pytest.raises(FluxschedError, match="no core 4"):
        host.cpus([4])


def test_a_cpuset_leaves_out_cores_and_keeps_their_numbers(root):
    host = Host(root, [1, 3, 7])
    assert (host.node().cores, host.node().memory, host.cpus([2, 3])) == (0b1100, 4096, {1, 3, 7})


@pytest.mark.parametrize(
    ("line", "path"), [("0::/a/b", "a/memory.max"), ("4:memory:/a/b", "memory/a/memory.limit_in_bytes")]
)
def test_a_cgroup_limits_memory(root, line, path):
    samples.write_tree(root, {"proc/self/cgroup": line, f"sys/fs/cgroup/{path}": str(2**30)})
    layout = Host(root, range(8)).node().layout()
    assert (layout.memory, layout.domains[0].memory) == (1024, 512)


def test_without_sysfs_each_cpu_is_a_core(tmp_path):
    assert Host(tmp_path, [0, 1, 2]).node().cores == 0b111


def test_this_host_has_the_cpus_that_this_process_may_use(nvidia_smi):
    [entry] = discover().entries
    assert (cpus_of_cores(bits(entry.cores)), entry.gpus) == (os.sched_getaffinity(0), 0)


def test_a_missing_driver_means_no_gpus(nvidia_smi):
    nvidia_smi(
        'echo "NVIDIA-SMI has failed because it couldn\'t communicate with the NVIDIA driver."; exit 9'
    )
    assert discover().entries[0].gpus == 0


@pytest.mark.parametrize("script", ["echo rubbish", "echo 'Unknown Error'; exit 255"])
def test_output_that_cannot_be_read_names_the_tool(nvidia_smi, script):
    nvidia_smi(script)
    with pytest.raises(FluxschedError, match="nvidia-smi"):
        discover()


def test_each_vendor_is_given_its_own_numbers(nvidia_smi, tmp_path):
    nvidia_smi()
    samples.write_tree(tmp_path / "kfd/nodes", samples.kfd())
    assert discover().entries[0].gpus == 0b1111111
    assert gpu_environment([2, 4, 6]) == {
        "CUDA_VISIBLE_DEVICES": "2",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "ROCR_VISIBLE_DEVICES": "1,3",
        "HIP_VISIBLE_DEVICES": "0,1",
    }
    assert gpu_environment([3])["CUDA_VISIBLE_DEVICES"] == ""
    with pytest.raises(FluxschedError, match="no GPU 7"):
        gpu_environment([7])


def test_gpus_that_only_a_resource_file_declares_go_to_every_vendor(nvidia_smi):
    environment = gpu_environment([3, 1])
    assert environment["CUDA_VISIBLE_DEVICES"] == environment["ROCR_VISIBLE_DEVICES"] == "1,3"


def install_plugin(folder, monkeypatch, target):
    files = {
        "acme_gpus.py": PLUGIN,
        "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
        "acme-1.dist-info/entry_points.txt": f"[fluxsched.devices]\nacme = {target}\n",
    }
    monkeypatch.syspath_prepend(samples.write_tree(folder, files))


def test_another_package_adds_a_vendor(nvidia_smi, tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, "acme_gpus:Acme")
    assert set(discover().properties) == {"acme", "rocket-1"}
    assert gpu_environment([1]) == {"ACME_DEVICES": "1"}


def test_a_broken_plugin_is_named(nvidia_smi, tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, "acme_gpus:Missing")
    with pytest.raises(FluxschedError, match="plugin 'acme' failed"):
        discover()

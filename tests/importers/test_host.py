"""This host's cores and memory, with a made-up /sys."""

import os

import pytest

from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.idset import bits
from fluxsched.importers.discovery import discover
from fluxsched.importers.host import Host
from fluxsched.importers.job_environment import cpus_of_cores
from tests.formats.samples import domains
from tests.importers import samples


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


def test_this_host_has_the_cpus_that_this_process_may_use():
    [entry] = discover().entries
    assert cpus_of_cores(bits(entry.cores)) == os.sched_getaffinity(0)

"""This host's cores and memory, from Linux's /sys and /proc."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fluxsched.formats.errors import FluxschedError
from fluxsched.formats.idset import bits
from fluxsched.importers.node import Node, Numa
from fluxsched.importers.numbers import cpu_list, optional


class Host:
    """Cores are numbered across the whole machine, so that processes with different affinities agree."""

    def __init__(self, root: Path = Path("/"), allowed: Iterable[int] | None = None) -> None:
        self._root = root
        # The kernel keeps a process's affinity inside its cgroup's cpuset.
        self._allowed = sum(1 << cpu for cpu in (os.sched_getaffinity(0) if allowed is None else allowed))
        online = cpu_list(self._read("sys/devices/system/cpu/online")) | self._allowed
        self._numas = {
            int(folder.name[4:]): cpu_list(self._read(folder / "cpulist"))
            for folder in root.glob("sys/devices/system/node/node[0-9]*")
        }
        self._sockets: dict[str, int] = {}
        cores: dict[str, int] = {}
        for cpu in bits(online):
            folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
            socket = self._read(f"{folder}/physical_package_id")
            siblings = self._read(f"{folder}/thread_siblings_list") or str(cpu)
            self._sockets[socket] = self._sockets.get(socket, 0) | 1 << cpu
            cores[siblings] = cores.get(siblings, 0) | 1 << cpu
        self._cores = sorted(cores.values(), key=self._place)

    def _read(self, path: str | Path) -> str:
        """Empty where the file is missing, as many are in sandboxes."""
        try:
            return (self._root / path).read_text(errors="replace").strip()
        except OSError:
            return ""

    def _place(self, cpus: int) -> list[int]:
        """By socket, NUMA node and core, each by its first CPU, which is hwloc's order."""
        around = [each for each in (*self._sockets.values(), *self._numas.values(), cpus) if each & cpus]
        return [next(bits(each)) for each in around]

    def _cores_with(self, cpus: int) -> int:
        return sum(1 << core for core, own in enumerate(self._cores) if own & cpus & self._allowed)

    def cpus(self, cores: Iterable[int]) -> set[int]:
        found: set[int] = set()
        for core in cores:
            if not 0 <= core < len(self._cores):
                raise FluxschedError(f"this host has no core {core}: its cores are 0-{len(self._cores) - 1}")
            found.update(bits(self._cores[core] & self._allowed or self._cores[core]))
        return found

    def node(self) -> Node:
        node = Node(os.uname().nodename.partition(".")[0], self._cores_with(self._allowed))
        node.sockets = [self._cores_with(cpus) for cpus in self._sockets.values()]
        for number, cpus in sorted(self._numas.items()):
            memory = _total(self._read(f"sys/devices/system/node/node{number}/meminfo"))
            node.numas[number] = Numa(self._cores_with(cpus), memory)
        local = sum(numa.memory for numa in node.numas.values() if numa.cores)
        known = [local, _total(self._read("proc/meminfo")), *self._cgroup_limits()]
        node.memory = min(filter(None, known), default=0)
        for numa in node.numas.values():
            numa.memory = numa.memory * node.memory // (local or 1)
        return node

    def _cgroup_limits(self) -> Iterator[int]:
        """In MiB, of this process's cgroup and those above it, under version 2 or 1."""
        for line in self._read("proc/self/cgroup").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                own = Path(path.lstrip("/"))
                for folder in (own, *own.parents):
                    yield (optional(self._read(Path("sys/fs/cgroup", controllers, folder, name))) or 0) >> 20


def _total(meminfo: str) -> int:
    match = re.search(r"MemTotal:\s+([0-9]+) kB", meminfo)
    return int(match[1]) >> 10 if match else 0

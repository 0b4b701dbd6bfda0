"""NUMA nodes and physical cores, cut down to what the affinity mask and the cpuset allow."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runtime.machine.kernel_files import (
    read_counters,
    read_ids,
    read_kstat,
    read_numbers,
    read_status_ids,
)

Core = tuple[int, ...]  # the usable hardware threads of one physical core

_FAR = 255  # the largest distance that firmware can state


@dataclass(frozen=True)
class Node:
    """A node with usable memory. Its cores include those of nearby nodes that have none."""

    id: int
    cores: tuple[Core, ...]
    available_memory: int
    distances: Mapping[int, int]

    def distance(self, other: int) -> int:
        return self.distances.get(other, _FAR)


def read_nodes(root: Path) -> tuple[Node, ...]:
    """At least one node, in order of id. Every usable CPU is on exactly one of them."""
    folders = {
        int(folder.name.removeprefix("node")): folder
        for folder in root.glob("sys/devices/system/node/node*")
        if re.fullmatch(r"node[0-9]+", folder.name)
    }
    ids = sorted(folders)
    distances = {
        node: dict(zip(ids, read_numbers(folders[node] / "distance"), strict=False)) for node in ids
    }
    meminfo = {node: read_counters(folders[node] / "meminfo") for node in ids}
    # The kernel derives this list from the cpuset.mems of the cgroup and all its ancestors.
    allowed = read_status_ids(root, "Mems_allowed_list") or ids
    with_memory = [node for node in ids if node in allowed and meminfo[node].get("MemTotal")]
    cores = _usable_cores(root)
    if not with_memory:
        return (Node(0, cores, host_memory(root), {}),)

    homes = {
        cpu: node if node in with_memory else _nearest(with_memory, distances[node])
        for node in ids
        for cpu in read_ids(folders[node] / "cpulist")
    }
    # ZFS does not say on which nodes its cache lies, so each is given its share by size.
    totals = sum(meminfo[node].get("MemTotal", 0) for node in ids)
    arc = _reclaimable_arc(root)
    return tuple(
        Node(
            node,
            tuple(core for core in cores if homes.get(core[0], with_memory[0]) == node),
            _free_or_reclaimable(meminfo[node]) + arc * meminfo[node]["MemTotal"] // totals,
            distances[node],
        )
        for node in with_memory
    )


def host_memory(root: Path) -> int:
    """Bytes that the whole host can hand out without swapping."""
    meminfo = read_counters(root / "proc/meminfo")
    if not meminfo.keys() & {"MemAvailable", "MemFree"}:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return meminfo.get("MemAvailable", _free_or_reclaimable(meminfo)) + _reclaimable_arc(root)


def _reclaimable_arc(root: Path) -> int:
    """ZFS shrinks its cache to `c_min` on demand, but the kernel counts all of it as used."""
    arc = read_kstat(root / "proc/spl/kstat/zfs/arcstats")
    return max(0, arc["size"] - arc["c_min"]) if arc.keys() >= {"size", "c_min"} else 0


def _free_or_reclaimable(meminfo: Mapping[str, int]) -> int:
    # KReclaimable is SReclaimable and whatever else has a shrinker; it came with Linux 4.20.
    kernel = meminfo.get("KReclaimable", meminfo.get("SReclaimable", 0))
    return kernel + sum(meminfo.get(n, 0) for n in ("MemFree", "Active(file)", "Inactive(file)"))


def _nearest(nodes: list[int], distances: Mapping[int, int]) -> int:
    return min(nodes, key=lambda node: distances.get(node, _FAR))


def _usable_cores(root: Path) -> tuple[Core, ...]:
    folder = root / "sys/devices/system/cpu"
    allowed = read_status_ids(root, "Cpus_allowed_list") or frozenset(os.sched_getaffinity(0))
    cores = defaultdict(list)
    for cpu in sorted(allowed & read_ids(folder / "online") or allowed):
        siblings = read_ids(folder / f"cpu{cpu}/topology/thread_siblings_list")
        cores[min(siblings, default=cpu)].append(cpu)
    return tuple(tuple(cpus) for cpus in cores.values())

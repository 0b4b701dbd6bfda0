"""One snapshot of the topology and the limits, and the thread plan that follows from it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from runtime.machine import cgroup
from runtime.machine.kernel_files import read_counters
from runtime.machine.teams import Team, group_nodes, place_workers
from runtime.machine.topology import Node, host_memory, read_nodes

MAX_THREADS = 4096
_SAFE_SHARE = 0.95  # of the available memory, which is an estimate


@dataclass(frozen=True)
class Machine:
    nodes: tuple[Node, ...]  # those with usable memory; some may have no usable cores
    available_memory: int  # bytes: the least of the host, the cpuset's nodes and the cgroup
    cpu_quota: float | None
    limit: int | None = None  # bytes for the whole process, if that is what bounds its memory

    @property
    def fillable_memory(self) -> int:
        """What may be taken to the last byte."""
        return self.available_memory if self.limit else int(_SAFE_SHARE * self.available_memory)

    def within(self, limit: int) -> "Machine":
        """For a process that may hold `limit` bytes, counting those that it has already."""
        left = max(0, limit - read_counters(Path("/proc/self/status")).get("VmRSS", 0))
        if left >= self.available_memory:
            return self
        is_safe = left <= self.fillable_memory
        return replace(self, available_memory=left, limit=limit if is_safe else None)

    @property
    def usable_threads(self) -> int:
        """The default thread count. With more threads than this, workers must not spin."""
        cores = sum(len(node.cores) for node in self.nodes)
        # Rounding up spends the whole quota. The kernel pauses all of a cgroup's threads
        # together, so none is left spinning for a paused one.
        return cores if self.cpu_quota is None else min(cores, math.ceil(self.cpu_quota))

    def plan_teams(self, threads: int | None, max_teams: int | None = None) -> list[Team]:
        """One team per node with usable CPUs, or fewer teams that each span nearby nodes."""
        if threads is None:
            threads = self.usable_threads
        if not 1 <= threads <= MAX_THREADS:
            raise ValueError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
        if max_teams is not None and max_teams < 1:
            raise ValueError(f"there must be at least one team of threads, not {max_teams}")
        nodes = [node for node in self.nodes if node.cores]
        groups = group_nodes(nodes, min(len(nodes), threads, max_teams or threads))
        cores = [[core for node in group for core in node.cores] for group in groups]
        return [
            self._team(group, workers)
            for group, workers in zip(groups, place_workers(cores, threads), strict=True)
        ]

    def _team(self, nodes: list[Node], workers: list[list[int]]) -> Team:
        bound = len(nodes) == 1 and len(self.nodes) > 1
        memory = min(self.available_memory, sum(node.available_memory for node in nodes))
        return Team(nodes[0].id if bound else None, workers, memory)


def read_machine(root: Path = Path("/")) -> Machine:
    """Reads `proc` and `sys` under `root`. Whatever is missing there counts as no restriction."""
    nodes = read_nodes(root)
    memory = min(host_memory(root), sum(node.available_memory for node in nodes))
    if (headroom := cgroup.memory_headroom(root)) is not None:
        memory = min(memory, headroom)
    return Machine(nodes, memory, cgroup.cpu_quota(root))

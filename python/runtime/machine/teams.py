"""Spreads worker threads over NUMA nodes and says where each may run."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.machine.topology import Core, Node


@dataclass(frozen=True)
class Team:
    """Workers that share one slice of the weights."""

    node: int | None  # where to place its memory; None when it spans nodes or there is only one
    workers: list[list[int]]  # the CPUs that each worker may run on
    available_memory: int


def group_nodes(nodes: Sequence[Node], count: int) -> list[list[Node]]:
    """`count` groups of nearly equal size, each of nodes that are close together."""
    groups = []
    left = list(nodes)
    for groups_left in range(count, 0, -1):
        first, *others = left
        others.sort(key=lambda node: first.distance(node.id))
        group = [first, *others[: len(left) // groups_left - 1]]
        groups.append(group)
        left = [node for node in left if node not in group]
    return groups


def place_workers(team_cores: Sequence[Sequence[Core]], threads: int) -> list[list[list[int]]]:
    """For each team, the CPUs of each worker. Teams stay as even as their cores allow."""
    counts = [0] * len(team_cores)
    cpus = [sum(map(len, cores)) for cores in team_cores]

    def crowding(team: int) -> tuple[int, bool, int]:
        # Idle cores go first, then idle hardware threads, and only then is a CPU shared.
        return counts[team] // cpus[team], counts[team] >= len(team_cores[team]), counts[team]

    for _ in range(threads):
        counts[min(range(len(counts)), key=crowding)] += 1
    return [_worker_cpus(cores, count) for cores, count in zip(team_cores, counts, strict=True)]


def _worker_cpus(cores: Sequence[Core], count: int) -> list[list[int]]:
    cpus = sorted(cpu for core in cores for cpu in core)
    if not len(cores) <= count <= len(cpus):
        # With cores to spare, two such processes would pin to the same ones; with too few, a
        # pinned worker could not move to a CPU that falls idle. The scheduler does better.
        return [list(cpus) for _ in range(count)]
    widest = max(map(len, cores))
    seats = [list(core) for sibling in range(widest) for core in cores if sibling < len(core)]
    return seats[:count]

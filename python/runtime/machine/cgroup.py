"""CPU and memory limits of this process's cgroup, v1 or v2. The tightest ancestor decides."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from runtime.machine.kernel_files import read, read_counters, read_numbers

_UNIFIED = ""  # v2 lists no controllers in /proc/self/cgroup


def cpu_quota(root: Path) -> float | None:
    """How many CPUs' worth of time the process may use."""
    quotas = []
    for group in groups(root, "cpu"):
        budget = read_numbers(group / "cpu.max") or (
            read_numbers(group / "cpu.cfs_quota_us") + read_numbers(group / "cpu.cfs_period_us")
        )
        if len(budget) == 2 and all(budget):
            quotas.append(budget[0] / budget[1])
    return min(quotas, default=None)


def memory_headroom(root: Path) -> int | None:
    """Bytes left under the limit, counting the caches that the kernel would drop first."""
    headrooms = []
    for group in groups(root, "memory"):
        stat = read_counters(group / "memory.stat")
        # Past memory.high the kernel throttles the group to a crawl, so it is a limit too.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [limit for name in names for limit in read_numbers(group / name)]
        if hidden_ancestors_limit := stat.get("hierarchical_memory_limit"):
            limits.append(hidden_ancestors_limit)
        if not limits:
            continue
        usage = read_numbers(group / "memory.current") or read_numbers(
            group / "memory.usage_in_bytes"
        )
        cache = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("active_file", "inactive_file", "slab_reclaimable")
        )
        headrooms.append(max(0, min(limits) - max(0, sum(usage) - cache)))
    return min(headrooms, default=None)


def groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group and of each ancestor that is mounted."""
    memberships = _memberships(root)
    hierarchy = controller if controller in memberships else _UNIFIED
    if (group := memberships.get(hierarchy)) is None:
        return
    for subtree, mount_point in _mounts(root, hierarchy):
        # A container sees only its own subtree, sometimes under a name from outside.
        visible = group.is_relative_to(subtree) and ".." not in group.parts
        inner = group.relative_to(subtree) if visible else PurePosixPath()
        for level in (inner, *inner.parents):
            yield root / mount_point.lstrip("/") / level


def _memberships(root: Path) -> dict[str, PurePosixPath]:
    rows = (line.split(":", 2) for line in read(root / "proc/self/cgroup").splitlines())
    return {
        controller: PurePosixPath(row[2])
        for row in rows
        if len(row) == 3
        for controller in row[1].split(",")
    }


def _mounts(root: Path, hierarchy: str) -> Iterator[tuple[str, str]]:
    """The subtree and the mount point of each mount of a hierarchy."""
    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(filesystem) < 3:
            continue
        kind, options = filesystem[0], filesystem[2].split(",")
        if (kind == "cgroup2" and hierarchy == _UNIFIED) or (
            kind == "cgroup" and hierarchy in options
        ):
            yield _unescaped(mount[3]), _unescaped(mount[4])


def _unescaped(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal, and systemd's names have backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)

"""Controls what an engine finds in the page cache, and how much memory it may have."""

import mmap
import os
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from runtime.machine import cgroup
from runtime.machine.kernel_files import read_counters

_MAX_PASSES = 3
_LEFT_FREE = 512 << 20  # so that no cached file has to go


def cache_file(path: Path) -> None:
    """A pass that needed the disk is repeated: the kernel soonest drops what was read only once."""
    buffer = bytearray(1 << 24)
    for _ in range(_MAX_PASSES):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == before:
            return


def back_free_memory(nbytes: int) -> None:
    """Uses so much and frees it. A virtual machine's host may supply a page only at its first use,
    and take it back a while after it is freed; a real server has all of its pages."""
    if nbytes:
        # Not in this process, whose peak memory every engine that it starts would inherit.
        with ProcessPoolExecutor(1) as process:
            process.submit(_touch, nbytes).result()


def _touch(nbytes: int) -> None:
    free = read_counters(Path("/proc/meminfo"))["MemFree"] - _LEFT_FREE
    pages = np.empty((max(0, min(nbytes, free)) // mmap.PAGESIZE, mmap.PAGESIZE), np.uint8)
    parts = np.array_split(pages[:, 0], len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(len(parts)) as threads:
        list(threads.map(lambda part: part.fill(1), parts))


def evict_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def capped(nbytes: int) -> Iterator[list[str]]:
    """What to put before a command, so that it and the files that it caches get so much."""
    if not nbytes:
        yield []
        return
    own = next(cgroup.groups(Path("/"), "memory"), None)
    if not (own and (own / "memory.limit_in_bytes").exists()):  # cgroup v2
        limits = [f"-pMemoryMax={nbytes}", "-pMemorySwapMax=0"]
        yield ["systemd-run", "--user", "--scope", "--quiet", *limits]
        return
    (group := own / f"compare-{os.getpid()}").mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(nbytes))
        (group / "memory.swappiness").write_text("0")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()

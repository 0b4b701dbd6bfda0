"""The text formats of procfs, sysfs and cgroupfs. A missing or malformed file reads as empty."""

import re
from pathlib import Path

_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?", re.ASCII)
_COUNTER = re.compile(r"([^\s:]+):?[ \t]+(\d+)( kB)?$", re.ASCII | re.MULTILINE)
_KSTAT = re.compile(r"^(\w+) +\d+ +(\d+)$", re.ASCII | re.MULTILINE)


def read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""


def read_numbers(path: Path) -> list[int]:
    """Whitespace-separated counts; empty for `max` and `-1`, which both mean no limit."""
    words = read(path).split()
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def read_counters(path: Path) -> dict[str, int]:
    """The lines of a `meminfo` or `memory.stat` file, in bytes."""
    return {
        name: int(value) * (1024 if unit else 1)
        for name, value, unit in _COUNTER.findall(read(path))
    }


def read_kstat(path: Path) -> dict[str, int]:
    """ZFS's counters: each line is a name, a type and a value."""
    return {name: int(value) for name, value in _KSTAT.findall(read(path))}


def parse_ids(text: str) -> frozenset[int]:
    """A list of CPUs or nodes such as `0-3,8`."""
    ids: set[int] = set()
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part.strip())):
            return frozenset()
        ids.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(ids)


def read_ids(path: Path) -> frozenset[int]:
    return parse_ids(read(path))


def read_status_ids(root: Path, field: str) -> frozenset[int]:
    """Of the calling thread: `self` is the main one, which is pinned while it runs a step."""
    status = read(root / "proc/thread-self/status") or read(root / "proc/self/status")
    match = re.search(rf"^{field}:(.*)", status, re.MULTILINE)
    return parse_ids(match[1] if match else "")

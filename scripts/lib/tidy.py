"""Runs clang-tidy on each source of a finished build that has changed since it last passed.

An object file is rebuilt whenever its source, a header or a flag changes, so its date says what
needs another look. In a fresh build folder that is everything.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def objects_by_source(build: Path) -> dict[Path, list[Path]]:
    """Our own sources. A kernel has one object file for each instruction set."""
    objects = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        source = Path(entry["file"])
        if source.is_relative_to(ROOT / "cpp") or source.is_relative_to(ROOT / "tests"):
            objects[source].append(build / entry["output"])
    return objects


def stamp(objects: list[Path]) -> Path:
    return objects[0].with_suffix(".tidy")


def is_stale(objects: list[Path]) -> bool:
    changed = max(path.stat().st_mtime_ns for path in [*objects, ROOT / ".clang-tidy"])
    return not stamp(objects).exists() or stamp(objects).stat().st_mtime_ns < changed


def main(build: Path) -> int:
    objects = objects_by_source(build)
    if not objects:
        sys.exit(f"{build} compiles none of the sources under {ROOT}")

    def check(source: Path) -> bool:
        command = ["clang-tidy", "--quiet", "-p", str(build), str(source)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout or result.stderr, end="", flush=True)
        else:
            stamp(objects[source]).touch()
        return not result.returncode

    stale = [source for source in objects if is_stale(objects[source])]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, stale)).count(False)
    print(f"{len(stale)} of {len(objects)} sources checked, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

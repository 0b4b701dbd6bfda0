"""Runs clang-tidy on the C++ that has changed, or with --all on everything, in a finished build.

Changes count from the last commit that passed in this build folder. A fresh folder has none, and
starts with the newest commit that touched C++.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("cpp", "tests/cpp")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def files_read(build: Path) -> dict[Path, set[Path]]:
    """What the compiler read for each of our sources, the source included."""
    entries = json.loads((build / "compile_commands.json").read_bytes())
    sources = {build / entry["output"]: Path(entry["file"]) for entry in entries}
    read: dict[Path, set[Path]] = defaultdict(set)
    for record in output_of("ninja", "-C", build, "-t", "deps").strip().split("\n\n"):
        title, *names = record.splitlines()
        source = sources.get(build / title.partition(": #deps")[0])
        if source and any(source.is_relative_to(ROOT / folder) for folder in FOLDERS):
            read[source] |= {Path(os.path.normpath(build / name.strip())) for name in names}
    return read


def changed_files(passed: Path) -> set[Path]:
    if passed.exists():
        base = passed.read_text().strip()
    else:
        base = output_of("git", "log", "-1", "--format=%H", "--", *FOLDERS).strip() + "~"
    names = output_of("git", "diff", "--name-only", "-z", base, "--")
    names += output_of("git", "ls-files", "--others", "--exclude-standard", "-z")
    return {ROOT / name for name in names.split("\0")}


def covering(changed: set[Path], read: dict[Path, set[Path]]) -> set[Path]:
    """The changed sources, and for each other changed file the lightest source that reads it."""
    chosen = changed & read.keys()
    for path in sorted(changed):
        readers = [source for source in read if path in read[source]]
        if readers and chosen.isdisjoint(readers):
            chosen.add(min(readers, key=lambda source: len(read[source])))
    return chosen


def main(build: Path, everything: bool) -> int:
    read, passed = files_read(build), build / "tidy-passed"
    if not read:
        sys.exit(f"{build} has compiled none of the sources under {ROOT}")
    try:
        head, changed = output_of("git", "rev-parse", "HEAD"), changed_files(passed)
    except (OSError, subprocess.CalledProcessError):  # no history to compare with
        head, changed = "", set(read)
    everything |= ROOT / ".clang-tidy" in changed
    sources = sorted(read if everything else covering(changed, read))

    def check(source: Path) -> bool:
        command = ["clang-tidy", "--quiet", "-p", str(build), str(source)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout or result.stderr, end="", flush=True)
        return not result.returncode

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, sources)).count(False)
    print(f"{len(sources)} of {len(read)} sources checked, {failures} with findings")
    if head and not failures:
        passed.write_text(head)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), "--all" in sys.argv[2:]))

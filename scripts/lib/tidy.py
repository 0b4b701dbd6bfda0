"""Runs clang-tidy on the C++ that has changed, or with --all on everything, in a finished build.

Changes count from the last commit that passed in this build folder. A fresh folder has none, and
starts with the newest commit that touched C++.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("cpp", "tests/cpp")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True, order=True)
class Unit:
    """One compilation. A kernel's source has one for each instruction set."""

    source: Path
    entry: str  # as in compile_commands.json


def files_read(build: Path) -> dict[Unit, set[Path]]:
    """What the compiler read for each of our sources, the source included."""
    entries = json.loads((build / "compile_commands.json").read_bytes())
    units = {build / e["output"]: Unit(Path(e["file"]), json.dumps(e)) for e in entries}
    read = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").strip().split("\n\n"):
        title, *names = record.splitlines()
        unit = units.get(build / title.partition(": #deps")[0])
        if unit and any(unit.source.is_relative_to(ROOT / folder) for folder in FOLDERS):
            read[unit] = {Path(os.path.normpath(build / name.strip())) for name in names}
    return read


def changed_files(passed: Path) -> set[Path]:
    if passed.exists():
        base = passed.read_text().strip()
    else:
        base = output_of("git", "log", "-1", "--format=%H", "--", *FOLDERS).strip() + "~"
    names = output_of("git", "diff", "--name-only", "-z", base, "--")
    names += output_of("git", "ls-files", "--others", "--exclude-standard", "-z")
    return {ROOT / name for name in names.split("\0")}


def covering(changed: set[Path], read: dict[Unit, set[Path]]) -> set[Unit]:
    """Units that between them read every changed file: those that add most, then the lightest."""
    chosen = set()
    left = changed & set().union(*read.values())
    while left:
        unit = min(read, key=lambda unit: (-len(read[unit] & left), len(read[unit]), unit))
        chosen.add(unit)
        left -= read[unit]
    return chosen


def passes(unit: Unit) -> bool:
    with TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(f"[{unit.entry}]")
        command = ["clang-tidy", "--quiet", "-p", folder, str(unit.source)]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout or result.stderr, end="", flush=True)
    return not result.returncode


def main(build: Path, everything: bool) -> int:
    read, passed = files_read(build), build / "tidy-passed"
    if not read:
        sys.exit(f"{build} has compiled none of the sources under {ROOT}")
    try:
        head, changed = output_of("git", "rev-parse", "HEAD"), changed_files(passed)
    except (OSError, subprocess.CalledProcessError):  # no history to compare with
        head, changed = "", {unit.source for unit in read}
    everything |= ROOT / ".clang-tidy" in changed
    units = sorted(read if everything else covering(changed, read))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(passes, units)).count(False)
    print(f"{len(units)} of {len(read)} compilations checked, {failures} with findings")
    if head and not failures:
        passed.write_text(head)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), "--all" in sys.argv[2:]))

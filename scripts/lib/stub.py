"""Writes python/runtime/_native.pyi from the built module. With --check, fails if it is stale."""

import difflib
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

STUB = Path(__file__).resolve().parents[2] / "python/runtime/_native.pyi"
HEADER = "# Written by scripts/lib/stub.py. The headers under cpp/ document each class.\n"
RESPELLINGS = {
    # mypy takes neither of these in an enum, and the methods differ between versions of Python.
    r": typing\.ClassVar\[\w+\]": " = ...",
    r"( +@classmethod\n)? +def __\w+__\([\w, ]+\):\n +\.\.\.\n": "",
    r"typing\.SupportsInt \| typing\.SupportsIndex": "int",
    r"typing\.SupportsFloat \| typing\.SupportsIndex": "float",
    r": (\w+) = None": r": \1 | None = None",  # a null pointer
}


def generated() -> str:
    with TemporaryDirectory() as folder:
        command = ["pybind11_stubgen", "--exit-code", "--output-dir", folder, "runtime._native"]
        command += ["--ignore-invalid-expressions", ".* object at "]  # such a default is `...`
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
        text = Path(folder, "runtime", STUB.name).read_text()
    for pattern, spelling in RESPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    return HEADER + text


def main(check: bool) -> int:
    fresh = generated()
    if not check:
        STUB.write_text(fresh)
        return 0
    changes = list(difflib.unified_diff(STUB.read_text().splitlines(), fresh.splitlines(), n=0))
    if changes:
        print(*changes[2:], f"{STUB.name} is stale: run scripts/lib/stub.py", sep="\n")
    return 1 if changes else 0


if __name__ == "__main__":
    sys.exit(main("--check" in sys.argv[1:]))

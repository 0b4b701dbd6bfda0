"""Checks that a wheel and an sdist hold exactly what they should of a checkout's files."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

BUNDLED_LICENCES = {"third_party/onednn.LICENSE", "third_party/pybind11.LICENSE"}


def compare(archive: Path, held: set[str], expected: set[str]) -> None:
    if held != expected:
        sys.exit(f"{archive.name} lacks {expected - held or '-'}; stray: {held - expected or '-'}")
    print(f"{archive.name}: {len(held)} files, {archive.stat().st_size / 1e6:.1f} MB")


def check_wheel(wheel: Path, tracked: set[str]) -> None:
    name, version, python, *_ = wheel.name.split("-")
    about = {"METADATA", "RECORD", "WHEEL", *(f"licenses/{file}" for file in BUNDLED_LICENCES)}
    expected = {file.removeprefix("python/") for file in tracked if file.startswith("python/")}
    expected |= {f"{name}-{version}.dist-info/{file}" for file in about}
    expected |= {"runtime/py.typed", "runtime/_native.pyi"}
    with zipfile.ZipFile(wheel) as archive:
        held = {entry.filename for entry in archive.infolist() if not entry.is_dir()}
    module = f"runtime/_native.cpython-{python.removeprefix('cp')}-"
    expected.add(next((file for file in held if file.startswith(module)), module))
    compare(wheel, held, expected)


def check_sdist(sdist: Path, tracked: set[str]) -> None:
    with tarfile.open(sdist) as archive:
        held = {entry.name.partition("/")[2] for entry in archive if not entry.isdir()}
    compare(sdist, held, tracked | {"PKG-INFO"})


def main(checkout: Path, wheel: Path, sdist: Path) -> None:
    listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=checkout, text=True)
    tracked = set(listing.split("\0")) - {""}
    check_wheel(wheel, tracked)
    check_sdist(sdist, tracked)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

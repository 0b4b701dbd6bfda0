#!/usr/bin/env python3
"""Run the parsers' property tests at length, with the native module under ASan and UBSan.

Run it with .venv/bin/python, after scripts/test has set that up. It needs GCC. Flags that it does
not know go to pytest. A seed repeats its run.

    check/fuzz.py [--scale N] [--seed N] [-k gguf]
"""

import argparse
import os
import platform
import re
import secrets
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/fuzz"
MAX_MEGABYTES = 3000

RUN_TESTS = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("runtime._native", sys.argv[1])
sys.modules[spec.name] = native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
sys.exit(pytest.main(sys.argv[2:]))
"""


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout.strip()


def build_module() -> Path:
    print(f"Building in {BUILD} (a few minutes the first time)", flush=True)
    options = {
        "RUNTIME_SANITIZE": "address",
        "RUNTIME_ONEDNN": "OFF",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": output_of(sys.executable, "-m", "pybind11", "--cmakedir"),
    }
    defined = (f"-D{name}={value}" for name, value in options.items())
    output_of("cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *defined)
    output_of("cmake", "--build", BUILD, "--target", "_native")
    return next(BUILD.glob("_native*.so"))


def sanitizer_environment() -> dict[str, str]:
    """Python is built without ASan, which must be loaded first and must find C++'s `throw`."""
    compiler = os.environ.get("CXX", "c++")
    libraries = (output_of(compiler, f"-print-file-name=lib{n}.so") for n in ("asan", "stdc++"))
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": f"detect_leaks=0:malloc_context_size=0:hard_rss_limit_mb={MAX_MEGABYTES}",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--scale", type=float, default=15, help="times CI's number of inputs")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    args, for_pytest = parser.parse_known_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # GCC's sanitizers cannot place their shadow memory under recent kernels' address randomisation.
    command = ["setarch", platform.machine(), "--addr-no-randomize", sys.executable, "-c"]
    command += [RUN_TESTS, str(build_module()), "tests/python/properties", "-q"]
    # A sanitizer's report ends the process, so it must not go to a captured descriptor.
    command += ["--capture=sys", "--hypothesis-show-statistics", f"--hypothesis-seed={args.seed}"]
    environment = {**os.environ, **sanitizer_environment(), "FUZZ_SCALE": str(args.scale)}
    print(f"Seed {args.seed}", flush=True)
    inputs = 0
    with subprocess.Popen(
        [*command, *for_pytest], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as tests:
        for line in tests.stdout or ():
            print(line, end="", flush=True)
            inputs += sum(map(int, re.findall(r"(\d+) (?:passing|failing)\b", line)))
    print(f"{inputs:,} inputs from seed {args.seed}: {'FAILED' if tests.returncode else 'passed'}")
    sys.exit(bool(tests.returncode))


if __name__ == "__main__":
    main()

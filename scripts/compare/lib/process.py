"""Runs one engine and watches its clock and its memory from outside."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


class EngineError(Exception):
    pass


@dataclass(frozen=True)
class Finished:
    output: str
    errors: str
    seconds_to_marker: float  # to the exit, if it never showed
    peak_memory: int


def run(command: Sequence[str | Path], marker: bytes = b"") -> Finished:
    """Notes when `marker`, or by default anything, first shows on stdout.

    Paths must be absolute: the command runs in a scratch folder, since peers leave logs about.
    """
    output, seconds = b"", None
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        with subprocess.Popen(
            command, cwd=scratch, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            assert process.stdout
            while piece := os.read(process.stdout.fileno(), 1 << 16):
                output += piece
                if seconds is None and marker in output:
                    seconds = time.perf_counter() - started
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        seconds = seconds or time.perf_counter() - started
        log.seek(0)
        errors = log.read().decode(errors="replace")
    if process.returncode:
        last_line = errors.strip().rpartition("\n")[2]
        shown = shlex.join(map(str, command))
        raise EngineError(f"{shown} exited with {process.returncode}: {last_line}")
    return Finished(output.decode(errors="replace"), errors, seconds, usage.ru_maxrss * 1024)

"""Engines that load a model once and then take turns, since loading takes longer than the tests.

llama-bench runs its whole list of tests unasked, so it is stopped whenever it has printed a result.
It then has a context to make before it times anything.
"""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from compare.lib.process import EngineError
from compare.lib.scenario import Scenario

Speed = tuple[float, float | None]  # tokens a second, and their limit


class Running(ABC):
    def __init__(
        self, name: str, settings: str, command: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        self.name, self.settings = name, settings
        self._scratch = tempfile.TemporaryDirectory()  # peers leave logs about
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            cwd=self._scratch.name,
            env=os.environ | dict(variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    @abstractmethod
    def load(self) -> None:
        """Returns once the model is loaded."""

    @abstractmethod
    def take_turn(self, scenario: Scenario) -> Speed | None:
        """None if it does not run this, or no more."""

    def close(self) -> None:
        with self.process, self._log, self._scratch:
            self.process.kill()

    def _read(self, pattern: str) -> str:
        assert self.process.stdout
        for line in self.process.stdout:
            if found := re.search(pattern, line):
                return found[1]
        code = self.process.wait()
        self._log.seek(0)
        last_lines = "\n".join(self._log.read().strip().splitlines()[-12:])
        raise EngineError(f"{self.name} {self.settings} exited with {code}:\n{last_lines}")


class Ours(Running):
    """Answers each line, a scenario, with a line of JSON."""

    planned = 0  # bytes

    def load(self) -> None:
        self.planned = int(self._read(r"^planned (\d+)"))

    def take_turn(self, scenario: Scenario) -> Speed:
        print(f"{scenario.kind}:{scenario.size}", file=self.process.stdin, flush=True)
        speed, limit = json.loads(self._read(r"^(\[.*\])$"))
        return speed, limit


class LlamaBench(Running):
    # In the order of its results. The first, and any other None, only warms it up.
    tests: list[Scenario | None]

    def load(self) -> None:
        self._next_result()

    def take_turn(self, scenario: Scenario) -> Speed | None:
        while scenario in self.tests:
            wanted = self.tests[0] == scenario
            speed = self._next_result()
            if wanted and speed:
                return speed, None
        return None

    def _next_result(self) -> float | None:
        """The best of its repetitions. None if it was stopped within one."""
        del self.tests[0]
        start = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        nanoseconds = self._read(r'"samples_ns": \[(.*)\]')
        speeds = self._read(r'"samples_ts": \[(.*)\]')
        self.process.send_signal(signal.SIGSTOP)
        if min(map(int, nanoseconds.split(","))) / 1e9 > time.perf_counter() - start:
            return None
        return max(map(float, speeds.split(",")))

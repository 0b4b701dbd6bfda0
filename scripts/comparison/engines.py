"""How to ask each engine for the same measurement, and how to read its answer."""

import json
import re
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from comparison import process
from comparison.results import OURS, Sample
from comparison.scenario import Scenario


@dataclass(frozen=True)
class Job:
    model: Path
    scenario: Scenario
    threads: int
    generated: int  # tokens per sequence in the decode scenarios
    repeats: int

    def flags(self) -> str:
        """In llama-bench's spelling, for prefill or for decode."""
        prefill = self.scenario.kind == "prefill"
        sizes = f"-p {self.scenario.size} -n 0" if prefill else f"-p 0 -n {self.generated}"
        return f"{sizes} -r {self.repeats} -o json"

    def command(self, program: list[str], flags: str) -> list[str]:
        return [*program, "-m", str(self.model.absolute()), "-t", str(self.threads), *flags.split()]


class Engine(ABC):
    name: str

    @abstractmethod
    def settings(self, scenario: Scenario) -> list[str]:
        """The sets of flags worth trying. The engine is credited with the best."""

    @abstractmethod
    def measure(self, job: Job, settings: str) -> Sample: ...


class Ours(Engine):
    name = OURS

    def settings(self, scenario: Scenario) -> list[str]:
        return [""]

    def measure(self, job: Job, settings: str) -> Sample:
        if job.scenario.kind == "start":
            flags = "--raw -p Hello -n 1 --speculate off --no-disk-cache"
            done = process.run(job.command([sys.executable, "-m", "runtime.chat"], flags))
            return Sample(self.name, settings, done.seconds_to_marker, done.peak_memory)
        extra = {"decode": "-d", "parallel": "--parallel"}.get(job.scenario.kind)
        flags = f"{job.flags()} {extra} {job.scenario.size}" if extra else job.flags()
        done = process.run(job.command([sys.executable, "-m", "runtime.bench"], flags))
        (row,) = json.loads(done.output)
        return Sample(self.name, settings, row["avg_ts"], done.peak_memory, row["limit_ts"])


class Peer(Engine):
    """llama.cpp or a fork of it, through llama-bench and llama-batched-bench."""

    no_warmup: str

    def __init__(self, binaries: Path, several_nodes: bool) -> None:
        self._binaries = binaries.absolute()
        self._placements = ["", " --numa distribute"] if several_nodes else [""]

    @abstractmethod
    def _tunings(self, scenario: Scenario) -> list[str]: ...

    @abstractmethod
    def _flags_at_depth(self, job: Job) -> str: ...

    def settings(self, scenario: Scenario) -> list[str]:
        return [tuning + numa for tuning in self._tunings(scenario) for numa in self._placements]

    def measure(self, job: Job, settings: str) -> Sample:
        if job.scenario.kind == "parallel":
            return self._measure_parallel(job, settings)
        if job.scenario.kind == "start":
            flags = f"-p 0 -n 1 -r 1 -o json {self.no_warmup}"
        elif job.scenario.kind == "decode" and job.scenario.size:
            flags = self._flags_at_depth(job)
        else:
            flags = job.flags()
        done = self._run("llama-bench", job, f"{flags} {settings}")
        # Some builds log to stdout in the middle of their JSON.
        (rate,) = re.findall(r'"avg_ts": ([0-9.]+)', done.output)
        value = done.seconds_to_marker if job.scenario.is_duration else float(rate)
        return Sample(self.name, settings, value, done.peak_memory)

    def _measure_parallel(self, job: Job, settings: str) -> Sample:
        sequences = job.scenario.size
        context = sequences * (job.generated + 256)
        batches = ",".join([str(sequences)] * job.repeats)
        flags = f"-c {context} -npp 1 -ntg {job.generated} -npl {batches} {settings}"
        done = self._run("llama-batched-bench", job, flags)
        rows = re.findall(r"^\|( *[0-9].*)\|", done.output + done.errors, re.MULTILINE)
        rates = [float(row.split("|")[7]) for row in rows]  # the column S_TG
        if len(rates) != job.repeats:
            raise process.EngineError(f"{self.name} reported {len(rates)} of {job.repeats} runs")
        return Sample(self.name, settings, sum(rates) / len(rates), done.peak_memory)

    def _run(self, program: str, job: Job, flags: str) -> process.Finished:
        return process.run(job.command([str(self._binaries / program)], flags), b"avg_ts")


class LlamaCpp(Peer):
    name = "llama.cpp"
    no_warmup = "--no-warmup"

    def _tunings(self, scenario: Scenario) -> list[str]:
        # It repacks by default. Which attention is faster on a CPU depends on the model.
        return [""] if scenario.kind == "start" else ["-fa on", "-fa off"]

    def _flags_at_depth(self, job: Job) -> str:
        return f"{job.flags()} -d {job.scenario.size}"


class IkLlamaCpp(Peer):
    name = "ik_llama.cpp"
    no_warmup = "-w 0"

    def _tunings(self, scenario: Scenario) -> list[str]:
        repacking = "-rtr -thp" if scenario.kind == "parallel" else "-rtr 1 -thp 1"
        return [repacking] if scenario.kind == "start" else ["", repacking]

    def _flags_at_depth(self, job: Job) -> str:
        return f"-p 0 -n 0 -gp {job.scenario.size},{job.generated} -r {job.repeats} -o json"

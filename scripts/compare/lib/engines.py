"""How to ask each engine for the same measurement, and how to read its answer."""

import json
import random
import re
import string
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from compare.lib import process
from compare.lib.results import OURS, Sample
from compare.lib.scenario import Scenario
from runtime.locate import open_checkpoint
from runtime.text import Tokenizer


@dataclass(frozen=True)
class Job:
    model: Path
    scenarios: tuple[Scenario, ...]  # one, or a pair from `launches`
    threads: int
    generated: int  # tokens per sequence in the decode scenarios
    repeats: int

    @property
    def kind(self) -> str:
        return self.scenarios[-1].kind

    def size(self, kind: str) -> int:
        return next((scenario.size for scenario in self.scenarios if scenario.kind == kind), 0)

    @property
    def decodes_after_prefill(self) -> bool:
        return self.size("prefill") > 0 and self.size("decode") > 0

    def flags(self) -> str:
        """In llama-bench's spelling, without the depth."""
        generated = 0 if self.kind == "prefill" else self.generated
        return f"-p {self.size('prefill')} -n {generated} -r {self.repeats} -o json"

    def command(self, program: list[str], flags: str) -> list[str]:
        return [*program, "-m", str(self.model.absolute()), "-t", str(self.threads), *flags.split()]


class Engine(ABC):
    name: str

    @abstractmethod
    def settings(self, job: Job) -> list[str]:
        """The sets of flags worth trying. The engine is credited with the best."""

    @abstractmethod
    def measure(self, job: Job, settings: str) -> list[Sample]:
        """One sample for each of the job's scenarios."""


class Ours(Engine):
    name = OURS

    def settings(self, job: Job) -> list[str]:
        return [""]

    def measure(self, job: Job, settings: str) -> list[Sample]:
        if job.kind == "start":
            chat = [
                sys.executable,
                "-m",
                "runtime.chat",
                "-p",
                _prompt(job.model, job.size("start")),
            ]
            done = process.run(job.command(chat, "--raw -n 1 --speculate off --no-disk-cache"))
            return [Sample(self.name, settings, done.seconds_to_marker, done.peak_memory)]
        if job.decodes_after_prefill:  # -d would apply to the prefill too
            alone = (replace(job, scenarios=(scenario,)) for scenario in job.scenarios)
            return [sample for part in alone for sample in self.measure(part, settings)]
        flags = f"{job.flags()} -d {job.size('decode')} --parallel {job.size('parallel') or 1}"
        done = process.run(job.command([sys.executable, "-m", "runtime.bench"], flags))
        return [
            Sample(self.name, settings, row["avg_ts"], done.peak_memory, row["limit_ts"])
            for row in json.loads(done.output)
        ]


def _prompt(model: Path, tokens: int) -> str:
    """The shortest random text of that many tokens or more. The peers draw theirs at random too."""
    tokenizer = Tokenizer.from_metadata(open_checkpoint(model).metadata)
    text, letters = "", random.Random(0)
    while len(tokenizer.encode(text)) < tokens:
        text += letters.choice(string.ascii_letters)
    return text


class Peer(Engine):
    """llama.cpp or a fork of it, through llama-bench and llama-batched-bench."""

    no_warmup: str

    def __init__(self, binaries: Path, several_nodes: bool) -> None:
        self._binaries = binaries.absolute()
        self._placements = ["", " --numa distribute"] if several_nodes else [""]

    @abstractmethod
    def _tunings(self, job: Job) -> list[str]: ...

    @abstractmethod
    def _flags_at_depth(self, job: Job) -> str: ...

    def settings(self, job: Job) -> list[str]:
        return [tuning + numa for tuning in self._tunings(job) for numa in self._placements]

    def measure(self, job: Job, settings: str) -> list[Sample]:
        if _is_batched(job):
            return self._measure_batched(job, settings)
        if job.kind == "start":
            flags = f"-p {job.size('start')} -n 0 -r 1 -o json {self.no_warmup}"
        else:
            flags = self._flags_at_depth(job) if job.size("decode") else job.flags()
        done = self._run("llama-bench", job, f"{flags} {settings}")
        # Some builds log to stdout in the middle of their JSON.
        rates = map(float, re.findall(r'"avg_ts": ([0-9.]+)', done.output))
        values = [done.seconds_to_marker] if job.kind == "start" else rates
        return [Sample(self.name, settings, value, done.peak_memory) for value in values]

    def _measure_batched(self, job: Job, settings: str) -> list[Sample]:
        sequences, prompt = job.size("parallel") or 1, job.size("prefill") or 1
        context = sequences * (prompt + job.generated + 255)
        batches = ",".join([str(sequences)] * job.repeats)
        flags = f"-c {context} -npp {prompt} -ntg {job.generated} -npl {batches} {settings}"
        done = self._run("llama-batched-bench", job, flags)
        rows = re.findall(r"^\|( *[0-9].*)\|", done.output + done.errors, re.MULTILINE)
        if len(rows) != job.repeats:
            raise process.EngineError(f"{self.name} reported {len(rows)} of {job.repeats} runs")
        columns = [
            5 if scenario.kind == "prefill" else 7 for scenario in job.scenarios
        ]  # S_PP, S_TG
        rates = (fmean(float(row.split("|")[column]) for row in rows) for column in columns)
        return [Sample(self.name, settings, rate, done.peak_memory) for rate in rates]

    def _run(self, program: str, job: Job, flags: str) -> process.Finished:
        return process.run(job.command([str(self._binaries / program)], flags), b"avg_ts")


def _is_batched(job: Job) -> bool:
    return job.kind == "parallel" or job.decodes_after_prefill


class LlamaCpp(Peer):
    name = "llama.cpp"
    no_warmup = "--no-warmup"

    def _tunings(self, job: Job) -> list[str]:
        # It repacks by default. Which attention is faster on a CPU depends on the model.
        return [""] if job.kind == "start" else ["-fa on", "-fa off"]

    def _flags_at_depth(self, job: Job) -> str:
        return f"{job.flags()} -d {job.size('decode')}"


class IkLlamaCpp(Peer):
    name = "ik_llama.cpp"
    no_warmup = "-w 0"

    def _tunings(self, job: Job) -> list[str]:
        repacking = "-rtr -thp" if _is_batched(job) else "-rtr 1 -thp 1"
        return [repacking] if job.kind == "start" else ["", repacking]

    def _flags_at_depth(self, job: Job) -> str:
        return f"-p 0 -n 0 -gp {job.size('decode')},{job.generated} -r {job.repeats} -o json"

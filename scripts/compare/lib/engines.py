"""How to ask each engine for the same measurement, and how to read its answer."""

import json
import mmap
import os
import random
import re
import string
import sys
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from compare.lib import at_depth, process
from compare.lib.results import OURS, Sample
from compare.lib.scenario import Scenario
from compare.lib.serving import time_server
from runtime.families import build_graph
from runtime.graph import Graph, ops
from runtime.graph.passes.rows import trimmed
from runtime.locate import open_checkpoint
from runtime.text import Tokenizer

_COMPUTED = 512  # tokens of a deep cache of ours, which the rest are copies of
_USUAL_BATCH = 512  # the peers'
_DISK_READS = ((1 << 21, 4), (1 << 24, 2))  # sizes, and how many at once


@dataclass(frozen=True)
class Job:
    model: Path
    scenarios: tuple[Scenario, ...]  # one, or a pair from `launches`
    threads: int
    generated: int  # tokens per sequence in the decode scenarios
    repeats: int
    warm_up: int  # tokens of prefill, or 0 for each engine's own warm-up, which is a whole prompt
    cap: tuple[str, ...] = ()  # what limits the memory of the command that follows it
    backed: int = 0  # bytes of free memory that are touched before a launch

    @property
    def kind(self) -> str:
        return self.scenarios[-1].kind

    def size(self, kind: str) -> int:
        return next((scenario.size for scenario in self.scenarios if scenario.kind == kind), 0)

    @property
    def depth(self) -> int:
        return self.scenarios[0].depth

    @property
    def is_brief(self) -> bool:
        """Whether a few computed tokens stand in for a warm-up, and for a depth."""
        return self.kind in ("prefill", "decode") and self.depth + self.warm_up > 0

    def flags(self, prompts: str = "") -> str:
        """In llama-bench's spelling, with other `prompts` first."""
        generated = 0 if self.kind == "prefill" else self.generated
        return f"-p {prompts}{self.size('prefill')} -n {generated} -r {self.repeats}"

    def command(self, program: list[str], flags: str) -> list[str]:
        return [
            *self.cap,
            *program,
            "-m",
            str(self.model.absolute()),
            "-t",
            str(self.threads),
            *flags.split(),
        ]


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
        """A stand-in that is cut off after a window would skip more than its real model does."""
        graph = trimmed(build_graph(open_checkpoint(job.model)))
        return ["--all-rows" if graph.lookbacks and not _shares_caches(graph) else ""]

    def measure(self, job: Job, settings: str) -> list[Sample]:
        if job.kind in ("reply", "load", "cold"):
            serve = job.command([sys.executable, "-m", "runtime.serve"], "--speculate off")
            size = job.size("reply")
            return [
                Sample(self.name, settings, *time_server(serve, (size, size) if size else None))
            ]
        if job.kind == "start":
            chat = [
                sys.executable,
                "-m",
                "runtime.chat",
                "-p",
                _prompt(job.model, job.size("start")),
            ]
            done = process.run(
                job.command(chat, f"--raw -n 1 --speculate off --no-disk-cache {settings}")
            )
            return [Sample(self.name, settings, done.seconds_to_marker, done.peak_memory)]
        flags = job.flags(f"{job.warm_up}," if job.is_brief and not job.depth else "")
        flags += f" -d {job.depth} --parallel {job.size('parallel') or 1} -o json {settings}"
        flags += f" --computed {_COMPUTED} --no-warmup" * job.is_brief
        flags += " --no-warmup" * bool(job.cap)
        done = process.run(job.command([sys.executable, "-m", "runtime.bench"], flags))
        return [
            Sample(self.name, settings, row["avg_ts"], done.peak_memory, row["limit_ts"])
            for row in json.loads(done.output)[-len(job.scenarios) :]
        ]


def _shares_caches(graph: Graph) -> bool:
    read = [op.compressed or op.cache for op in graph.ops if isinstance(op, ops.Attend)]
    return len(set(read)) < len(read)


class Disk(Engine):
    """Reads the file past the page cache, and does nothing with it."""

    name = "the disk alone"

    def settings(self, job: Job) -> list[str]:
        return [f"{size} {depth}" for size, depth in _DISK_READS] if job.kind == "cold" else []

    def measure(self, job: Job, settings: str) -> list[Sample]:
        size, depth = map(int, settings.split())
        offsets = iter(range(0, job.model.stat().st_size, size))

        def read(_: int) -> None:
            file = os.open(job.model, os.O_RDONLY | os.O_DIRECT)
            with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as buffer:
                buffer.madvise(mmap.MADV_HUGEPAGE)
                for offset in offsets:
                    os.preadv(file, [buffer], offset)
            os.close(file)

        started = time.perf_counter()
        with ThreadPoolExecutor(depth) as threads:
            list(threads.map(read, range(depth)))
        return [Sample(self.name, settings, time.perf_counter() - started, size * depth)]


def _prompt(model: Path, tokens: int) -> str:
    """The shortest random text of that many tokens or more. The peers draw theirs at random too."""
    tokenizer = Tokenizer.from_metadata(open_checkpoint(model).metadata)
    text, letters = "", random.Random(0)
    while len(tokenizer.encode(text)) < tokens:
        text += letters.choice(string.ascii_letters)
    return text


class Peer(Engine):
    """llama.cpp or a fork of it, through llama-bench, llama-batched-bench and at_depth.cpp."""

    no_warmup: str
    compiler_options: tuple[str, ...] = ()

    def __init__(self, binaries: Path, several_nodes: bool, chosen: list[str] | None) -> None:
        """`chosen` sets of flags replace the usual ones."""
        self._binaries, self._chosen = binaries.absolute(), chosen
        self._placements = ["", " --numa distribute"] if several_nodes else [""]

    @abstractmethod
    def _tunings(self, job: Job) -> list[str]: ...

    def settings(self, job: Job) -> list[str]:
        if job.kind == "cold":
            return []
        return self._chosen or [x + numa for x in self._tunings(job) for numa in self._placements]

    def measure(self, job: Job, settings: str) -> list[Sample]:
        if job.kind == "parallel":
            return self._measure_parallel(job, settings)
        program, flags = self._binaries / "llama-bench", f"{job.flags()} -o json"
        is_duration, size = job.scenarios[-1].is_duration, max(1, job.size(job.kind))
        if is_duration:
            work = f"-p 0 -pg {size},{size}" if job.kind == "reply" else f"-p {size}"
            flags = f"{work} -n 0 -r 1 -o json {self.no_warmup}"
        elif job.cap:
            flags += f" {self.no_warmup}"
        elif job.is_brief:
            program = at_depth.program(self._binaries, *self.compiler_options)
            flags = job.flags() + (
                f" -d {job.depth}" if job.depth else f" --computed {job.warm_up}"
            )
        done = process.run(job.command([str(program)], f"{flags} {settings}"), b"avg_ts")
        # Some builds log to stdout in the middle of their JSON.
        rates = re.findall(r'"avg_ts": ([0-9.]+)', done.output)
        values = [done.seconds_to_marker] if is_duration else map(float, rates)
        return [Sample(self.name, settings, value, done.peak_memory) for value in values]

    def _measure_parallel(self, job: Job, settings: str) -> list[Sample]:
        sequences = job.size("parallel")
        context = sequences * (job.generated + 256)
        batches = ",".join([str(sequences)] * job.repeats)
        flags = f"-c {context} -npp 1 -ntg {job.generated} -npl {batches} {settings}"
        done = process.run(job.command([str(self._binaries / "llama-batched-bench")], flags))
        rows = re.findall(r"^\|( *[0-9].*)\|", done.output + done.errors, re.MULTILINE)
        if len(rows) != job.repeats:
            raise process.EngineError(f"{self.name} reported {len(rows)} of {job.repeats} runs")
        rate = fmean(float(row.split("|")[7]) for row in rows)  # S_TG
        return [Sample(self.name, settings, rate, done.peak_memory)]


class LlamaCpp(Peer):
    name = "llama.cpp"
    no_warmup = "--no-warmup"

    def _tunings(self, job: Job) -> list[str]:
        # It repacks by default. Which attention is faster on a CPU depends on the model.
        if job.cap:  # where a repacked copy would not fit
            batches = ["", " -b 2048 -ub 2048"][: 1 + (job.size("prefill") > _USUAL_BATCH)]
            return [f"--repack 0 -fa {fa}{batch}" for fa in ("on", "off") for batch in batches]
        if job.kind == "reply":
            return ["--repack 0", ""]
        return [""] if job.kind in ("start", "load") else ["-fa on", "-fa off"]


class IkLlamaCpp(Peer):
    name = "ik_llama.cpp"
    no_warmup = "-w 0"
    compiler_options = ("-DIK",)

    def _tunings(self, job: Job) -> list[str]:
        repacking = "-rtr -thp" if job.kind == "parallel" else "-rtr 1 -thp 1"
        if job.cap:
            return [""]
        tunings = [repacking] if job.kind in ("start", "load") else ["", repacking]
        if job.depth and any(map(_is_sparse, build_graph(open_checkpoint(job.model)).ops)):
            tunings.append(f"{repacking} --dsa --swa-compress")  # which its llama-bench lacks
        return tunings


def _is_sparse(op: ops.Op) -> bool:
    return isinstance(op, ops.Select) or (isinstance(op, ops.Cache) and op.window > 0)

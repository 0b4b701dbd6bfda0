#!/usr/bin/env python3
"""Compare AMX with AVX-512 in hybrid prefill, with every routed expert run on the CPU.

    bench/amx.py MODEL... [--rounds 5] [-t THREADS]

Each model is in memory twice, and the two take turns. Speeds are medians, in tokens a second.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from unittest.mock import patch

from runtime.backends.common.hardware import isa_name
from runtime.backends.common.options import BackendOptions
from runtime.backends.gpu.backend import HybridBackend
from runtime.backends.gpu.device import Cuda
from runtime.backends.gpu.plan import HybridPlan
from runtime.cli.trials import Trial, context_for, run_trials
from runtime.families import build_graph
from runtime.graph import Graph
from runtime.locate import open_checkpoint

TRIALS = [Trial(512, 0, 0, 1), Trial(2048, 0, 0, 1)]


def load(graph: Graph, isa: str, threads: int | None) -> HybridBackend:
    device, options = Cuda(0), BackendOptions(context=context_for(TRIALS), threads=threads)
    with patch.dict(os.environ, RUNTIME_ISA=isa):
        backend = HybridBackend(HybridPlan(graph, device.card(), options, resident_share=0), device)
    if not backend.interpreter.experts:
        raise SystemExit("error: the model has no routed experts")
    backend.interpreter.experts.streamed_share = 0
    return backend


def cells(backends: list[HybridBackend], rounds: int) -> Iterator[str]:
    def speed(backend: HybridBackend, trial: Trial, warms_up: bool) -> float:
        return run_trials(backend, [trial], 1, lambda *_: None, warms_up=warms_up)[0][0]

    for trial in TRIALS:
        samples = [[speed(each, trial, turn == 0) for each in backends] for turn in range(rounds)]
        tiles, vectors = map(median, zip(*samples, strict=True))
        yield from (f"{tiles:,.0f}", f"{vectors:,.0f}", f"{tiles / vectors:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if isa_name() != "amx":
        parser.error("this CPU has no AMX, or RUNTIME_ISA rules it out")
    names = (f"{t.prompt:,}, AMX | {t.prompt:,}, AVX-512 | Ratio" for t in TRIALS)
    print(f"| Model | {' | '.join(names)} |\n|---|{'---:|' * 3 * len(TRIALS)}")
    for model in args.models:
        graph = build_graph(open_checkpoint(model))
        with ExitStack() as stack:
            loads = (closing(load(graph, isa, args.threads)) for isa in ("amx", "avx512"))
            backends = [stack.enter_context(each) for each in loads]
            print(f"| {model.stem} | {' | '.join(cells(backends, args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()

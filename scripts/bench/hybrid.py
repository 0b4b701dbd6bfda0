#!/usr/bin/env python3
"""Measure a mixture-of-experts model on an idle GPU, with its experts placed in several ways.

    bench/hybrid.py MODEL [--resident 0 25 50 100] [-t THREADS]

The model is loaded once for each row. Speeds are medians, in tokens a second.
"""

import argparse
import os
import statistics
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from runtime.backends.common.hardware import isa_name
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.limits import measure_limits
from runtime.backends.gpu.backend import HybridBackend
from runtime.backends.gpu.device import Cuda
from runtime.backends.gpu.plan import HybridPlan
from runtime.cli.trials import Trial, context_for, run_trials
from runtime.families import build_graph
from runtime.graph import Graph
from runtime.locate import open_checkpoint

PLACED = [Trial(0, 128, 0, 1), Trial(512, 0, 0, 1), Trial(4096, 0, 0, 1)]
BATCHED = [Trial(0, 32, 0, 16)]
ON_THE_CPU = [Trial(512, 0, 0, 1), Trial(2048, 0, 0, 1)]
REPETITIONS = 3


def link_rate() -> float:
    """Bytes a second, from pinned memory to the GPU."""
    source = torch.ones(256 << 20, dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    marks = [torch.Event("cuda", enable_timing=True) for _ in range(2)]
    marks[0].record()
    target.copy_(source)
    marks[1].record()
    marks[1].synchronize()
    return len(source) / marks[0].elapsed_time(marks[1]) * 1000


@contextmanager
def loaded(graph: Graph, resident: int, threads: int | None) -> Iterator[HybridBackend]:
    device = Cuda(0)
    options = BackendOptions(context=context_for(PLACED + BATCHED), threads=threads)
    plan = HybridPlan(graph, device.card(), options, resident_share=resident / 100)
    with closing(HybridBackend(plan, device)) as backend:
        yield backend


def speeds(backend: HybridBackend, trials: list[Trial]) -> list[str]:
    samples = run_trials(backend, trials, REPETITIONS, lambda *_: None)
    return [f"{statistics.median(runs):,.1f}" for runs in samples]


def speeds_on_the_cpu(backend: HybridBackend) -> list[str]:
    assert backend.interpreter.experts
    backend.interpreter.experts.streamed_share = 0
    return [backend.plan.host.kernels.name, *speeds(backend, ON_THE_CPU)]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---:"] * len(names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--resident", type=int, nargs="+", default=[0, 25, 50, 100], metavar="%")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    graph = build_graph(open_checkpoint(args.model))
    memory = measure_limits(args.threads).bytes_per_second
    print(f"{args.model.name} on {torch.cuda.get_device_name()}")
    print(f"host memory {memory / 1e9:.0f} GB/s, link {link_rate() / 1e9:.0f} GB/s")
    torch.cuda.empty_cache()

    cpu_rows = []
    names = [trial.name for trial in PLACED + BATCHED]
    print_header("Experts on the GPU", *names, "Decode limit", "Planned GiB", "Peak GiB")
    for resident in args.resident:
        with loaded(graph, resident, args.threads) as backend:
            plan, cells = backend.plan, speeds(backend, PLACED) + speeds(backend, BATCHED)
            cells.append(f"{memory / plan.host_bytes_per_token:.0f}" if resident < 100 else "")
            # Neither torch nor the driver gives memory back, so what is in use now is the peak.
            free, total = torch.cuda.mem_get_info()
            sizes = (f"{size / 2**30:.2f}" for size in (plan.total, total - free))
            print_row(f"{resident}%", *cells, *sizes)
            if resident == 0:
                cpu_rows.append(speeds_on_the_cpu(backend))
    if cpu_rows and isa_name() == "amx":
        with patch.dict(os.environ, RUNTIME_ISA="avx512"), loaded(graph, 0, args.threads) as other:
            cpu_rows.append(speeds_on_the_cpu(other))
    if cpu_rows:
        print_header("Every expert run on the CPU", *(trial.name for trial in ON_THE_CPU))
        for cells in cpu_rows:
            print_row(*cells)


if __name__ == "__main__":
    main()

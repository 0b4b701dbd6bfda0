#!/usr/bin/env python3
"""Measure a mixture-of-experts model on an idle GPU, with its experts placed in several ways.

    bench/hybrid.py MODEL [--resident 0 25 50 100] [-t THREADS]

The model is loaded once for each row. Speeds are medians, in tokens a second.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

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


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time the hybrid path's experts on more and more cores, beside what the predictor expects.

The queue that a GPU posts to is given rows that have already arrived, so no GPU is needed. Weights
are a few GB of one byte in real models' shapes, and routing is random. For one NUMA node.
Machines drift, so probes and trials take turns on the same workers, and figures are medians.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from runtime import _native
from runtime._native import Encoding, RowSet
from runtime.backends.common.formats import FORMATS
from runtime.backends.common.hardware import ANY_NODE, select_kernels, start_pool
from runtime.backends.common.tuning import tune
from runtime.backends.cpu.forecast import forecast
from runtime.backends.cpu.rates import Rates, Stream, filled_matrix, measure_rates, streamed_bytes
from runtime.machine import Machine, read_machine

SHAPES = {"v3": (7168, 2048, 8), "v2-lite": (2048, 1408, 6), "qwen3-moe": (2048, 768, 8)}
QUEUE_BARRIERS = 2  # of the queue's own: it takes the rows in, and adds the shards
TYPE = "Q4_K"
CHUNK = 512  # rows that the hidden values have room for
TRIALS = 2  # of each shape, after each bare read


class Layer:
    def __init__(self, shape: str, nbytes: float) -> None:
        self.width, inner, self.top_k = SHAPES[shape]
        kernels, self.arena = select_kernels(), _native.Arena(ANY_NODE)
        sides = [(inner, self.width), (inner, self.width), (self.width, inner)]
        self.expert_bytes = sum(FORMATS[TYPE].packed_bytes(1, *side, 0) for side in sides)
        self.count = max(self.top_k, int(nbytes // self.expert_bytes))
        gate, up, down = (filled_matrix(self.arena, TYPE, self.count, *side) for side in sides)
        coded = kernels.input_of(FORMATS[TYPE])

        def rows(count: int, width: int, encoding: Encoding) -> _native.Activations:
            return _native.Activations(
                kernels, self.arena, count, width, RowSet.OUTPUTS, [encoding]
            )

        x, hidden = rows(1, self.width, coded), rows(CHUNK * self.top_k, inner, coded)
        routes, output = rows(1, 2 * self.top_k, Encoding.F32), rows(1, self.width, Encoding.F32)
        self.op = _native.Experts(x, routes, gate, up, down, hidden, output)
        self.shard = _native.ExpertShard(0, self.op)

    def predict(self, workers: int, rates: Rates) -> float:
        rounds = forecast([_native.Phase([[self.op]])], [workers], rates, 1, 0, 1)
        return sum(each.seconds for each in rounds) + QUEUE_BARRIERS * rates.barrier_seconds

    def time(self, pool: _native.Pool) -> Iterator[float]:
        """Reads every expert once."""
        rng = np.random.default_rng(0)
        posted, answered = np.ones(1, np.int32), np.zeros(1, np.int32)
        x, results = rng.normal(size=(2, self.width)).astype(np.float32)
        routes = np.ones(2 * self.top_k, np.float32)
        mailbox = (posted, answered, x, routes, results, np.full(_native.MAX_GUESSES, -1, np.int32))
        queue = _native.ExpertQueue(pool, [self.arena], [[self.shard]], *mailbox)
        order = rng.permutation(self.count)[self.count % self.top_k :].reshape(-1, self.top_k)
        for experts in order:
            routes[: self.top_k] = experts
            queue.serve(0, 1, 1, 1.0)
            yield queue.take_busy_seconds()


def compare(
    machine: Machine,
    threads: int,
    layers: dict[str, Layer],
    stream: Stream,
    rates: Rates,
    seconds: float,
) -> None:
    teams = machine.plan_teams(threads, 1)
    pool = start_pool(machine, teams)
    alone = start_pool(machine, [replace(teams[0], workers=teams[0].workers[:1])])
    size = min(streamed_bytes(machine, teams), max(4, threads) << 27)
    rates = replace(rates, barrier_seconds=_native.measure_barriers(pool)[0])
    bare: list[float] = []
    trials = defaultdict(list)
    end = time.perf_counter() + seconds
    while not bare or time.perf_counter() < end:
        core = stream.bandwidth(alone, 1)
        bare.append(_native.measure_read_rate(pool, select_kernels(), [ANY_NODE], size))
        for shape, layer in [*layers.items()] * TRIALS:
            now = replace(rates, core_bandwidth=core, team_bandwidth=stream.bandwidth(pool, 1))
            times = (layer.predict(threads, now), median(layer.time(pool)))
            trials[shape].append((*times, now.team_bandwidth))
    for shape, layer in layers.items():
        predicted, measured, streamed = map(median, zip(*trials[shape], strict=True))
        rate = layer.top_k * layer.expert_bytes / measured
        print(
            f"| `{shape}` | {threads} | {median(bare) / 1e9:.1f} "
            f"| {predicted * 1e6:,.0f} | {measured * 1e6:,.0f} "
            f"| {predicted / measured - 1:+.0%} | {rate / median(bare):.0%} "
            f"| {rate / streamed:.0%} | {len(trials[shape])} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("-t", "--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--gigabytes", type=float, default=1, help="of each shape's experts")
    parser.add_argument("--seconds", type=float, default=5, help="for each number of threads")
    args = parser.parse_args()
    machine, kernels = read_machine(), select_kernels()
    counts = [count for count in args.threads if 0 < count <= machine.usable_threads]
    if not counts:
        parser.error(f"this machine has 1 to {machine.usable_threads} cores")
    nbytes, teams = int(args.gigabytes * 1e9), machine.plan_teams(max(counts), 1)
    tune(start_pool(machine, teams), teams, nbytes * len(args.shapes))
    rates = measure_rates(machine, teams, kernels, TYPE)
    print(f"On {max(counts)} cores: {rates}\n")
    layers = {shape: Layer(shape, nbytes) for shape in args.shapes}
    stream = Stream(kernels, ANY_NODE, TYPE, nbytes)
    print(
        "| Shape | Cores | Bandwidth, GB/s | Predicted, µs | Measured, µs | Error "
        "| Of bandwidth | Of one long product | Trials |\n|---|" + "---:|" * 8
    )
    for threads in counts:
        compare(machine, threads, layers, stream, rates, args.seconds)


if __name__ == "__main__":
    main()

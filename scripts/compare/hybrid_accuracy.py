#!/usr/bin/env python3
"""Compare the hybrid path's accuracy with the CPU path's, on random tokens.

    compare/hybrid_accuracy.py MODEL... [-n TOKENS] [-t THREADS]

A figure is the mean KL divergence from the same file, dequantized and run in float32. All but the
last 32 tokens are one prompt, and those are decoded.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compare.accuracy import score
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.backend import CpuBackend
from runtime.backends.gpu.backend import HybridBackend
from runtime.backends.gpu.device import Cuda
from runtime.backends.gpu.plan import HybridPlan
from runtime.engine.batching import SequenceChunk, build_batch, ring_tables
from runtime.families import build_graph
from runtime.graph.backend import Backend
from runtime.graph.reference import Reference
from runtime.locate import open_checkpoint

DECODED = 32
# The shares of the experts that are resident, and of the others that are streamed.
PLACEMENTS = {"Experts on the CPU": (0, 0), "A mix": (0.3, 0.5), "Whole on the card": (1, 1)}


def divergences(model: Path, count: int, threads: int | None) -> list[float]:
    graph = build_graph(open_checkpoint(model))
    tokens = np.random.default_rng(0).integers(graph.vocab_size, size=count).tolist()
    expected, *_ = Reference(tokens, np.float32).outputs(graph).values()

    def of(backend: Backend) -> float:
        pages = ring_tables(backend.pools, range(-(-count // backend.page_size)))
        ends = range(count - DECODED, count + 1)
        spans = zip([0, *ends], ends, strict=False)
        chunks = (SequenceChunk(tokens[a:b], a, pages, b - a) for a, b in spans)
        logits = np.vstack([backend.step(build_batch([chunk])) for chunk in chunks])
        return score([expected], [logits])[0]

    options = BackendOptions(threads=threads, context=count + 256, chunk=count)
    with closing(CpuBackend(graph, options)) as cpu:
        found = [of(cpu)]
    for resident, streamed in PLACEMENTS.values():
        device = Cuda(0)
        plan = HybridPlan(graph, device.card(), options, resident_share=resident)
        with closing(HybridBackend(plan, device)) as hybrid:
            if hybrid.interpreter.experts:
                hybrid.interpreter.experts.streamed_share = streamed
            found.append(of(hybrid))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("-n", dest="tokens", type=int, default=512)
    parser.add_argument("-t", dest="threads", type=int)
    args = parser.parse_args()
    if args.tokens <= DECODED:
        parser.error(f"-n must be more than {DECODED}")
    print(
        f"| Model | CPU path | {' | '.join(PLACEMENTS)} |\n|---|{'---:|' * (1 + len(PLACEMENTS))}"
    )
    for model in args.models:
        cells = (f"{kl:.2e}" for kl in divergences(model, args.tokens, args.threads))
        print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times steps with an MTP head's guesses against their bytes, and what a useless head costs.

Takes a file from `scripts/synthetic/make_gguf.py --mtp`, whose head is never right. The cases take
turns, so that a drifting machine treats them alike. The model is in memory twice.
"""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median

import numpy as np

from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.head import CpuHead, HeadPlan
from runtime.engine import Engine, Request, Sampling
from runtime.engine.batching import SequenceChunk, build_batch, ring_tables
from runtime.engine.speculation.backlog import Rows, batch_of
from runtime.families import build_graph
from runtime.families.mtp import build_head
from runtime.graph.passes.seeds import SEED
from runtime.loader import Loader

_GUESSES = (0, 1, 2, 4)
_RANDOM = np.random.default_rng(0)


def steps_against_bytes(loader: Loader, rounds: int) -> None:
    checkpoint, options = loader.checkpoint(), loader.backend_options()
    if not (graphs := build_head(checkpoint, build_graph(checkpoint))):
        raise SystemExit("the model has no MTP head")
    model = CpuBackend(graphs.model, options)
    plan = HeadPlan(graphs.head, options, model.plan)
    head, pages = CpuHead(plan, model), ring_tables(model.pools, range(1))
    seed = np.ones(graphs.head.inputs[SEED].width, np.float32)

    def step(guesses: int) -> float:
        tokens = _RANDOM.integers(model.vocab_size, size=1 + guesses).tolist()
        started, following = time.perf_counter(), seed
        for depth in range(guesses):
            [following] = head.guess(
                batch_of([Rows(depth, pages, [tokens[depth]], [following])])
            ).seeds
        model.step(batch := build_batch([SequenceChunk(tokens, 0, pages, len(tokens), guesses)]))
        head.seeds(batch, list(range(len(tokens))))
        return time.perf_counter() - started

    with closing(model), closing(head):
        times = np.median([[step(guesses) for guesses in _GUESSES] for _ in range(rounds)], axis=0)
    print("guesses      ms  predicted  ratio")
    for guesses, seconds in zip(_GUESSES, times, strict=True):
        read = graphs.model.bytes_read(1 + guesses) + guesses * plan.graph.bytes_read(1)
        predicted = times[0] * read / graphs.model.bytes_read(1)
        print(
            f"{guesses:7} {seconds * 1e3:7.2f} {predicted * 1e3:10.2f} {seconds / predicted:6.2f}"
        )


def _seconds(engine: Engine, request: Request) -> tuple[float, float]:
    job = engine.submit(request)
    while not (update := engine.read(job)).finish_reason:
        pass
    return update.prefill_seconds, update.decode_seconds


def useless_head(loader: Loader, rounds: int, prompt: int, reply: int) -> None:
    """Against lookup alone. The first round, in which the head is given up, is reported apart."""
    ratios = defaultdict(list)
    with ExitStack() as stack:
        loaders = (replace(loader, speculate=kind) for kind in ("lookup", "auto"))
        engines = [stack.enter_context(closing(each.responder().engine)) for each in loaders]
        for seed in range(1 + rounds):
            tokens = _RANDOM.integers(engines[0].backend.vocab_size, size=prompt).tolist()
            request = Request(tokens, Sampling(temperature=1, seed=seed, max_tokens=reply))
            without, with_head = (_seconds(engine, request) for engine in engines)
            for name, before, after in zip(("prefill", "decode"), without, with_head, strict=True):
                ratios[name].append(after / before - 1)
    for name, (first, *later) in ratios.items():
        print(f"a useless head adds {median(later):+.1%} to {name} ({first:+.1%} at first)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3, help="of requests; steps get 8 times more")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--reply", type=int, default=64)
    args = parser.parse_args()
    context = args.prompt + args.reply + 64
    loader = Loader(model=args.model, device="cpu", threads=args.threads, context=context)
    steps_against_bytes(loader, 8 * args.rounds)
    useless_head(loader, args.rounds, args.prompt, args.reply)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times speculation against the bytes that it reads, on a model that is never right by itself.

    steps    a step with an MTP head's guesses, drafting included
    useless  what a head that is never right adds to prefill and decode
    lookup   the gain on a reply that is made to copy its prompt, with an edit now and then

Takes a file from `scripts/synthetic/make_gguf.py --mtp`. The cases take turns, so that a drifting
machine treats them alike. For `useless` the model is in memory twice. `--deeper N` adds
a projection of `steps` to N times the layers: all but the output matrix and the drafting is scaled.
"""

import argparse
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from runtime.backends.cpu import CpuBackend
from runtime.engine import Engine, Request, Sampling
from runtime.engine.batching import SequenceChunk, build_batch, ring_tables
from runtime.engine.speculation.backlog import Rows, batch_of
from runtime.engine.speculation.head import Head
from runtime.families import build_graph
from runtime.graph.passes.seeds import SEED
from runtime.graph.weight import Floats
from runtime.loader import Loader
from runtime.mtp import HeadChoice

_GUESSES = (0, 1, 2, 4)
_TOKENS_PER_EDIT = 24
_RANDOM = np.random.default_rng(0)


def steps_against_bytes(loader: Loader, rounds: int, deeper: float | None = None) -> None:
    """Half of each draft counts as right, so the next step replays it and the head caches it."""
    checkpoint, choice = loader.checkpoint(), HeadChoice(loader.backend_options(), forced=True)
    headed = choice.wire(checkpoint, build_graph(checkpoint))
    assert headed
    graph, head_graph = headed.graphs.model, headed.plan.graph
    model = loader.backend(graph, gpu_reserve=headed.gpu_reserve)
    head = choice.open(headed.graphs, model)
    assert isinstance(head, Head)
    pages = ring_tables(model.pools, range(2))
    seed = np.ones(head_graph.inputs[SEED].width, np.float32)

    def timed(guesses: int) -> list[tuple[float, float, float]]:
        """Of the drafting, the output matrix and the whole, for all steps but the first."""
        times, kept = [], 1 + guesses // 2
        for past in range(1, 1 + 4 * kept, kept):
            tokens = _RANDOM.integers(model.vocab_size, size=1 + guesses).tolist()
            started, rows = time.perf_counter(), Rows(past, pages, tokens[:kept], [seed] * kept)
            for _ in range(guesses):
                made = head.backend.guess(batch_of([rows]))
                rows = Rows(rows.past + len(rows.tokens), pages, made.tokens, list(made.seeds))
            drafted, chunk = time.perf_counter(), SequenceChunk(tokens, past, pages, len(tokens))
            model.step(batch := build_batch([chunk._replace(drafted=guesses, states=(0, 0))]))
            head.backend.seeds(batch, list(range(len(tokens))))
            whole = time.perf_counter() - started
            output = model.take_profile()["output head"] if isinstance(model, CpuBackend) else 0
            times.append((drafted - started, output, whole))
        return times[1:]

    with closing(model), closing(head):
        times = np.median([list(map(timed, _GUESSES)) for _ in range(rounds)], axis=(0, 2)) * 1e3
    output_bytes = sum(weight.nbytes for weight in graph.outputs["logits"].weights)
    for factor in (1, deeper) if deeper else (1,):
        drafting, output, whole = times.T
        whole = drafting + output + (whole - drafting - output) * factor
        layers = np.array([graph.bytes_read(1 + n) for n in _GUESSES]) - output_bytes
        read = output_bytes + layers * factor + np.array(_GUESSES) * head_graph.bytes_read(1)
        predicted = whole[0] * read / read[0]
        print(f"projected to {factor:g} times the layers" if factor != 1 else "measured")
        print("guesses  drafting  output      ms  predicted  ratio")
        for row in zip(
            _GUESSES, drafting, output, whole, predicted, whole / predicted, strict=True
        ):
            print("{:7} {:9.2f} {:7.2f} {:7.2f} {:10.2f} {:6.2f}".format(*row))


def _seconds(engine: Engine, request: Request) -> tuple[float, float]:
    job = engine.submit(request)
    while not (update := engine.read(job)).finish_reason:
        pass
    return update.prefill_seconds, update.decode_seconds


def useless_head(loader: Loader, rounds: int, prompt: int, reply: int) -> None:
    """Against lookup alone, after a round that loads the experts and gives the head up."""
    added = []
    with ExitStack() as stack:
        loaders = (replace(loader, speculate=kind) for kind in ("lookup", "auto"))
        engines = [stack.enter_context(closing(each.responder().engine)) for each in loaders]
        for seed in range(1 + rounds):
            tokens = _RANDOM.integers(engines[0].backend.vocab_size, size=prompt).tolist()
            request = Request(tokens, Sampling(temperature=1, seed=seed, max_tokens=reply))
            seconds = {each: _seconds(each, request) for each in engines[:: -1 if seed % 2 else 1]}
            added.append(np.divide(seconds[engines[1]], seconds[engines[0]]) - 1)
    prefill, decode = np.median(added[1:], axis=0)
    print(f"a useless head adds {prefill:+.1%} to prefill and {decode:+.1%} to decode")


class _Dictation:
    """A constraint that allows one text."""

    def __init__(self, tokens: list[int]) -> None:
        self._left = tokens[::-1]

    def restrict(self, logits: Floats) -> None:
        logits.fill(-np.inf)
        logits[self._left[-1]] = 0

    def accept(self, token: int) -> None:
        self._left.pop()


def lookup_against_bytes(loader: Loader, rounds: int, reply: int) -> None:
    """Against a reply with nothing to look up. The prediction is for the steps that were taken."""
    graph, gains = build_graph(loader.checkpoint()), []
    with closing(replace(loader, speculate="lookup").responder().engine) as engine:
        for _ in range(rounds):
            prompt, fresh = _RANDOM.choice(graph.vocab_size, (2, reply), replace=False).tolist()
            copy = [t if at % _TOKENS_PER_EDIT else fresh[at] for at, t in enumerate(prompt)]
            costs = []
            for text in (fresh, copy):
                request = Request(prompt, Sampling(max_tokens=reply), constraint=_Dictation(text))
                with patch.object(engine.backend, "step", wraps=engine.backend.step) as step:
                    _, seconds = _seconds(engine, request)
                batches = [call.args[0] for call in step.call_args_list]
                rows = [len(batch.tokens) for batch in batches if batch.past[0] >= len(prompt)]
                costs.append(np.array([seconds, sum(map(graph.bytes_read, rows))]))
            gains.append(costs[0] / costs[1])
    measured, predicted = np.median(gains, axis=0)
    print(f"lookup gains {measured:.2f}x, and its bytes predict {predicted:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("cases", nargs="+", choices=["steps", "useless", "lookup"])
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--gpu-memory", type=float)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--reply", type=int, default=64)
    parser.add_argument("--deeper", type=float)
    args = parser.parse_args()
    if args.deeper and args.device != "cpu":
        parser.error("only the CPU times its output matrix apart, which --deeper needs")
    loader = Loader(
        model=args.model,
        device=args.device,
        gpu_memory=args.gpu_memory,
        threads=args.threads,
        context=args.prompt + 2 * args.reply + 128,
    )
    if "steps" in args.cases:
        steps_against_bytes(loader, args.rounds, args.deeper)
    if "useless" in args.cases:
        useless_head(loader, args.rounds, args.prompt, args.reply)
    if "lookup" in args.cases:
        lookup_against_bytes(loader, args.rounds, args.reply)


if __name__ == "__main__":
    main()

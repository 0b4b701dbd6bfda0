"""`hybrid-runtime perplexity`"""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime.backends.common.late.room import LONGEST_CHUNK
from runtime.cli import flags
from runtime.cli.common import Parser
from runtime.cli.screen import note
from runtime.engine.batching import SequenceChunk, in_chunks, ring_tables
from runtime.engine.sampling.logprobs import log_softmax
from runtime.families import build_graph
from runtime.files import read_input
from runtime.graph.backend import Backend
from runtime.graph.weight import Floats
from runtime.progress import Progress, progress_bars
from runtime.text import Tokenizer

_DEFAULT_WINDOW = 4096


def main() -> None:
    args = _parse_flags()
    loaders = [flags.loader_from(args)]
    if args.reference is not None:
        plain = replace(loaders[0], hf=None, quantize=None, kv_type="f16", override_kv=None)
        loaders.append(replace(plain, model=args.reference))
    text = read_input(args.file)

    with progress_bars() as progress, ExitStack() as stack:
        checkpoints = [loader.checkpoint(progress) for loader in loaders]
        graphs = [build_graph(checkpoint) for checkpoint in checkpoints]
        tokenizers = [Tokenizer.from_metadata(checkpoint.metadata) for checkpoint in checkpoints]
        tokens, *others = [tokenizer.encode(text, add_bos=False) for tokenizer in tokenizers]
        if any(other != tokens for other in others) or len({g.vocab_size for g in graphs}) > 1:
            raise ValueError("the model and the reference have different vocabularies")
        limit = args.max_model_len or min(graph.context_length for graph in graphs)
        size = args.context or min(_DEFAULT_WINDOW, limit)
        if not (windows := _windows(tokenizers[0].encode(""), tokens, size)):
            raise ValueError(f"{args.file} is too short: there is no token to predict")
        if len(windows[0]) > limit:
            raise ValueError(
                f"a window has {len(windows[0])} tokens, but the model's context holds {limit};"
                " lower -c, or raise --max-model-len"
            )

        backends = []
        for loader, checkpoint, graph in zip(loaders, checkpoints, graphs, strict=True):
            logits = 4 * graph.vocab_size * min(len(windows[0]), loader.chunk or LONGEST_CHUNK)
            sized = replace(loader, context=len(windows[0]))
            backend = sized.backend(graph, progress, reserve=logits)
            backends.append(stack.enter_context(closing(backend)))
            note(f"{loader.name(checkpoint)}: {backend.describe()}")
        scores = _score(backends, windows, progress)

    print(f"tokens scored: {len(scores)}")
    print(f"perplexity: {_perplexity(scores[:, 0])}")
    if args.reference is not None:
        print(f"reference perplexity: {_perplexity(scores[:, 1])}")
        print("KL divergence: {:.6f} ± {:.6f}".format(*_mean_and_error(scores[:, 2])))
        print(f"top-token agreement: {scores[:, 3].mean():.2%}")


def _parse_flags() -> Namespace:
    parser = Parser(
        "hybrid-runtime perplexity",
        description="Measure how well a model predicts a text, in windows of -c tokens "
        f"({_DEFAULT_WINDOW}, or the model's context if that is less).",
    )
    parser.add_argument("-f", "--file", type=Path, required=True, help="the text")
    parser.add_argument(
        "--reference", metavar="MODEL", help="also give KL divergence and top-token agreement"
    )
    flags.add_model_flags(parser)
    return flags.parse(parser)


def _windows(lead: list[int], tokens: list[int], size: int) -> list[list[int]]:
    """Each starts with `lead`, the BOS token if the model wants one, and has a token to predict."""
    if size < 2:
        raise ValueError("-c must be 2 or more")
    step = size - len(lead)
    windows = [lead + tokens[start : start + step] for start in range(0, len(tokens), step)]
    return [window for window in windows if len(window) > 1]


def _score(backends: list[Backend], windows: list[list[int]], progress: Progress) -> Floats:
    """For each token: its loss; with a reference, also that one's, KL divergence and agreement."""
    total = sum(len(window) - 1 for window in windows)
    scores = np.empty((total, 4 if backends[1:] else 1), np.float32)
    targets = (token for window in windows for token in window[1:])
    predictions = [_predict(backend, windows) for backend in backends]
    for row, (token, ours, *references) in enumerate(zip(targets, *predictions, strict=True)):
        scores[row, 0] = -ours[token]
        for theirs in references:
            divergence = (np.exp(theirs) * (theirs - ours)).sum()
            scores[row, 1:] = -theirs[token], divergence, ours.argmax() == theirs.argmax()
        progress("Scoring", row + 1, total)
    return scores


def _predict(backend: Backend, windows: list[list[int]]) -> Iterator[Floats]:
    """Log-probabilities position by position, with one chunk of logits in memory."""
    pages = ring_tables(backend.pools, range(backend.pools[0].pages))
    for window in windows:
        for batch in in_chunks(
            SequenceChunk(window[:-1], 0, pages, len(window) - 1), backend.chunk
        ):
            yield from map(log_softmax, backend.step(batch))


def _mean_and_error(values: Floats) -> tuple[float, float]:
    error = values.std(dtype=np.float64) / math.sqrt(max(1, len(values) - 1))
    return float(values.mean(dtype=np.float64)), float(error)


def _perplexity(losses: Floats) -> str:
    loss, error = _mean_and_error(losses)
    return f"{np.exp(loss):.4f} ± {np.exp(loss) * error:.4f}"

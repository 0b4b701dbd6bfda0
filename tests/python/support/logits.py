"""Runs a checkpoint on the CPU back end."""

from contextlib import closing

import numpy as np

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.engine.batching import SequenceChunk, in_chunks
from runtime.families import build_graph


def logits_of(checkpoint, tokens, *steps, **options):
    """The logits of every token, once for each number of tokens per step."""
    graph = build_graph(checkpoint)
    with closing(CpuBackend(graph, BackendOptions(context=128, chunk=128, **options))) as backend:
        span = SequenceChunk(
            list(tokens), 0, np.arange(backend.pools[0].pages, dtype=np.int32), len(tokens)
        )
        return [np.vstack([backend.step(batch) for batch in in_chunks(span, n)]) for n in steps]


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)

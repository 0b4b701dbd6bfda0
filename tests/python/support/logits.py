"""Runs a checkpoint on the CPU back end."""

from contextlib import closing

import numpy as np

from runtime.backends.cpu import CpuBackend
from runtime.graph import Batch
from runtime.models import build_graph


def logits_of(checkpoint, tokens, *steps, **options):
    """The logits of every token, once for each number of tokens per step."""
    graph = build_graph(checkpoint)
    with closing(CpuBackend(graph, context=128, chunk=128, **options)) as backend:
        pages = np.arange(backend.page_count, dtype=np.int32)[None]

        def run(start, stop):
            ids = np.int32(tokens[start:stop])
            rows = np.arange(len(ids), dtype=np.int32)
            return backend.step(Batch(ids, np.int32([0, len(ids)]), np.int32([start]), pages, rows))

        return [np.vstack([run(i, i + n) for i in range(0, len(tokens), n)]) for n in steps]


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)

"""Runs a model as if oneDNN had won its trials, in a process that no OpenMP has touched.

Prints three parts: oneDNN's log of the trials, its log of the model's step, and a JSON report.
With a second argument there are no trials, so oneDNN is chosen even where its sums are wrong.
"""

import ctypes
import json
import os
import sys
import threading
from pathlib import Path

import numpy as np

from runtime import _native
from runtime.backends.common import readers
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend, dispatch
from runtime.graph.row_formats import ROW_FORMATS
from support.backend_runs import feed, logits_of, worst_error
from support.random_graphs import Blocks, ending_in, floats, reference_logits, stored


class PlainBlocks(Blocks):
    """F32, BF16 or W8A8."""

    def matrix(self, *shape):
        values = self._rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
        if self._type == "F32":
            return floats(values)
        if self._type == "BF16":
            return stored((values.view(np.uint32) >> 16).astype(np.uint16), shape, "BF16")
        rows = values.reshape(-1, shape[-1])
        scales = np.abs(rows).max(axis=1, keepdims=True) / 127
        codes = np.rint(rows / scales).astype(np.int8).view(np.uint8)
        return stored(ROW_FORMATS["W8A8"].join(codes, scales), shape, "W8A8")


def count_threads():
    """Besides Python's, which read the weights."""
    return len(list(Path("/proc/self/task").iterdir())) - threading.active_count()


def main(type_name, untried=False):
    readers._SECONDS_TO_RETIRE = 600  # or one might end while it is counted
    blocks = PlainBlocks(type_name)
    x = blocks.embed(96)
    x = blocks.mlp(x, 160, bias=True) + blocks.experts(x, 128, count=3)
    # The tokens and the head's panels both leave part of one of oneDNN's tiles.
    graph = ending_in(x, blocks.matrix(1000, 96))
    tokens = np.random.default_rng(0).integers(0, 300, 211)
    dispatch._MAX_SMALL_ROWS = np.inf
    ours = logits_of(graph, tokens)

    dispatch._MAX_SMALL_ROWS = dispatch._LEAST_SPEEDUP = 0
    if untried:
        _native.OneDnnMatmul.speedup = lambda _: 1
    threads, affinity = count_threads(), os.sched_getaffinity(0)
    backend = CpuBackend(graph, BackendOptions(threads=2, tensor_parallel=1, context=320))
    print("=====", flush=True)
    logits = feed(backend, tokens)
    print("=====", flush=True)
    choices = dispatch.choose_linears(backend.plan.kernels, backend.plan.spec)
    report = {
        "choices": dispatch.describe_linears(choices),
        "threads added": count_threads() - threads,
        "affinity kept": os.sched_getaffinity(0) == affinity,
        "OpenMP's limit": ctypes.CDLL("libgomp.so.1").omp_get_max_threads(),
        "same as our kernels": np.array_equal(logits, ours),
        "error": worst_error(logits, reference_logits(graph, tokens)),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The speeds that this machine cannot exceed: memory for decode, arithmetic for prefill."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime import _native
from runtime.backends.common.hardware import node_of, select_kernels, start_pool
from runtime.backends.common.options import BackendOptions
from runtime.graph import Graph, ops

_READ_BYTES = 2 << 30  # for each node: well past any cache
_VALUE_BYTES = {"f16": 2, "q8_0": 34 / 32}


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    ops_per_second: float

    def decode_rate(
        self, graph: Graph, positions: range = range(1), parallel: int = 1, kv_type: str = "f16"
    ) -> float:
        """Tokens a second of `parallel` sequences, if reading weights and caches were all.

        Where the arithmetic takes longer, as it does for many sequences, that is the limit.
        """
        cached = _attention(graph, positions, 1).values * _VALUE_BYTES[kv_type]
        read = graph.bytes_read(parallel) / parallel + cached
        return min(self.bytes_per_second / read, self.prefill_rate(graph, positions, 1))

    def prefill_rate(self, graph: Graph, positions: range = range(1), chunk: int = 512) -> float:
        """Tokens a second, if the layers' products and attention at the peak were all."""
        head = next(op.weight for op in reversed(graph.ops) if isinstance(op, ops.Linear))
        used = (item for item in graph.weights_per_token() if item[0] is not head)
        products = sum(weight.rows * weight.columns * share for weight, share in used)
        # Attention multiplies 16-bit values, at half of the 8-bit peak.
        products += 2 * _attention(graph, positions, min(chunk, len(positions))).products
        return self.ops_per_second / (2 * products)


class _Work(NamedTuple):
    """For one token, in the mean."""

    values: float  # read from caches
    products: float


def _attention(graph: Graph, positions: range, chunk: int) -> _Work:
    lengths = np.arange(positions.start, positions.stop) + 1

    def seen(cache: ops.Cache, choice: ops.Select | None = None) -> float:
        tokens = np.minimum(lengths, cache.window) if cache.window else lengths
        if choice:
            tokens = np.minimum(tokens, choice.top_k * choice.span)
        return float(np.mean(tokens // cache.period))

    values = products = 0.0
    for op in graph.ops:
        if isinstance(op, ops.Select):
            rows = float(np.mean((lengths > op.dense_length) * (lengths // op.keys.period)))
            values += rows * op.keys.width
            products += rows * op.query.width
        elif isinstance(op, ops.Attend):
            rows = seen(op.compressed or op.cache, op.choice)
            rows += seen(op.cache) if op.compressed else 0
            values += rows * op.cache.width
            products += rows * op.heads * (op.key_width + op.value_width)
        elif isinstance(op, ops.AttendLatent):
            rows = seen(op.cache, op.choice)
            values += rows * op.cache.width
            absorbed = op.cache.width + op.latent_width
            # A chunk's queries share the expansion of a latent, which is in 8 bits.
            expansion = op.latent_width * (op.plain_width + op.value_width) / 2 / chunk
            expanded = op.key_width + op.value_width + expansion
            products += rows * op.heads * (absorbed if op.choice else min(absorbed, expanded))
    return _Work(values, products)


def measure_limits(threads: int | None = None, memory: float | None = None) -> Limits:
    machine, kernels = BackendOptions(memory=memory).usable_machine(), select_kernels()
    teams = machine.plan_teams(threads)
    pool = start_pool(machine, teams)
    size = min(_READ_BYTES, max(8 << 20, machine.available_memory // (4 * len(teams))))
    return Limits(
        _native.measure_read_rate(pool, kernels, [node_of(team) for team in teams], size),
        _native.measure_multiply_rate(pool, kernels),
    )

"""Routers that were trained in BF16 are read at half their size."""

from contextlib import closing

import numpy as np
import pytest

from runtime import _native
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend, assembly
from runtime.graph import ops
from support.backend_runs import logits_of
from support.random_graphs import Blocks, floats, graph_to

TOKENS = np.random.default_rng(0).integers(0, 150, 40)


def model():
    """Its first router fits BF16, and one bit of its second does not."""
    blocks, routers = Blocks(), []
    x = blocks.embed(64, vocabulary=150)
    for last_bit in (0, 1):
        bits = blocks.matrix(40, 64).floats().view(np.uint32) & 0xFFFF0000
        bits[-1, -1] |= last_bit
        routers.append(floats(bits.view(np.float32)))
        normed = blocks.norm(x)
        route = ops.Route(ops.Linear(normed, routers[-1]), 2)
        x += ops.Experts(normed, route, *(blocks.matrix(40, 64, 64) for _ in range(3)))
    return graph_to(blocks.linear(ops.OutputRows(x), 150)), routers


def test_a_router_is_halved_only_if_no_bit_is_lost():
    graph, routers = model()
    with closing(CpuBackend(graph, BackendOptions(threads=1))) as backend:
        shares = {
            part.weight: _native.packed_view(matrix).nbytes / part.nbytes
            for part, matrix in backend.matrices.items()
        }
    assert shares.pop(routers[0]) == 0.5
    assert routers[1] in shares and set(shares.values()) == {1}


@pytest.mark.parametrize("cores", [[2], [1, 1]])
def test_halving_changes_no_logit(cores, machine_with, monkeypatch):
    graph, options = model()[0], {"machine": machine_with(cores), "threads": 2}
    halved = logits_of(graph, TOKENS, (30, 31), **options)
    monkeypatch.setattr(assembly, "halve_routers", lambda *_: None)
    np.testing.assert_array_equal(halved, logits_of(graph, TOKENS, (30, 31), **options))

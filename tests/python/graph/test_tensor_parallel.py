"""The sharding pass, checked on the graph alone."""

import numpy as np
import pytest

from runtime.graph import ops
from runtime.graph.passes.shards import Shards
from runtime.graph.passes.tensor_parallel import shard
from runtime.graph.weight_parts import WeightPart
from support.random_graphs import (
    Blocks,
    recurrent_graph,
    reference_logits,
    unfused_graph,
    windowed_graph,
)

TOKENS = np.random.default_rng(0).integers(150, size=12)
GRAPHS = {
    "model": lambda: Blocks().model(),
    "window": lambda: windowed_graph(5),
    "delta net": recurrent_graph,
    "tiled delta net": lambda: recurrent_graph(tiled=True),
    "unfused": unfused_graph,
}


@pytest.mark.parametrize("shards", [Shards(1, 1), Shards(3, 2), Shards(8, 8)], ids=str)
@pytest.mark.parametrize("name", GRAPHS)
def test_sharding_keeps_the_result_and_teams_meet_only_to_add_or_gather(name, shards):
    graph = GRAPHS[name]()
    sharded = shard(graph, shards)
    np.testing.assert_allclose(*(reference_logits(g, TOKENS) for g in (sharded.graph, graph)), 1e-9)
    for op in sharded.graph.ops:
        if not isinstance(op, ops.Reduce | ops.Concat | ops.Scale):
            assert {sharded.teams[source] for source in op.inputs} <= {sharded.teams[op]}


def test_the_large_weights_are_divided_and_not_copied():
    blocks = Blocks()
    graph = blocks.model(width=64)
    weights = shard(graph, Shards(2, 2)).graph.weights
    held = {}
    for part in (weight for weight in weights if isinstance(weight, WeightPart)):
        held[part.whole] = held.get(part.whole, 0) + np.prod(part.shape)
    assert all(size == np.prod(whole.shape) for whole, size in held.items())
    # What stays whole: the table, the latent projections, the router and a narrow shared expert.
    whole = [w.shape for w in weights if len(w.shape) > 1 and not isinstance(w, WeightPart)]
    assert sorted(whole) == [(6, 64), (8, 64), *[(32, 64)] * 3, (64, 32), (64, 64), (150, 64)]

"""Wiring that no family needs yet, on both back ends against float64."""

from dataclasses import replace

import numpy as np
import pytest

from runtime.graph import Graph, ops
from runtime.graph.reference import Reference
from support.backend_runs import batch_of, feed, integers, opened, worst_error
from support.hybrid import open_device
from support.random_graphs import (
    Blocks,
    ending_in,
    floats,
    graph_to,
    reference_logits,
    unfused_graph,
)

TOKENS = np.random.default_rng(0).integers(32, size=70)
HALF_NOISE = 2.0**-8  # eight roundings of the GPU's halves
PLACES = [("cpu", 1), ("cpu", 3), ("hybrid-cpu", 1), ("cuda", 1)]


@pytest.fixture(params=PLACES, ids=str)
def run_on(request):
    device, shards = request.param
    if device == "cuda":
        open_device(device).close()
    return lambda graph: opened(graph, device, tensor_parallel=shards)


def test_slices_products_and_concatenations(run_on):
    graph = unfused_graph()
    with run_on(graph) as backend:
        logits = feed(backend, TOKENS, (68, 69))
    assert worst_error(logits, reference_logits(graph, TOKENS)) < HALF_NOISE


def test_softplus_keeps_its_precision_far_from_zero():
    logits = np.linspace(-60, 60, 32 * 40).reshape(32, 40)
    graph = ending_in(ops.Activation(ops.Embed(floats(logits)), "softplus"))
    with opened(graph) as backend:
        np.testing.assert_allclose(feed(backend, range(32)), np.logaddexp(0, logits), rtol=1e-5)


@pytest.mark.parametrize(("latent", "window"), [(40, 0), (1024, 9)])
def test_latent_attention_with_sinks_and_a_window(run_on, latent, window):
    blocks = Blocks()
    output = blocks.latent_attention(blocks.embed(32), 4, value=32, latent=latent)
    cache = replace(output.x.cache, window=window)
    graph = ending_in(replace(output, x=replace(output.x, cache=cache, sinks=blocks.vector(4, 2))))
    with run_on(graph) as backend:
        logits = feed(backend, TOKENS, (68, 69))
    assert worst_error(logits, reference_logits(graph, TOKENS)) < HALF_NOISE


def two_layers(shared):
    blocks = Blocks()
    x = blocks.embed(32)
    x += (first := blocks.attention(x, 4, 2, key=32, value=32))
    cache = first.x.cache
    query = ops.Rotate(blocks.linear(blocks.norm(x), 6 * 32), 6, cache.parts[0].rope)
    second = ops.Attend(query, cache if shared else replace(cache), 6, 0.2)
    return ending_in(x + blocks.linear(second, 32))


def test_a_later_layer_reads_an_earlier_ones_cache(run_on):
    graph = two_layers(shared=True)
    with run_on(graph) as backend, run_on(two_layers(shared=False)) as apart:
        logits = feed(backend, TOKENS, (68, 69))
        assert 2 * backend.page_bytes[0] == apart.page_bytes[0]
    assert worst_error(logits, reference_logits(graph, TOKENS)) < HALF_NOISE


def test_named_inputs_and_outputs(run_on):
    blocks = Blocks()
    x = blocks.embed(32) + blocks.linear(ops.Input("state", 40), 32)
    x += blocks.mlp(blocks.norm(x), 96)
    last = blocks.norm(ops.OutputRows(x))
    graph = graph_to(blocks.linear(last, 150), hidden=x, draft=blocks.linear(last, 150) * 0.5)
    inputs = {"state": np.random.default_rng(0).standard_normal((9, 40), np.float32)}
    expected = Reference(TOKENS[:9], inputs=inputs).outputs(graph)
    batch = replace(batch_of((TOKENS[:9], 0, [0])), outputs=integers([2, 8]), inputs=inputs)
    with run_on(graph) as backend:
        assert worst_error(backend.step(batch), expected["logits"][[2, 8]]) < HALF_NOISE
        assert worst_error(backend.output("draft", batch), expected["draft"][[2, 8]]) < HALF_NOISE
        assert worst_error(backend.output("hidden", batch), expected["hidden"]) < HALF_NOISE
        with pytest.raises(ValueError, match="no output named other"):
            backend.output("other", batch)
        with pytest.raises(ValueError, match="9 rows of state, 40 wide"):
            backend.step(replace(batch, inputs=None))


def test_a_graph_may_end_in_a_norm(run_on):
    blocks = Blocks()
    x = blocks.embed(32)
    graph = Graph({"embedding": blocks.norm(ops.OutputRows(x + blocks.mlp(x, 64)))}, 1024, 300)
    with run_on(graph) as backend:
        rows = backend.step(replace(batch_of((TOKENS[:9], 0, [0])), outputs=integers([8])))
    assert worst_error(rows, Reference(TOKENS[:9]).outputs(graph)["embedding"][8:]) < HALF_NOISE

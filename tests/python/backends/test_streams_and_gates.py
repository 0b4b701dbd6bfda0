"""Residual streams, gates, routing and recurrences on both back ends, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.gpu.lowering.program import lower
from runtime.graph import ops
from runtime.graph.passes.stages import RESIDUAL, cut_graph
from runtime.graph.reference import Reference
from support.backend_runs import (
    BYTE_NOISE,
    FLOAT_NOISE,
    batch_of,
    feed,
    integers,
    logits_of,
    opened,
    worst_error,
)
from support.hybrid import hybrid, open_device
from support.random_graphs import Blocks, ending_in, floats, graph_to, reference_logits

TOKENS = np.random.default_rng(0).integers(32, size=70)
CUTS = (40, 43, 68, 69)
HALF_NOISE = 2.0**-8  # eight roundings of the GPU's halves


def hyper_connections(layers=3, n=3, width=150):
    blocks = Blocks()

    def weigh_and_read(streams, count):
        parameters = blocks.vector(1 if count == n else 3, 1), blocks.vector(count)
        projection = blocks.matrix(count, streams.width)
        weights = ops.HyperWeights(streams, n, projection, *parameters, 1e-5, 1e-3, 5)
        return weights, blocks.norm(
            ops.ReadStreams((streams,), ops.Slice(weights, range(n)), width)
        )

    streams = ops.Concat((blocks.embed(width),) * n)
    for layer in range(layers):
        streams = ops.OutputRows(streams) if layer == layers - 1 else streams
        weights, x = weigh_and_read(streams, n * (n + 2))
        to_write = ops.Slice(weights, range(n, weights.width))
        streams = ops.WriteStreams(streams, blocks.mlp(x, 96), to_write)
    return graph_to(blocks.linear(weigh_and_read(streams, n)[1], 40))


def banked_residuals(layers=5, width=520):
    blocks = Blocks()
    x, bank = blocks.embed(width), ()
    for layer in range(layers):
        if layer == layers - 1:
            x, bank = ops.OutputRows(x), tuple(map(ops.OutputRows, bank))
        scores = ops.StreamScores((x, *bank), floats(blocks.matrix(1, width).floats()[0]), 1e-5)
        result = blocks.mlp(blocks.norm(ops.ReadStreams((x, *bank), scores, width)), 96)
        x, bank = (x + result, bank) if layer % max(2, layers // 8) else (result, (*bank, x))
    return graph_to(blocks.linear(x, 40))


def gated_streams(layers=2, n=2, width=40):
    blocks = Blocks()
    streams = ops.Concat((blocks.embed(width), blocks.embed(width)))
    for _ in range(layers):
        normed = ops.RmsNorm(streams, blocks.vector((n, width), 1), 1e-5)
        logits = blocks.linear(ops.silu(blocks.linear(normed, 64)), n * width)
        result = blocks.mlp(ops.ReadStreams((normed,), logits, width), 96)
        streams = ops.WriteStreams(streams, result, ops.sigmoid(blocks.linear(normed, n)) * 2)
    return ending_in(streams)


def ngrams():
    blocks = Blocks()
    heads = tuple(range(11 * head, 11 * head + 7 + head) for head in range(4))
    found = ops.NgramEmbed("n-grams", 32, blocks.matrix(44, 8), (3, 2**45 + 1, 77), heads, 5)
    gated = ops.MatchGate(blocks.linear(found, 150), blocks.embed(150), blocks.linear(found, 50))
    return ending_in(gated + ops.Convolve(gated, blocks.matrix(150, 4), dilation=3))


def gated_activations():
    blocks = Blocks()
    x = blocks.embed(32)
    for glu in ops.Glu(limit=0.5), ops.Glu(1.702, 1, 1), ops.Glu(gate_cap=0.5, up_cap=2):
        normed = blocks.norm(x)
        x += blocks.mlp(normed, 96, glu=glu) + replace(blocks.experts(normed, 96, 3, 3), glu=glu)
        x += ops.Gated(normed, x, glu)
    return ending_in(x)


def routes():
    blocks = Blocks()
    x = blocks.embed(32)
    table = floats(np.random.default_rng(0).integers(6, size=(300, 2)))
    scored = blocks.experts(x, 96, scoring="sqrt_softplus", bias=blocks.vector(6), scale=1.5)
    looked_up = blocks.experts(x, 96, scoring="sqrt_softplus", picks=ops.Embed(table, main=False))
    return ending_in(scored + looked_up + blocks.linear(blocks.norm(blocks.experts(x, 64)), 32))


def grouped_output(value=32, type_name="F32"):
    blocks = Blocks()
    heads = blocks.attention(blocks.embed(32), 8, 1, key=32, value=value).x
    grouped = ops.GroupedLinear(heads, Blocks(type_name).matrix(4, 32, 2 * value))
    return ending_in(blocks.linear(grouped, 32))


def decay_by_channel(bound=0.0):
    blocks = Blocks()
    x = blocks.embed(32)
    net = replace(
        blocks.delta_net(x, heads=3, key_heads=3).x,
        decay=blocks.linear(x, 3 * 24),
        decay_bias=blocks.vector(3 * 24),
        decay_bound=bound,
        decay_scale=floats([-0.01, -1, -8]),
        gate_function="sigmoid",
    )
    return ending_in(blocks.linear(net, 32))


GRAPHS = {
    make.__name__: make
    for make in (
        hyper_connections,
        banked_residuals,
        gated_streams,
        ngrams,
        gated_activations,
        routes,
    )
} | {"decay_by_channel": decay_by_channel, "bounded_decay": lambda: decay_by_channel(-5)}
ATTENDING = {"grouped_output": grouped_output, "narrow_groups": lambda: grouped_output(20)}


@pytest.mark.parametrize("name", GRAPHS | ATTENDING)
@pytest.mark.parametrize("shards", [1, 3])
def test_on_the_cpu(name, shards):
    graph = (GRAPHS | ATTENDING)[name]()
    logits = logits_of(graph, TOKENS, CUTS, tensor_parallel=shards)
    noise = 4 * FLOAT_NOISE if name in GRAPHS else HALF_NOISE  # of several layers, or of a cache
    assert worst_error(logits, reference_logits(graph, TOKENS)) < noise


@pytest.mark.parametrize("name", GRAPHS | ATTENDING)
@pytest.mark.parametrize("device", ["hybrid-cpu", "cuda"])
def test_on_the_hybrid_path(name, device):
    graph = (GRAPHS | ATTENDING)[name]()
    with hybrid(graph, device, resident_share=0.5) as backend:
        logits = feed(backend, TOKENS, CUTS)
    assert worst_error(logits, reference_logits(graph, TOKENS)) < HALF_NOISE


@pytest.mark.parametrize("name", GRAPHS)
def test_no_result_depends_on_threads_or_steps(name):
    graph = GRAPHS[name]()
    whole = logits_of(graph, TOKENS, deterministic=True)
    assert (whole == logits_of(graph, TOKENS, CUTS, deterministic=True, threads=2)).all()


def test_grouped_blocks_are_read_as_attention_wrote_them():
    graph = grouped_output(type_name="Q8_0")
    logits = logits_of(graph, TOKENS, CUTS, tensor_parallel=3)
    assert worst_error(logits, reference_logits(graph, TOKENS)) < BYTE_NOISE
    tasks = [task.label for phase in plan_of(graph, 3).spec.phases for task in phase]
    assert tasks.count("grouped linear") == 3
    assert "elementwise" not in tasks  # no shard gathers another's heads


def test_a_low_rank_product_takes_two_phases():
    blocks = Blocks("Q8_0")
    graph = ending_in(blocks.linear(blocks.linear(blocks.norm(blocks.embed(64)), 32), 64))
    assert worst_error(logits_of(graph, TOKENS), reference_logits(graph, TOKENS)) < BYTE_NOISE
    assert [phase[0].label for phase in plan_of(graph).spec.phases[2:4]] == ["linear", "linear"]


def plan_of(graph, shards=1):
    return MemoryPlan(graph, BackendOptions(threads=1, context=64, tensor_parallel=shards))


@pytest.mark.parametrize(
    ("make", "phases"), [(hyper_connections, 3), (banked_residuals, 3), (gated_streams, 8)]
)
def test_a_deep_model_adds_few_phases_a_layer(make, phases):
    short, deep = (len(plan_of(make(layers, width=32), 2).spec.phases) for layers in (4, 304))
    assert deep - short == 300 * phases
    assert len(lower(make(304, width=32)).body) > 300


@pytest.mark.parametrize("make", [hyper_connections, banked_residuals, gated_streams])
def test_stages_hand_on_every_stream(make):
    graph, inputs = make(8, width=32), None
    for stage in cut_graph(graph, [1, 1, 1]):
        with opened(stage) as backend:
            batch = replace(batch_of((TOKENS, 0, [0, 1])), outputs=integers([3, 69]), inputs=inputs)
            inputs = {RESIDUAL: backend.step(batch)}
    assert worst_error(inputs[RESIDUAL], reference_logits(graph, TOKENS)[[3, 69]]) < 8 * FLOAT_NOISE


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu", "cuda"])
def test_ngrams_go_on_from_any_state(device):
    if device == "cuda":
        open_device(device).close()
    graph, other = ngrams(), np.concatenate([TOKENS[:20], TOKENS[30:33]])
    with opened(graph, device) as backend:
        backend.step(replace(batch_of((TOKENS[:20], 0, [0])), states=integers([[0, 2]])))
        with pytest.raises(ValueError, match="out of range"):
            backend.step(replace(batch_of(([1, 999], 20, [0])), states=integers([[2, 2]])))
        backend.copy_page(0, 1)
        chunks = (TOKENS[20:21], 20, [0]), (other[20:], 20, [1]), (TOKENS[:2], 0, [2])
        logits = backend.step(replace(batch_of(*chunks), states=integers([[2, 0], [2, 1], [3, 3]])))
    first, second = (Reference(text).outputs(graph)["logits"] for text in (TOKENS, other))
    assert worst_error(logits, np.vstack([first[20:21], second[20:], first[:2]])) < HALF_NOISE


def test_a_model_that_reads_ids_takes_no_embeddings():
    assert (routes().embedding_width, ngrams().embedding_width) == (0, 0)

"""Indexers, compressed caches and attention to chosen rows, on both back ends against float64."""

from dataclasses import fields, replace
from functools import cache

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.forecast import Forecaster
from runtime.backends.cpu.rates import Rates
from runtime.graph import Graph, ops
from runtime.graph.reference import Reference
from runtime.graph.reference_caches import span_scores
from runtime.machine import read_machine
from support.backend_runs import batch_of, feed, opened
from support.hybrid import open_device
from support.logits import row_errors
from support.machine_tree import write_machine
from support.random_graphs import Blocks, ending_in, floats

TOKENS = np.random.default_rng(0).permutation(300)[:270]
CUTS = (3, 4, 5, 126, 127, 128, 129, 133, 255, 256)  # decode steps on both sides of every period
HALF_NOISE = 2.0**-8  # eight roundings of the GPU's halves
ROPE = ops.Rope((1.0, 0.3, 0.05, 0.01), "adjacent")


class Layers(Blocks):
    """Each public method gives the result of attention to `x`."""

    def __init__(self):
        super().__init__()
        self.x = self.embed(32)

    def tokens(self):
        """A second layer takes the first one's choice."""
        key = ops.LayerNorm(self.linear(self.x, 24), self.vector(24, 1), self.vector(24), 1e-6)
        choice = self._select(ops.Cache((ops.Rotate(key, 1, ROPE),), 1), 70)
        layers = [replace(self.latent_attention(self.x, 3).x, choice=choice) for _ in range(2)]
        return ops.Concat(tuple(layers))

    def pooled(self):
        choice = self._select(ops.Cache((self._compress(24, 4),), 1, period=4), 5)
        return replace(self.plain_latents(), choice=choice) * ops.sigmoid(self.linear(self.x, 60))

    def plain_latents(self):
        op = self.latent_attention(self.x, 3).x
        return replace(op, query=self.linear(self.x, 72), cache=ops.Cache(op.cache.parts[:1], 1))

    def means(self):
        means = ops.Compress(ops.Cache((self.linear(self.x, 24),), 1, window=3), 3)
        key = ops.Rotate(self.norm(means), 1, replace(ROPE, lag=2))
        choice = replace(self._select(ops.Cache((key,), 1, period=3), 7), head_weights=None)
        gate = ops.sigmoid(self.linear(self.x, 80))
        return replace(self.attention(self.x, 4, 2).x, choice=choice) * gate

    def blocks(self, block=10, top_k=4, value=20):
        keys = ops.Cache((self.linear(self.x, 24),), 1)
        choice = ops.Select(self.linear(self.x, 48), keys, top_k, None, False, block, 1, groups=2)
        return replace(self.attention(self.x, 4, 2, value=value).x, choice=choice)

    def whole_pages(self):
        return self.blocks(64, 2, value=64)

    def window(self, compressed=None, choice=None):
        query = ops.Rotate(self.linear(self.x, 4 * 40), 4, ROPE, 32)
        rows = ops.Cache((ops.Rotate(self.linear(self.x, 40), 1, ROPE, 32),), 1, window=9)
        mixed = ops.Attend(query, rows, 4, 0.2, self.vector(4, 2), compressed, choice)
        return ops.Rotate(mixed, 4, ROPE.backwards(), 32)

    def overlapping(self):
        keys = ops.Cache((self._compress(24, 4, runs=2),), 1, period=4)
        return self.window(self._entries(4, runs=2), self._select(keys, 6))

    def candidates(self, period=1):
        """They are so few that most pages have none, and their blocks straddle pages."""
        keys = ops.Cache((self.linear(self.x, 24),), 1, period=period)
        blocks = replace(self._select(keys, 3), block=5, local=1)
        entries = ops.Cache((self.linear(self.x, 40),), 1, period=period)
        return self.window(entries, replace(self._select(keys, 6), within=blocks))

    def pooled_candidates(self):
        return self.candidates(period=2)

    def long_periods(self):
        return self.window(self._entries(128))

    def _select(self, keys, top_k):
        query = ops.Rotate(self.linear(self.x, 16 * keys.width), 16, ROPE)
        return ops.Select(query, keys, top_k, self.linear(self.x, 16))

    def _compress(self, width, period, runs=1):
        raw = ops.Cache(tuple(self.linear(self.x, runs * width) for _ in "vl"), 1, runs * period)
        return ops.Compress(raw, period, floats(self._rng.normal(0, 1, (period, runs * width))))

    def _entries(self, period, runs=1):
        entries = self.norm(self._compress(40, period, runs))
        turned = ops.Rotate(entries, 1, replace(ROPE, lag=period - 1), 32)
        return ops.Cache((turned,), 1, period=period)


CHOOSING = ["tokens", "pooled", "means", "blocks", "whole_pages", "overlapping"]
KINDS = [*CHOOSING, "candidates", "pooled_candidates", "plain_latents", "window", "long_periods"]


@cache
def case(kind):
    """The graph, its logits, and how far each token's choice is from a tie, in deviations."""
    layers = Layers()
    logits = ending_in(layers.linear(getattr(layers, kind)(), 32)).outputs
    graph = Graph(logits, 1024, vocab_size=300)
    values, margins = dict(Reference(TOKENS).values(graph)), np.full(len(TOKENS), np.inf)
    for op in (op for op in graph.ops if isinstance(op, ops.Select)):
        given = (x[None] if x.ndim == 2 else x for x in map(values.get, op.inputs))
        scores = -np.sort(-span_scores(op, *given)[0])
        last, next_one = (scores[:, op.dense_length :, op.top_k + i] for i in (-1, 0))
        gaps = (last - next_one).min(axis=0) / scores[abs(scores) < 1e9].std()
        margins[op.dense_length :] = np.minimum(margins[op.dense_length :], gaps)
    return graph, values[graph.outputs["logits"]], margins


def assert_matches(logits, kind, tokens=slice(None)):
    _, expected, margins = case(kind)
    clear = margins[tokens] > HALF_NOISE / 2
    assert clear.mean() > 0.75
    assert row_errors(logits, expected[tokens])[clear].max() < HALF_NOISE


@pytest.fixture(params=["cpu", "3 shards", "2 teams", "hybrid-cpu", "cuda"])
def run_on(request, tmp_path):
    options = {"device": request.param}
    if request.param == "cuda":
        open_device("cuda").close()
    elif request.param == "3 shards":
        options = {"tensor_parallel": 3}
    elif request.param == "2 teams":
        options = {"threads": 2, "machine": read_machine(write_machine(tmp_path / "m", [1, 1]))}
    return lambda kind, **more: opened(case(kind)[0], context=640, chunk=512, **options, **more)


@pytest.mark.parametrize("kind", KINDS)
def test_in_chunks_and_token_by_token(run_on, kind):
    with run_on(kind) as backend:
        assert_matches(feed(backend, TOKENS, CUTS), kind)


@pytest.mark.parametrize("kind", ["tokens", "blocks", "overlapping", "candidates"])
def test_sequences_of_other_lengths_share_steps(run_on, kind):
    tables = [[0, 1, 2, 3, 4], [9, 8, 7, 6, 5]]
    with run_on(kind) as backend:
        for pieces in [(0, 259), (0, 2)], [(259, 260), (2, 3)], [(260, 261), (3, 99)]:
            chunks = [(TOKENS[a:b], a, table) for (a, b), table in zip(pieces, tables, strict=True)]
            logits = backend.step(batch_of(*chunks))
            if pieces[0][0] == 259:
                np.testing.assert_array_less(
                    row_errors(logits, case(kind)[1][[259, 2]]), HALF_NOISE
                )
            else:
                assert_matches(logits, kind, np.concatenate([range(*piece) for piece in pieces]))


@pytest.mark.parametrize("kind", ["tokens", "whole_pages", "overlapping"])
def test_q8_0_cache(run_on, kind):
    with run_on(kind, kv_type="q8_0") as backend:
        errors = row_errors(feed(backend, TOKENS, (268, 269)), case(kind)[1])
    assert np.median(errors) < 0.02  # eight-bit rounding flips a few close choices


@pytest.mark.parametrize("device", ["hybrid-cpu", "cuda"])
@pytest.mark.parametrize("kind", ["tokens", "blocks", "overlapping", "candidates"])
def test_the_gpu_works_in_pieces_and_records_each_doubling_of_depth(kind, device, monkeypatch):
    open_device(device).close()
    monkeypatch.setattr("runtime.backends.gpu.dispatch.sparse.SPARSE_FLOATS", 2000)
    monkeypatch.setattr("runtime.backends.gpu.buckets._SHORTEST_REACH", 64)
    with opened(case(kind)[0], device) as backend:
        assert_matches(feed(backend, TOKENS, (*CUTS, 257, 258)), kind)
        assert set(backend._buckets) >= {(1, 1, pages) for pages in (1, 2, 4)}
        assert max(shape.table for shape in backend._buckets) > 4


@pytest.mark.parametrize("kind", [*CHOOSING, "candidates"])
def test_no_bit_depends_on_steps_or_threads(kind):
    graph, options = case(kind)[0], {"chunk": 512, "deterministic": True}
    with opened(graph, **options) as one:
        expected = feed(one, TOKENS)
    for threads in (3, 7):  # each begins its run of keys inside a page
        with opened(graph, threads=threads, **options) as many:
            np.testing.assert_array_equal(feed(many, TOKENS, CUTS), expected)


def test_teams_meet_over_a_choice_only_once_there_is_one(tmp_path):
    options = BackendOptions(machine=read_machine(write_machine(tmp_path / "m", [1, 1])))
    forecaster = Forecaster(case("overlapping")[0], options)

    def meetings(rows, depth):
        rounds = forecaster.step(Rates(*[1.0] * len(fields(Rates))), rows, depth).rounds
        return sum(counts.meeting > 1 for label, counts in rounds if label == "indexer")

    first = 6 * 4 + 3  # the position with a seventh entry
    assert [meetings(1, first - 1), meetings(1, first), meetings(2, first - 1)] == [0, 1, 1]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_block_sees_itself_and_the_window_before_it(shards):
    layers = Layers()
    turned = layers.window(ops.Cache((layers.linear(layers.x, 40),), 1, window=9))
    mixed = replace(turned, x=replace(turned.x, block=5))
    graph = Graph(ending_in(layers.linear(mixed, 32)).outputs, 1024, vocab_size=300)
    expected = Reference(TOKENS[:140]).outputs(graph)["logits"]
    with opened(graph, tensor_parallel=shards) as backend:
        logits = feed(backend, TOKENS[:140], range(5, 140, 5))
        assert row_errors(logits, expected).max() < HALF_NOISE
        with pytest.raises(ValueError, match="not one block"):
            feed(backend, TOKENS[:4])


@pytest.mark.parametrize("kind", CHOOSING)
def test_the_choice_matters(kind):
    graph, expected, _ = case(kind)
    dense = graph.rewritten(lambda op: replace(op, choice=None) if hasattr(op, "choice") else op)
    errors = row_errors(Reference(TOKENS).outputs(dense)["logits"], expected)
    choice = next(op for op in graph.ops if isinstance(op, ops.Select))
    assert errors[: choice.dense_length].max() < 1e-12
    assert errors[choice.dense_length] > 1e-5
    assert np.median(errors[choice.dense_length :]) > 10 * HALF_NOISE

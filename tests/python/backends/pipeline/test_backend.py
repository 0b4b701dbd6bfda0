"""Rank 0's back end, with the other rank played in this process."""

from collections import deque
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from runtime import ModelError
from runtime.backends.common.pools import shared_pools
from runtime.backends.pipeline.backend import PipelineBackend, _run
from runtime.engine import Engine
from runtime.engine.batching import SequenceChunk, in_chunks
from runtime.graph.backend import PartlyFailedError
from runtime.graph.passes.rows import trimmed
from runtime.graph.passes.stages import RESIDUAL, cut_graph
from support.backend_runs import batch_of, feed, integers, opened
from support.engine_jobs import complete, finish, submit
from support.on_disk import hold_only, never_idle
from support.random_graphs import Blocks, ending_in, graph_to
from support.tiny_adapters import adapted
from support.tiny_models import tiny_model
from support.watched_experts import Picking

CHUNK, PIECE = 8, 4
SIZES = {"chunk": CHUNK, "context": 512, "pools": [(0, 8)], "state_count": 0, "piece": PIECE}


class OneRankRing:
    """The first stage runs a piece only when rank 0 asks for it."""

    def __init__(self, first, stages):
        self.first, self.pools, self.waiting = (
            first,
            shared_pools(s["pools"] for s in stages),
            deque(),
        )
        self.send = self.waiting.append
        self.close = lambda: None

    def receive(self):
        if "stop" in (message := self.waiting.popleft()):
            return message
        result = _run(self.first, self.pools, message, 1)
        return {"failure": result} if isinstance(result, str) else message | {RESIDUAL: result}


@pytest.fixture
def graph():
    return adapted(tiny_model("llama").folder)


@pytest.fixture
def pipeline(graph):
    first, last = cut_graph(graph, [1, 1])
    with opened(first, chunk=CHUNK) as first, opened(last, chunk=CHUNK) as last:
        stages = [SIZES | {"description": ""}] * 2
        with closing(PipelineBackend(OneRankRing(first, stages), last, stages)) as backend:
            yield backend


def test_a_step_has_no_more_logits_than_in_one_process(pipeline, graph):
    tokens = tiny_model("llama").tokens
    span = SequenceChunk(tokens, 0, integers([0, 1]), len(tokens))
    steps = [pipeline.step(batch) for batch in in_chunks(span, pipeline.chunk)]
    assert max(map(len, steps)) == CHUNK
    with opened(graph) as whole:
        np.testing.assert_array_equal(np.vstack(steps), feed(whole, tokens))


def test_prefill_runs_ahead_and_a_page_copy_waits_for_it(pipeline, graph):
    tokens = tiny_model("llama").tokens[:41]
    for batch in in_chunks(SequenceChunk(tokens[:40], 0, integers([0]), 0), pipeline.chunk):
        pipeline.step(batch)
        assert len(pipeline.ring.waiting) == 2  # a piece for each stage
    pipeline.copy_page(0, 5)
    logits = pipeline.step(batch_of((tokens[40:], 40, [5])))
    assert not pipeline.ring.waiting
    with opened(graph) as whole:
        np.testing.assert_array_equal(logits, feed(whole, tokens)[40:])


def test_stages_with_different_windows_each_take_their_own_pools():
    blocks = Blocks()
    x = blocks.embed(32)
    for window in (70, 0, 9, 9):
        x += blocks.attention(blocks.norm(x), 4, 2, window=window)
    graph = ending_in(x)
    options = {"context": 2048, "max_model_len": 2048, "chunk": CHUNK, "max_sequences": 1}
    tokens, graphs = list(range(30)) * 40, cut_graph(graph, [1, 1])
    with opened(graphs[0], **options) as first, opened(graphs[1], **options) as last:
        assert [[pool.window for pool in stage.pools] for stage in (first, last)] == [
            [0, 70],
            [0, 9],
        ]
        stages = [
            SIZES | {"context": 2048, "pools": s.pools, "description": ""} for s in (first, last)
        ]
        backend = PipelineBackend(OneRankRing(first, stages), last, stages)
        with closing(Engine(backend)) as piped, opened(graph, **options) as whole:
            alone = Engine(whole)
            for prompt in (tokens, [*tokens[:1190], 31]):  # the second copies a page in each pool
                ours, theirs = (complete(e, prompt, 1, top_logprobs=5)[1] for e in (piped, alone))
                assert ours.tokens == theirs.tokens
    assert ours.cached_tokens == 1190


def test_a_failure_under_way_fails_one_later_step(pipeline):
    good = batch_of(([1, 2], 0, [0]))
    expected = pipeline.step(good)
    pipeline.step(replace(batch_of(([10**6] * CHUNK, 0, [1])), outputs=integers([])))
    with pytest.raises(ModelError, match="token id is out of range"):
        pipeline.step(batch_of(([3], 0, [0])))
    np.testing.assert_array_equal(pipeline.step(good), expected)


@pytest.mark.parametrize("outputs", [[-1], [CHUNK], [1, 0]])
def test_outputs_that_no_piece_would_bring_back(pipeline, outputs):
    with pytest.raises(ValueError, match="out of range or of order"):
        pipeline.step(replace(batch_of((range(CHUNK), 0, [0])), outputs=integers(outputs)))


def test_stages_that_skip_rows_change_no_bit_after_a_hit():
    blocks, tokens = Blocks(), np.random.default_rng(0).integers(32, size=300).tolist()
    x = blocks.embed(32)
    for window in (0, 9, 20, 20):
        x += blocks.attention(blocks.norm(x), 4, 2, window=window)

    def answers(backend):
        engine = Engine(backend)
        return [complete(engine, tokens[:n], 1, top_logprobs=32)[1] for n in (250, 300, 200)]

    options = {"chunk": 64, "deterministic": True}
    first, last = cut_graph(trimmed(graph := ending_in(x)), [1, 1])
    with opened(first, **options) as first, opened(last, **options) as last:
        sizes = SIZES | {"chunk": 64, "piece": 24, "description": ""}
        stages = [sizes | {"pools": stage.pools} for stage in (first, last)]
        with closing(PipelineBackend(OneRankRing(first, stages), last, stages)) as backend:
            ours = answers(backend)
    with opened(graph, **options) as whole:
        assert [update.tokens for update in ours] == [update.tokens for update in answers(whole)]
    assert [update.cached_tokens for update in ours] == [0, 250, 128]


@contextmanager
def lacking_experts(graph, monkeypatch):
    never_idle(monkeypatch)
    hold_only(monkeypatch, 0)
    first, last = cut_graph(graph, [1, 1])
    with opened(first, experts_late=True) as first, opened(last, experts_late=True) as last:
        stages = [SIZES | {"description": ""}] * 2
        with closing(PipelineBackend(OneRankRing(first, stages), last, stages)) as pipeline:
            yield pipeline


@pytest.mark.parametrize("broken_layer", [0, 3])
def test_an_expert_that_a_rank_cannot_read_fails_only_its_sequence(broken_layer, monkeypatch):
    graph = graph_to((model := Picking(broken_layer)).logits)
    batch = batch_of(([0, 1, 2], 0, [0]), ([3, 4, 5], 0, [1]), ([0, 1], 0, [2]))
    with opened(graph) as whole:
        expected = whole.step(batch)
    model.bad_experts = {5}
    with lacking_experts(graph, monkeypatch) as pipeline:
        with pytest.raises(PartlyFailedError, match=r"rank .: Input/output") as raised:
            pipeline.step(batch)
        model.mend()
        np.testing.assert_array_equal(pipeline.step(batch), expected)
    assert list(raised.value.errors) == [1]
    np.testing.assert_array_equal(raised.value.results[[0, 1, 2, 6, 7]], expected[[0, 1, 2, 6, 7]])


@pytest.mark.parametrize(("part", "layer"), [("bad_experts", 3), ("bad_rows", 0)])
def test_a_read_that_fails_early_in_a_prompt_fails_only_that_request(part, layer, monkeypatch):
    graph = graph_to((model := Picking(layer)).logits)
    prompts = [0, 1] * 6 + [5] + [1] * 20, [2, 3, 4] * 12

    def scores(engine, job):
        return finish(engine, job)[1].tokens

    with opened(graph) as whole:
        engine = Engine(whole)
        expected = [scores(engine, submit(engine, p, 1, top_logprobs=6)) for p in prompts]
    setattr(model, part, {5})
    with lacking_experts(graph, monkeypatch) as pipeline:
        engine = Engine(pipeline)
        touched, spared = (submit(engine, p, 1, top_logprobs=6) for p in prompts)
        assert scores(engine, spared) == expected[1]
        with pytest.raises(ModelError, match="Input/output error"):
            finish(engine, touched)
        model.mend()
        assert scores(engine, submit(engine, prompts[0], 1, top_logprobs=6)) == expected[0]

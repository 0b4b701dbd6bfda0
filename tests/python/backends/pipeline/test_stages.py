"""Stages and pieces, chained in one process."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from runtime import ModelError, _native
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pieces import in_pieces
from runtime.backends.common.store import WeightStore
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.gpu.backend import HybridBackend
from runtime.backends.gpu.device import Device
from runtime.backends.gpu.plan import HybridPlan
from runtime.conversion import quantized
from runtime.families import build_graph
from runtime.graph.passes.stages import RESIDUAL, cut_graph, outline
from runtime.locate import open_checkpoint
from support.backend_runs import batch_of, feed, integers, opened
from support.gguf_files import small_llama
from support.logits import row_errors
from support.tiny_adapters import adapted, tiny_adapter
from support.tiny_models import tiny_model
from support.tiny_variants import VARIANTS


class Chain(ExitStack):
    def __init__(self, stages):
        super().__init__()
        self.stages = [self.enter_context(stage) for stage in stages]
        self.pools = self.stages[0].pools

    def step(self, batch):
        for stage in self.stages:
            result = stage.step(batch)
            batch = replace(batch, inputs={RESIDUAL: result})
        return result


def chained(graph, count, **options):
    return Chain(opened(stage, **options) for stage in cut_graph(graph, [1] * count))


# Layers that share a cache or the per-layer embeddings stay on one host.
@pytest.mark.parametrize(
    "name", [name for name in VARIANTS if name not in ("gemma4-shared", "mistral-large4")]
)
def test_stages_give_the_whole_models_logits(name):
    model = tiny_model(name)
    graph = adapted(model.folder)
    with opened(graph, tensor_parallel=2) as whole, chained(graph, 3, tensor_parallel=2) as chain:
        np.testing.assert_array_equal(*(feed(b, model.tokens, [68, 69]) for b in (chain, whole)))


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("name", ["granitemoe-shared", "v3", "gpt-oss", "qwen3next"])
def test_hybrid_stages_with_an_adapter_match_peft(name, count):
    adapter = tiny_adapter(name)
    with chained(
        adapted(tiny_model(name).folder, adapter.folder), count, device="hybrid-cpu"
    ) as chain:
        assert row_errors(feed(chain, adapter.tokens, [67, 68, 69]), adapter.logits).max() < 0.01


def test_hybrid_stages_in_one_process_share_a_pool(monkeypatch):
    model, options = tiny_model("v3"), BackendOptions(threads=2, context=128)
    plans = [
        HybridPlan(stage, Device().card(), options, resident_share=0)
        for stage in cut_graph(adapted(model.folder), [1, 1])
    ]
    store = WeightStore(plans[0].host.machine, plans[0].host.teams)
    monkeypatch.setattr(_native, "Pool", lambda *_, **__: pytest.fail("a second pool"))
    with Chain([closing(HybridBackend(plan, Device(), store=store)) for plan in plans]) as chain:
        assert row_errors(feed(chain, model.tokens, [68, 69]), model.logits).max() < 0.01


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu"])
def test_a_later_stage_needs_its_input_for_every_row(device):
    batch, row = batch_of(([1, 2], 0, [0])), np.zeros((1, 128), np.float32)
    with opened(cut_graph(adapted(tiny_model("llama").folder), [1, 1])[1], device) as stage:
        for bad in (batch, replace(batch, inputs={RESIDUAL: row})):
            with pytest.raises(ValueError, match="needs 2 rows of residual, 128 wide"):
                stage.step(bad)


@pytest.mark.parametrize("most_rows", [1, 7, 40])
@pytest.mark.parametrize("states", [None, integers([[0, 3], [1, 1], [0, 2]])])
def test_pieces_give_the_batchs_logits(most_rows, states):
    graph = adapted(tiny_model("qwen3next").folder, tiny_adapter("qwen3next").folder)
    batch = replace(
        batch_of((range(30), 0, [0, 1]), ([4], 0, [2, 3]), (range(70), 0, [4, 5])),
        outputs=integers([3, 29, 30, 99, 100]),
        states=states,
        adapters=integers([0, -1, 0]),
        embedded=integers(range(31, 81)),
        embeddings=np.random.default_rng(0).standard_normal((50, 128), np.float32),
    )
    pieces = list(in_pieces(batch, most_rows))
    assert max(len(piece.tokens) for piece in pieces) <= most_rows
    with opened(graph) as backend:
        joined = np.vstack([backend.step(piece) for piece in pieces])
        np.testing.assert_array_equal(joined, backend.step(batch))


@pytest.mark.parametrize("most_rows", [5, 6, 9])
def test_pieces_keep_a_draft_whole(most_rows):
    drafts = batch_of(([1, 2, 0, 0, 0, 0], 0, [0]), ([3, 4, 5, 6, 0, 0], 0, [1]))
    after = batch_of(([8], 2, [0]), ([9], 4, [1]))
    with opened(adapted(tiny_model("qwen3next").folder)) as backend:
        backend.step(batch_of(([1, 2], 0, [0]), ([3, 4, 5, 6], 0, [1])))
        expected = backend.step(after)
        for piece in in_pieces(replace(drafts, drafted=integers([5, 4])), most_rows):
            assert len(piece.tokens) <= most_rows
            backend.step(piece)
        np.testing.assert_array_equal(backend.step(after), expected)


@pytest.fixture(scope="module")
def deep_graph(tmp_path_factory):
    contents = small_llama().update({"block_count": 40})
    layer = {name: values for name, values in contents.tensors.items() if name.startswith("blk.")}
    for index in range(40):
        contents.tensors |= {name.replace("0", str(index)): v for name, v in layer.items()}
    return build_graph(open_checkpoint(contents.write(tmp_path_factory.mktemp("deep") / "m.gguf")))


@pytest.mark.parametrize("memories", [[1, 1], [1, 1, 1], [1, 3], [5, 1, 2]])
def test_each_stage_holds_its_share_of_weights_and_cache(deep_graph, memories):
    whole = MemoryPlan(deep_graph, BackendOptions()).total()
    parts = [
        MemoryPlan(stage, BackendOptions()).total() for stage in cut_graph(deep_graph, memories)
    ]
    shares = [memory / sum(memories) for memory in memories]
    assert [part.weights / whole.weights for part in parts] == pytest.approx(shares, abs=0.02)
    assert [part.cache / whole.cache for part in parts] == pytest.approx(shares, abs=0.03)


def test_every_stage_gets_a_branch_or_the_ranks_are_too_many():
    graph = adapted(tiny_model("llama").folder)
    assert all(stage.weights for stage in cut_graph(graph, [1, 1, 10**6, 1, 1, 1]))
    with pytest.raises(ModelError, match="room for 6 ranks, not 7"):
        cut_graph(graph, [1] * 7)


def test_the_outline_tells_models_apart():
    folder = tiny_model("llama").folder
    graphs = [adapted(folder), adapted(folder, tiny_adapter("llama").folder)]
    graphs.append(build_graph(quantized(open_checkpoint(folder), "q8_0")))
    graphs += [adapted(tiny_model(name).folder) for name in ("mistral", "granite")]
    assert len(set(map(outline, graphs))) == len(graphs)
    assert outline(adapted(folder)) == outline(graphs[0])

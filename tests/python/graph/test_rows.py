"""The pass that computes only the rows that are read, against the same graph without it."""

import random
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from runtime.backends.common.pieces import in_pieces
from runtime.engine import Engine
from runtime.engine.batching import SequenceChunk, build_batch, in_chunks
from runtime.engine.cache.disk import DiskCache
from runtime.families import build_graph
from runtime.graph import ops
from runtime.graph.batch import NO_ADAPTER
from runtime.graph.graph import EVERY_ROW
from runtime.graph.passes.lora import LowRank, Updates, with_lora
from runtime.graph.passes.rows import op_lookbacks, trimmed, window_lookbacks
from runtime.graph.passes.seeds import SEED, HeadGraphs, with_seed
from runtime.graph.passes.stages import RESIDUAL, cut_graph
from runtime.loader import Loader
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from support.backend_runs import BYTE_NOISE, opened, worst_error
from support.engine_jobs import finish, submit
from support.hybrid import hybrid, tiny_graph
from support.machine_tree import write_machine
from support.random_graphs import Blocks, ending_in, graph_to
from support.tiny_deepseek41 import write_folder
from support.tiny_models import tiny_model

TOKENS = np.random.default_rng(0).integers(6, 32, size=400).tolist()


@cache
def layers(*windows):
    blocks = Blocks()
    x = blocks.embed(32)
    for window in windows:
        x += blocks.attention(blocks.norm(x), 4, 2, value=64, window=window)
        x += blocks.experts(blocks.norm(x), 64)
    return ending_in(x)


@cache
def _folder():
    return TemporaryDirectory()


@cache
def v41():
    return build_graph(open_checkpoint(write_folder(Path(_folder().name) / "m")))


GRAPHS = {
    "V4.1": v41,
    "windows above": lambda: layers(9, 0, 70, 9, 9),
    "windows alone": lambda: layers(5, 40),
    "shared caches": lambda: tiny_graph("gemma4-shared"),
}


def lookbacks_of(graph, kind):
    found = op_lookbacks(trimmed(graph))
    return [found[op] for op in graph.ops if isinstance(op, kind)]


def test_each_window_adds_its_length_less_one():
    graph = layers(9, 0, 70, 9, 9)
    assert lookbacks_of(graph, ops.Attend) == [EVERY_ROW, 85, 16, 8, 0]
    assert lookbacks_of(graph, ops.Cache) == [EVERY_ROW, EVERY_ROW, 85, 16, 8]
    assert window_lookbacks(trimmed(graph)) == {9: 16, 70: 85}


def test_layers_that_share_caches_need_no_early_row():
    graph = GRAPHS["shared caches"]()
    assert set(lookbacks_of(graph, ops.Cache)) == {EVERY_ROW}
    assert lookbacks_of(graph, ops.Attend).count(0) > 1


def test_the_upper_half_of_v4_1_needs_a_window_more_with_each_layer():
    assert lookbacks_of(v41(), ops.Attend) == [*[EVERY_ROW] * 4, 21, 14, 7, 0]


def test_a_last_layer_alone_is_not_spared():
    assert trimmed(graph := layers(9, 0)) is graph


@pytest.mark.parametrize(("window", "lookback"), [(9, 8 + 9), (0, EVERY_ROW)])
def test_a_draft_head_gets_the_seeds_that_it_sees(window, lookback):
    blocks = Blocks()
    model = with_seed(layers(0, 9, 9), lambda graph: graph.outputs["logits"].x)
    head = ending_in(blocks.attention(ops.Input(SEED, 32), 4, 2, window=window))
    graph = trimmed(model, HeadGraphs(model, head).lookbacks)
    caches = [n for op, n in op_lookbacks(graph).items() if isinstance(op, ops.Cache)]
    assert caches[0] == lookback


def last_logits(backend, length=300):
    chunk = SequenceChunk(TOKENS[:length], 0, np.arange(8, dtype=np.int32), 1)
    for batch in in_chunks(chunk, backend.chunk):
        logits = backend.step(batch)
    return logits


def written_pages(backend):
    pages = np.empty((6, backend.page_bytes[1]), np.uint8)
    for number, page in enumerate(pages):
        backend.read_page(number, page, 1)
    return pages.any(axis=1).tolist()


def test_skipped_rows_are_not_cached():
    for graph, first in ((layers(0, 40, 40), 0), (trimmed(layers(0, 40, 40)), 4)):
        with opened(graph, chunk=128) as backend:
            last_logits(backend, 360)
            assert written_pages(backend) == [page >= first for page in range(6)]


@pytest.mark.parametrize(
    ("name", "lookback"),
    [*(("windows above", n) for n in (8, 16, 85)), *(("V4.1", n) for n in (7, 14, 21, 28))],
)
def test_one_row_fewer_in_any_tier_changes_the_bits(name, lookback):
    """Of some prompt: after several layers, a 16-bit cache may round one row's part away."""

    def logits(graph, short=None):
        with opened(graph, deterministic=True) as backend:
            backend._tiers = [n - (n == short) for n in backend._tiers]
            return [last_logits(backend, lookback + more).tobytes() for more in range(2, 10)]

    graph = GRAPHS[name]()
    assert logits(graph) == logits(trimmed(graph)) != logits(trimmed(graph), lookback)


def replies(graph, seed, folder, **options):
    """To rounds of requests that run together and part from earlier ones, with a restart."""
    draw, texts, results, cached = random.Random(seed), [TOKENS], [], 0
    options |= {"context": 1024, "chunk": draw.choice([7, 64, 200]), "deterministic": True}
    for _ in range(2):
        with (
            opened(graph, **options) as backend,
            closing(Engine(backend, disk=DiskCache(backend, "", folder, 1 << 30))) as engine,
        ):
            for _ in range(2):
                starts = [text[: draw.randint(1, 350)] for text in draw.choices(texts, k=4)]
                prompts = [x + TOKENS[: draw.choice([0, 1, 5, 90])] for x in starts]
                jobs = [submit(engine, prompt, 3, top_logprobs=32) for prompt in prompts]
                for job in jobs:
                    tokens = []
                    while not (update := engine.read(job)).finish_reason:
                        tokens += update.tokens
                    results.append(tokens + update.tokens)
                    cached += update.cached_tokens
                texts += prompts
    assert cached > 500
    return results


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", GRAPHS)
def test_no_bit_of_a_reply_changes_cold_or_after_any_hit(name, seed, tmp_path):
    graph, options = GRAPHS[name](), {}
    if seed == 2:
        machine = read_machine(write_machine(tmp_path / "machine", (1, 1)))
        options = {"machine": machine, "threads": 2, "tensor_parallel": 2}
    ours = replies(trimmed(graph), seed, tmp_path / "on", **options)
    assert ours == replies(graph, seed, tmp_path / "off", **options)


def mixed_batch():
    """A decode, a prompt's early chunk and another's last."""
    pages = np.arange(12, dtype=np.int32).reshape(3, 4)
    chunks = zip((1, 60, 150), pages, (1, 0, 2), (0, 300, 148), strict=True)
    return build_batch([SequenceChunk(TOKENS[:n], 0, p, k, first_read=r) for n, p, k, r in chunks])


def test_embeddings_and_per_token_outputs_keep_their_rows():
    logits = layers(0, 9, 9).outputs["logits"]
    graph, rows = graph_to(logits, state=logits.x.x), np.int32([3, 70, 200, 205, 210])
    given = np.random.default_rng(0).standard_normal((len(rows), 32), np.float32)
    batch, results = replace(mixed_batch(), embedded=rows, embeddings=given), []
    for each in (graph, trimmed(graph, {"state": 4})):
        with opened(each, deterministic=True, context=1024) as backend:
            results.append((backend.step(batch), backend.output("state", batch)))
    (theirs, whole), (ours, kept) = results
    whole[1:-6] = 0
    assert (ours == theirs).all() and (kept == whole).all()


def test_each_sequence_keeps_its_adapter():
    blocks, plain = Blocks(), layers(0, 9, 9)
    shapes = {op.weight: op.weight.shape for op in plain.ops if isinstance(op, ops.Linear)}
    factors = {
        weight: LowRank(blocks.matrix(2, 4, columns), blocks.matrix(2, rows, 4))
        for weight, (rows, columns) in shapes.items()
    }
    graph = with_lora(plain, Updates(factors))
    batch, results = replace(mixed_batch(), adapters=np.int32([0, NO_ADAPTER, 1])), []
    for each in (graph, trimmed(graph)):
        with opened(each, deterministic=True, context=1024) as backend:
            results.append(backend.step(batch))
    assert results[0].tobytes() == results[1].tobytes()


def test_stages_hand_on_only_the_rows_that_later_ones_read():
    graph, batch = layers(9, 0, 70, 9, 9), mixed_batch()
    with opened(graph, deterministic=True, context=1024) as backend:
        expected = backend.step(batch)
    stages, pieces = cut_graph(trimmed(graph), [1, 1, 1]), list(in_pieces(batch, 80))
    assert stages[1].lookbacks[RESIDUAL] < 100
    for stage in stages:
        with opened(stage, deterministic=True, context=1024) as backend:
            pieces = [replace(x, inputs={RESIDUAL: backend.step(x)}) for x in pieces]
    assert (np.vstack([piece.inputs[RESIDUAL] for piece in pieces]) == expected).all()


@pytest.mark.parametrize("device", ["hybrid-cpu", "triton"])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_hybrid_path_gives_the_same_logits(name, device):
    graph, results = GRAPHS[name](), []
    for each in (graph, trimmed(graph)):
        with hybrid(each, device, context=1024, chunk=256, threads=1, streamed=0) as backend:
            results.append(np.vstack([backend.step(mixed_batch()), last_logits(backend, 400)]))
    assert worst_error(*results) < BYTE_NOISE


@pytest.mark.parametrize("device", ["hybrid-cpu", "triton"])
def test_the_hybrid_path_streams_and_computes_only_what_is_read(device):
    graph, results = layers(0, 40, 40), []
    for each in (graph, trimmed(graph)):
        with hybrid(each, device, threads=1, streamed=1) as backend:
            results.append(last_logits(backend, 360))
            written = written_pages(backend)
    assert worst_error(*results) < BYTE_NOISE
    assert written[2:] == [False, False, True, True]  # the warm-up fills the first two


def test_a_row_before_the_first_read_position_has_no_logits():
    refusal = pytest.raises(ValueError, match="before the first read")
    with opened(trimmed(layers(5, 40)), context=1024) as backend, refusal:
        backend.step(replace(mixed_batch(), outputs=np.int32([30])))


@pytest.mark.parametrize("all_rows", [False, True])
def test_a_loaded_model_skips_rows_unless_told_not_to(all_rows):
    loader = Loader(model=tiny_model("gemma4-shared").folder, device="cpu", all_rows=all_rows)
    with closing(replace(loader, threads=1, context=256).responder().engine) as engine:
        assert engine.backend.plan.spec.tiers() == ([] if all_rows else [0])
        assert len(finish(engine, submit(engine, TOKENS[:99], 2))[0]) == 2

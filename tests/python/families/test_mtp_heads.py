"""MTP heads against transformers, from the forms in which they are published."""

from dataclasses import replace

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.head import CpuHead, HeadPlan
from runtime.conversion import quantized
from runtime.conversion.save import save_gguf
from runtime.engine.batching import SequenceChunk, build_batch
from runtime.families import build_graph
from runtime.graph.passes.seeds import SEED
from runtime.graph.reference import Reference
from runtime.locate import open_checkpoint
from runtime.mtp import HeadChoice, with_head_kept
from support.logits import row_errors
from support.tiny_heads import tiny_head

HEADS = [
    "v3",
    "v3.2",
    "v4",
    "glm4moe",
    "glm-5",
    "qwen3next",
    "qwen3.5",
    "mimo2-unusual",
    "step3.7-unusual",
]
OPTIONS = BackendOptions(device="cpu", context=128, chunk=128, threads=1)


def graphs_of(path, apart=None):
    model = open_checkpoint(path)
    choice = HeadChoice(OPTIONS, forced=True, file=apart and open_checkpoint(apart))
    return choice.wire(model, build_graph(model)).graphs


def assert_matches(graphs, tiny):
    seeds = Reference(tiny.tokens).outputs(graphs.model)[SEED]
    assert row_errors(seeds, tiny.seeds).max() < 1e-4
    logits = Reference(tiny.tokens[1:], inputs={SEED: seeds[:-1]}).outputs(graphs.head)["logits"]
    assert row_errors(logits, tiny.logits).max() < 1e-4


@pytest.mark.parametrize("name", HEADS)
def test_from_the_publisher_s_folder_and_converted(name, tmp_path):
    tiny = tiny_head(name)
    assert_matches(graphs_of(tiny.folder), tiny)
    model = open_checkpoint(tiny.folder)
    files = with_head_kept(model, build_graph(model), tmp_path / "m.gguf")
    for checkpoint, path in files:
        save_gguf(quantized(checkpoint, "f32"), path)
    assert len(files) == 1 + (name == "v4")
    assert_matches(graphs_of(*(path for _, path in files)), tiny)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", HEADS)
def test_on_the_cpu_after_keys_that_were_only_stored(name, shards):
    tiny, options = tiny_head(name), replace(OPTIONS, tensor_parallel=shards)
    graphs, pages = graphs_of(tiny.folder), np.arange(2, dtype=np.int32)
    model = CpuBackend(graphs.model, options)
    head = CpuHead(plan := HeadPlan(graphs.head, options, model.plan), model)
    borrowed = {part.weight for part in plan.spec.slices if part in model.matrices}
    assert sum(weight.rows == model.vocab_size for weight in borrowed) == len(borrowed) > 0

    model.step(batch := build_batch([SequenceChunk(tiny.tokens, 0, pages, 1)]))
    seeds = model.output(SEED, batch)
    assert row_errors(seeds, tiny.seeds).max() < 0.01

    def rows(start, stop):
        chunk = SequenceChunk(tiny.tokens[1:][start:stop], start, pages, stop - start)
        return replace(build_batch([chunk]), inputs={SEED: tiny.seeds[start:stop]})

    head.store(rows(0, 50))
    errors = row_errors(head.logits(rows(50, 69)), tiny.logits[50:])
    assert np.quantile(errors, 0.8) < 0.01  # the text avoids near ties only in the model's routers

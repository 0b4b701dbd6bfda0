"""MTP heads against transformers or llama.cpp, from the forms in which they are published."""

from dataclasses import replace

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.head import CpuHead, HeadPlan
from runtime.engine.batching import SequenceChunk, build_batch
from runtime.families import build_graph
from runtime.graph.passes.seeds import SEED
from runtime.graph.reference import Reference
from runtime.locate import open_checkpoint
from runtime.mtp import HeadChoice
from support.llama_cpp_heads import NAMES, STORED, STORED_ROWS, TOKENS, converted, folder_with_head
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
    files = converted(tiny.folder, tmp_path / "m.gguf")
    assert len(files) == 1 + (name == "v4")
    assert_matches(graphs_of(*files), tiny)


@pytest.mark.parametrize("name", NAMES)
def test_against_llama_cpp(name, tmp_path):
    folder, expected = folder_with_head(name), np.load(STORED)[name]
    for graphs in (graphs_of(folder), graphs_of(*converted(folder, tmp_path / "m.gguf"))):
        seeds = Reference(TOKENS).outputs(graphs.model)[SEED]
        outputs = Reference(TOKENS[1:], inputs={SEED: seeds[:-1]}).outputs(graphs.head)
        logits = outputs["logits"]
        if name.startswith("nemotron"):  # llama.cpp centres the last norm, unlike vLLM
            gains = graphs.head.outputs[SEED].weight.floats()
            plain = outputs[SEED] / gains
            centred = (plain - plain.mean(1, keepdims=True)) / plain.std(1, keepdims=True)
            logits = centred * gains @ graphs.head.outputs["logits"].weight.floats().T
        assert row_errors(logits[STORED_ROWS], expected).max() < 1e-4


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

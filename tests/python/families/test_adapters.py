"""LoRA against PEFT, on both back ends."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.conversion import quantized, save_gguf
from runtime.graph import ops
from runtime.graph.batch import NO_ADAPTER
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from support.backend_runs import batch_of, feed, integers, opened
from support.logits import row_errors
from support.machine_tree import write_machine
from support.tiny_adapters import adapted, tiny_adapter
from support.tiny_models import TOKENS, tiny_model

DEVICES = ["cpu", "hybrid-cpu"]
INTO_DECODE = range(TOKENS - 4, TOKENS)


def assert_matches(graph, adapter, **options):
    with opened(graph, **options) as backend:
        assert row_errors(feed(backend, adapter.tokens, INTO_DECODE), adapter.logits).max() < 0.01


@pytest.mark.parametrize(("device", "shards"), [("cpu", 1), ("cpu", 3), ("hybrid-cpu", 2)])
@pytest.mark.parametrize(
    "name", ["llama", "awkward", "granitemoe-shared", "v3", "gpt-oss", "qwen3next", "qwen3.5"]
)
def test_every_weight_matches_peft(name, device, shards):
    adapter = tiny_adapter(name)
    graph = adapted(tiny_model(name).folder, adapter.folder)
    assert_matches(graph, adapter, device=device, tensor_parallel=shards, threads=shards)


def test_the_adapters_matter():
    for kind in ("whole", "attention"):
        adapter = tiny_adapter("llama", kind)
        with opened(adapted(tiny_model("llama").folder)) as backend:
            assert row_errors(feed(backend, adapter.tokens), adapter.logits).min() > 0.1


def test_a_peft_folder_beside_a_quantized_gguf(tmp_path):
    adapter = tiny_adapter("llama")
    save_gguf(quantized(open_checkpoint(tiny_model("llama").folder), "q8_0"), tmp_path / "m.gguf")
    graph = adapted(tmp_path / "m.gguf", adapter.folder)
    bases = [op.base for op in graph.ops if isinstance(op, ops.AdapterLinear)]
    assert {base.weight.type for base in bases if isinstance(base, ops.Linear)} == {"Q8_0"}
    with opened(graph, tensor_parallel=2) as backend:
        assert np.median(row_errors(feed(backend, adapter.tokens), adapter.logits)) < 0.06


def test_llama_cpps_gguf_of_the_adapter(llama_cpp_dir, tmp_path):
    model, adapter = tiny_model("llama"), tiny_adapter("llama")
    script = llama_cpp_dir / "convert_lora_to_gguf.py"
    flags = [adapter.folder, "--base", model.folder, "--outfile", tmp_path / "a.gguf"]
    result = subprocess.run([sys.executable, "-B", script, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert_matches(adapted(model.folder, tmp_path / "a.gguf"), adapter)


@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_batch_equals_separate_runs(device):
    model, adapters = (
        tiny_model("llama"),
        [tiny_adapter("llama", k) for k in ("whole", "attention")],
    )
    cases = [(1, adapters[1]), (NO_ADAPTER, model), (0, adapters[0])]

    def step(backend, start, stop):
        chunks = [
            (c.tokens[start:stop], start, [2 * i, 2 * i + 1]) for i, (_, c) in enumerate(cases)
        ]
        batch = replace(batch_of(*chunks), adapters=integers([index for index, _ in cases]))
        return backend.step(batch).reshape(len(cases), stop - start, -1)

    graph = adapted(model.folder, *(adapter.folder for adapter in adapters))
    with opened(graph, device, tensor_parallel=2) as backend:
        edges = [0, *INTO_DECODE, TOKENS]
        mixed = np.hstack([step(backend, *edges[i : i + 2]) for i in range(len(edges) - 1)])
    for logits, (index, case) in zip(mixed, cases, strict=True):
        assert row_errors(logits, case.logits).max() < 0.01
        alone = adapted(model.folder, *[case.folder] * (index != NO_ADAPTER))
        with opened(alone, device, tensor_parallel=2) as backend:
            separate = feed(backend, case.tokens, INTO_DECODE)
        if device == "cpu":
            np.testing.assert_array_equal(logits, separate)
        else:  # torch's sums depend on the number of rows, and halves round them
            assert row_errors(logits, separate).max() < 0.005


def test_teams_on_several_nodes_each_pick_their_rows(tmp_path):
    adapter = tiny_adapter("llama")
    graph = adapted(tiny_model("llama").folder, adapter.folder)
    with closing(
        CpuBackend(
            graph,
            BackendOptions(context=128, machine=read_machine(write_machine(tmp_path, [1, 1]))),
        )
    ) as backend:
        assert len(backend.plan.teams) == 2
        assert row_errors(feed(backend, adapter.tokens, [9]), adapter.logits).max() < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("index", [-2, 1])
def test_an_adapter_that_is_not_there_is_refused(device, index):
    graph = adapted(tiny_model("llama").folder, tiny_adapter("llama").folder)
    with opened(graph, device) as backend, pytest.raises(ValueError, match="adapter is out of"):
        backend.step(replace(batch_of(([1, 2], 0, [0])), adapters=integers([index])))

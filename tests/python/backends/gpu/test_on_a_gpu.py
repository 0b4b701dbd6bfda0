"""What only a real GPU can show, on quantized layers of real models' shapes."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from runtime.backends.common.options import BackendOptions
from runtime.backends.gpu.backend import HybridBackend
from runtime.backends.gpu.plan import HybridPlan
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.graph import ops
from runtime.graph.reference import Reference
from runtime.locate import open_checkpoint
from support import backend_runs
from support.hybrid import hybrid, logits_of, open_device, step
from support.logits import row_errors
from support.random_graphs import Blocks, ending_in
from support.synthetic import write_synthetic

TOKENS = np.random.default_rng(0).integers(2048, size=300).tolist()
SIZES = {"layers": 3, "experts": 16, "vocab": 2048, "dense_ff": 2048}


@pytest.fixture(scope="module", params=["qwen3-moe", "v2-lite"])
def model(request, tmp_path_factory):
    open_device("cuda").close()
    return write_synthetic(tmp_path_factory.mktemp("gpu") / "model.gguf", request.param, **SIZES)


def clearly_routed(graph):
    """The rows whose every last choice, in float32, leads the next by more than rounding moves."""
    top_k = {op.route.logits: op.route.top_k for op in graph.ops if isinstance(op, ops.Experts)}
    is_clear = np.ones(len(TOKENS), bool)
    for op, logits in Reference(TOKENS, np.float32).values(graph):
        if k := top_k.get(op):
            ranked = np.sort(logits)
            is_clear &= (
                ranked[:, -k] - ranked[:, -k - 1] > 2 * backend_runs.BYTE_NOISE * logits.std()
            )
    assert is_clear.sum() > 40
    return is_clear


def test_every_placement_matches_the_cpu_back_end(model):
    graph = build_graph(open_checkpoint(model))
    expected = backend_runs.logits_of(graph, TOKENS, threads=2, deterministic=True)
    is_clear = clearly_routed(graph)
    for resident, streamed in [(0, 0), (0, 1), (0.5, 0.5), (1, None)]:
        with hybrid(graph, "cuda", resident_share=resident, streamed=streamed, chunk=512) as gpu:
            parts = [logits_of(gpu, TOKENS[:280], 280), logits_of(gpu, TOKENS[280:], 1, past=280)]
        # The CPU rounds activations to eight bits, which also flips a few close routing choices.
        errors = row_errors(np.vstack(parts), expected)
        assert max(map(np.median, np.split(errors, [280]))) < backend_runs.BYTE_NOISE
        assert errors.max() < 8 * backend_runs.BYTE_NOISE
        assert errors[is_clear].max() < 2 * backend_runs.BYTE_NOISE
        assert np.mean(errors < 2 * backend_runs.BYTE_NOISE) > 0.9


@pytest.mark.parametrize("shape", ["gemma4", "mimo2", "nemotron3", "mistral4", "step3.5"])
def test_full_size_heads_of_each_kind(shape, tmp_path):
    open_device("cuda").close()
    path = write_synthetic(tmp_path / "m.gguf", shape, "q8_0", **SIZES, expert_ff=256)
    graph = build_graph(open_checkpoint(path))
    expected = backend_runs.logits_of(graph, TOKENS, threads=2)
    with hybrid(graph, "cuda", resident_share=0.5, streamed=0.5, chunk=512) as gpu:
        parts = [logits_of(gpu, TOKENS[:280], 280), logits_of(gpu, TOKENS[280:], 1, past=280)]
    for errors in np.split(row_errors(np.vstack(parts), expected), [280]):
        assert np.median(errors) < backend_runs.BYTE_NOISE


def test_two_thousand_steps_leak_nothing(model):
    def in_use():
        return torch.cuda.memory_reserved(), torch.cuda.memory_allocated()

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    graph = build_graph(open_checkpoint(model))
    with hybrid(graph, "cuda", resident_share=0.25, context=2560) as backend:
        for past, token in enumerate(np.resize(TOKENS, 2500).tolist()):
            if past == 500:
                on_gpu, on_host = in_use(), resident_bytes()
            assert np.isfinite(step(backend, ([token], past, range(40)))).all()
        assert in_use() == on_gpu
        assert resident_bytes() - on_host < 2 << 20


def test_a_recording_of_thousands_of_kernels_does_not_block():
    blocks = Blocks()
    x = blocks.embed(64)
    for _ in range(200):
        x += blocks.attention(blocks.norm(x), 2, 1) * 0.1
        x += blocks.experts(blocks.norm(x), 32) * 0.1
    with hybrid(ending_in(x), "cuda", resident_share=0.5, chunk=8) as backend:
        assert np.isfinite(logits_of(backend, [1, 2, 3], 1)).all()
        assert all(bucket.replay for bucket in backend._buckets.values())


def test_running_out_of_memory_is_a_clear_error():
    device = open_device("cuda")
    graph = ending_in(Blocks().attention(Blocks().embed(64), 64, 64, key=128, value=128))
    plan = HybridPlan(
        graph, replace(device.card(), free=1 << 50), BackendOptions(context=1 << 26)
    )  # 2 TiB
    with pytest.raises(ModelError, match="the GPU ran out of memory"):
        HybridBackend(plan, device)


_FILL_AND_MEASURE = """
import os, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from runtime import LLM, Sampling
with LLM(sys.argv[1], gpu_memory=0.95, context=4096, threads=2) as llm:
    prompts = [[token] * 2000 for token in (3, 4)] + [[token] * 9 for token in range(5, 19)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda prompt: llm.generate(prompt, Sampling(max_tokens=24)), prompts))
    plan = llm._responder.engine.backend.plan
    assert 0 < sum(plan.resident) < sum(plan.counts), plan.lines()
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(query, text=True).splitlines()
    print(dict(line.split(", ") for line in lines).get(str(os.getpid()), ""))
"""


def test_the_peak_stays_within_gpu_memory(model):
    """By the driver's count. Nothing is given back before `close`, so the end is the peak."""
    command = [sys.executable, "-c", _FILL_AND_MEASURE, model]
    mebibytes = subprocess.check_output(command, text=True).strip()
    if not mebibytes.isdigit():
        pytest.skip("the driver does not give this process's memory, as in some containers")
    assert 300 < int(mebibytes) <= 0.95 * 1024

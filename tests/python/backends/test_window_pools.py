"""A window's small pool, against one with a page for every token."""

from contextlib import closing

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.gpu.plan import Card, HybridPlan
from runtime.engine import Engine
from runtime.engine.cache.disk import DiskCache
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from support.backend_runs import opened
from support.engine_jobs import complete, finish, submit
from support.hybrid import hybrid
from support.machine_tree import GIB, write_machine
from support.random_graphs import Blocks, ending_in
from support.synthetic import write_header

TOKENS = np.random.default_rng(0).integers(32, size=1600).tolist()


def test_gpt_oss_plans_little_more_than_its_full_layers(tmp_path):
    graph = build_graph(open_checkpoint(write_header(tmp_path / "m.gguf", "gpt-oss", layers=24)))
    options = BackendOptions(
        context=131072, machine=read_machine(write_machine(tmp_path, free=[64]))
    )
    cpu, gpu = MemoryPlan(graph, options), HybridPlan(graph, Card("card", 24 * GIB, 0), options)
    per_token = sum(cache.bytes_per_token(cpu.cache_type) for cache in cpu.spec.caches)
    assert cpu.total().cache < 0.55 * 131072 * per_token
    assert gpu.usage["cache"] < 0.55 * 131072 * 24 * 8 * (64 + 64) * 2


def layers(*windows):
    blocks = Blocks()
    x = blocks.embed(32)
    for window in windows:
        x += blocks.attention(blocks.norm(x), 4, 2, value=64, window=window)
    return ending_in(x)


def scores(graph, device, sequences, folder):
    """Of a long text, of branches that run together, and of one more from the disk."""
    options = {"context": 2048, "max_model_len": 2048, "chunk": 64, "max_sequences": sequences}
    updates = []
    for prompts in ([TOKENS, *([*TOKENS[:1590], last] for last in range(3))], [TOKENS[:1599]]):
        run_on = opened(graph, **options) if device == "cpu" else hybrid(graph, device, **options)
        with (
            run_on as backend,
            closing(Engine(backend, disk=DiskCache(backend, "", folder, GIB))) as engine,
        ):
            updates.append(complete(engine, prompts[0], 1, top_logprobs=32)[1])
            jobs = [submit(engine, prompt, 3, top_logprobs=32) for prompt in prompts[1:]]
            updates += [finish(engine, job)[1] for job in jobs]
    assert [update.cached_tokens for update in updates] == [0, 1590, 1590, 1590, 1536]
    return backend.pools, [update.tokens[-1] for update in updates]


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu", "triton"])
@pytest.mark.parametrize("windows", [(100, 0, 9), (70,)], ids=str)
def test_reused_window_pages_change_no_bit(device, windows, tmp_path):
    graph = layers(*windows)
    pools, ours = scores(graph, device, 1, tmp_path / "small")
    whole_pools, theirs = scores(graph, device, 16, tmp_path / "whole")
    assert all(pool.pages < 20 for pool in pools[1:])
    assert {pool.pages for pool in whole_pools} == {32}
    assert ours == theirs

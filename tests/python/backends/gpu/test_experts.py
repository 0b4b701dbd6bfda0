"""Experts that move: into residence, out for a long step, and over the link for one token."""

import time
from unittest.mock import Mock

import numpy as np
import pytest

from runtime import LLM
from runtime.backends.common.late.guess import EarlyRouter
from runtime.backends.gpu.experts.policy import Policy, read_counts, write_counts
from runtime.backends.gpu.experts.streaming import Streamer
from support.hybrid import hybrid, logits_of, tiny_graph
from support.logits import row_errors
from support.tiny_models import tiny_model


@pytest.fixture(params=["hybrid-cpu", "cuda"])
def device(request):
    return request.param


def residents(backend):
    orders = backend.interpreter.experts.residency.order
    return [set(order[:n].tolist()) for order, n in zip(orders, backend.plan.resident, strict=True)]


def test_the_most_picked_experts_move_in_and_stay_across_a_restart(device, tmp_path):
    model, options = tiny_model("v3"), {"resident_share": 0.25, "counts_file": tmp_path / "a/b.npy"}
    with hybrid(tiny_graph("v3"), device, **options) as backend:
        logits_of(backend, [7] * 15, 15)
        picks = backend.interpreter.experts.residency.picks.cpu().numpy().copy()
        assert picks.sum(1).tolist() == [15 * 4] * 2
        logits_of(backend, [7] * 128, 128)
        favourites = [set(np.argsort(-layer)[:4].tolist()) for layer in picks]
        assert residents(backend) == favourites and {0, 1, 2, 3} not in favourites
    with hybrid(tiny_graph("v3"), device, streamed=0.6, **options) as backend:
        assert residents(backend) == favourites
        assert row_errors(logits_of(backend, model.tokens, 128), model.logits).max() < 0.01


@pytest.mark.parametrize("disk_cache", [0, 1])
def test_counts_are_kept_only_with_the_disk_cache(own_cache, disk_cache):
    folder, options = tiny_model("v3").folder, {"device": "hybrid-cpu", "context": 256}
    with LLM(folder, gpu_memory=1, **options) as llm:
        whole = llm._responder.engine.backend.plan.total / 2**30
    with LLM(folder, gpu_memory=0.97 * whole, disk_cache=disk_cache, **options) as llm:
        llm.logits([7] * 20)
    assert len(list(own_cache.glob("experts/*.npy"))) == disk_cache


def test_only_whole_counts_of_this_version_and_shape_are_read(tmp_path, caplog):
    path, counts = tmp_path / "counts.npy", np.arange(24.0).reshape(2, 3, 4)
    assert write_counts(path, counts) and (read_counts(path, counts.shape) == counts).all()
    assert not read_counts(path, (2, 3, 8)).any()
    whole, later = path.read_bytes(), np.load(path)
    for damaged in (b"", b"text", whole[:-8], whole[:-8] + b"\xff" * 8):
        path.write_bytes(damaged)
        assert not read_counts(path, counts.shape).any()
    later[0] += 1
    np.save(path, later)
    assert not read_counts(path, counts.shape).any()
    assert not write_counts(path / "below a file", counts) and "not kept" in caplog.text


def test_a_policy_follows_a_change_of_topic_and_ignores_even_routing():
    policy, random = Policy(), np.random.default_rng(0)
    is_resident, counts = np.arange(128)[None] < 32, np.zeros((2, 1, 128))
    for _ in range(200):
        counts = policy.faded(counts, random.binomial(16, 1 / 16, (1, 128)), 16)
        assert not policy.swaps(counts, is_resident)
    counts = policy.faded(counts, 16 * (np.arange(128)[None] == 99), 16)
    [(layer, leaving, coming)] = policy.swaps(counts, is_resident)
    assert (layer, coming) == (0, 99) and leaving < 32


@pytest.mark.parametrize(
    ("name", "resident", "shards"), [("v3", 0, 1), ("awkward", 0.3, 2), ("gpt-oss", 0, 1)]
)
def test_a_lone_token_has_some_absent_experts_fetched(device, name, resident, shards):
    model = tiny_model(name)
    with hybrid(tiny_graph(name), device, resident_share=resident, tensor_parallel=shards) as gpu:
        experts, top_k = gpu.interpreter.experts, gpu.plan.spec.experts[0].route.top_k
        experts.fetched = top_k
        gpu._buckets.clear()
        assert row_errors(logits_of(gpu, model.tokens[:3], 1), model.logits[:3]).max() < 0.01
        assert (experts.host.mailbox.routes[:top_k] == -1).all()
        experts.fetched = top_k // 2
        gpu._buckets.clear()
        assert row_errors(logits_of(gpu, model.tokens[:8], 1), model.logits[:8]).max() < 0.01
        assert resident or (experts.host.mailbox.routes[:top_k] == -1).sum() == top_k // 2


@pytest.mark.parametrize(("name", "resident"), [("v3", 0), ("v3", 0.25), ("gpt-oss", 0)])
def test_the_cpu_is_told_what_the_next_router_picks_from_this_layers_input(device, name, resident):
    with hybrid(tiny_graph(name), device, resident_share=resident) as backend:
        host, (first, second, *_) = backend.interpreter.experts.host, backend.plan.spec.experts
        router, seen = EarlyRouter(first.x, second.route, second.route.logits), []
        answer = host.answer

        def layer_by_layer(first, stop, rows):
            for layer in range(first, stop):
                while host.mailbox.posted[0] <= layer:
                    time.sleep(1e-3)
                seen.append(host.mailbox.inputs[None, : second.width].numpy().copy())
                answer(layer, layer + 1, rows)

        host.answer = layer_by_layer
        logits_of(backend, [7], 1)
        absent = [e for e in router.picks(seen[0]).tolist() if e not in residents(backend)[1]]
        assert (
            absent and [word - 1 for word in host.mailbox.guesses[1].tolist() if word > 0] == absent
        )
        logits_of(backend, [7] * 9, 9)
        assert not host.mailbox.guesses.any()


@pytest.mark.parametrize(("resident", "shards"), [(0, 1), (0.25, 2)])
def test_a_prompt_streams_the_most_picked_of_the_absent_experts(device, resident, shards):
    model, options = tiny_model("v3"), {"resident_share": resident, "tensor_parallel": shards}
    with hybrid(tiny_graph("v3"), device, streamed=0.5, **options) as backend:
        experts, picks = backend.interpreter.experts, []
        note_rows = experts.residency.note_rows
        experts.residency.note_rows = lambda rows: (
            picks.append(experts.residency.picks.cpu().numpy().copy()),
            note_rows(rows),
        )
        for _ in range(3):  # the first has no counts, and the last is replayed
            assert row_errors(logits_of(backend, model.tokens, 128), model.logits).max() < 0.01
        experts.residency.rank(by_use=True)
        orders = zip(experts.residency.order, backend.plan.resident, sum(picks), strict=True)
        for order, first, counts in orders:
            streamed, left = np.array_split(counts[order[first:]], 2)
            assert streamed.min() >= 0.9 * left.max() and streamed.sum() > left.sum()
        experts.streamed_share = 1
        assert row_errors(logits_of(backend, model.tokens, 128), model.logits).max() < 0.01
        assert (np.diff(experts.residency.order[0][backend.plan.resident[0] :]) > 0).all()


@pytest.mark.parametrize("failing", ["_serve", "kernel"])
def test_a_streamed_step_that_fails_leaves_nothing_waiting(device, failing, monkeypatch):
    model = tiny_model("v3")
    with hybrid(tiny_graph("v3"), device, streamed=0.5) as backend:
        host, kernels = backend.interpreter.experts.host, backend.device.kernels
        with monkeypatch.context() as patch, pytest.raises(OSError, match="broken"):
            target = (host, "_serve") if failing == "_serve" else (kernels, "collect")
            patch.setattr(*target, Mock(side_effect=OSError("broken")))
            logits_of(backend, model.tokens, 128)
        assert row_errors(logits_of(backend, model.tokens, 128), model.logits).max() < 0.01


def test_calibration_fetches_as_many_experts_as_are_fastest(monkeypatch):
    with hybrid(tiny_graph("v3"), "hybrid-cpu") as backend:
        experts, plan = backend.interpreter.experts, backend.plan
        monkeypatch.setattr(experts.host, "take_busy_seconds", lambda: 1.0)
        monkeypatch.setattr(Streamer, "link_rate", plan.host_bytes_per_token / 0.6)
        for seconds, best in [([1, 0.8, 0.6, 0.5], 3), ([1, 0.8, 0.9, 1], 1), ([1, 0.99, 1, 1], 0)]:
            experts._choose_fetched(lambda token, s=seconds: (1 + token) * s[experts.fetched])
            assert experts.fetched == best


@pytest.mark.parametrize(("resident", "chunk"), [(0, None), (0.5, None), (0.5, 128)])
def test_a_long_step_borrows_the_experts_room_and_gives_it_back(
    device, resident, chunk, monkeypatch
):
    monkeypatch.setattr("runtime.backends.gpu.plan._DEFAULT_CHUNK", 128)
    monkeypatch.setattr("runtime.backends.gpu.plan.RECORDED_PROMPTS", (64,))
    monkeypatch.setattr("runtime.backends.gpu.buckets.RECORDED_PROMPTS", (32, 64))
    model, options = tiny_model("v3"), {"chunk": chunk, "streamed": 0.5}
    with hybrid(tiny_graph("v3"), device, resident_share=resident, **options) as backend:
        plan, residency = backend.plan, backend.interpreter.experts.residency
        assert plan.short_chunk == 128 and plan.chunk >= (chunk or 256)
        for rows in (plan.chunk, 20, 64, 120, 1):
            tokens = np.resize(model.tokens, rows).tolist()
            logits = logits_of(backend, tokens, rows)[: len(model.tokens)]
            assert row_errors(logits, model.logits[:rows]).max() < 0.01
            if resident and rows in (plan.chunk, 20):
                assert (residency.present == plan.resident) == (rows == 20)

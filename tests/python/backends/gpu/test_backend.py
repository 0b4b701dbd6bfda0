"""The hybrid back end against transformers: with torch on the CPU, and on a GPU if there is one."""

import gc
import threading
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from runtime.backends.gpu.instructions import Route
from runtime.engine.batching import SequenceChunk, build_batch
from support.hybrid import hybrid, logits_of, step, tiny_graph
from support.logits import row_errors
from support.tiny_models import tiny_model
from support.tiny_variants import VARIANTS
from support.waiting import wait_until

MOE = ["qwen3moe", "v3"]


@pytest.fixture(params=["hybrid-cpu", "cuda"])
def device(request):
    return request.param


def assert_matches(backend, name):
    """Within 1% at every token: in one long step, and in a short one followed by decode."""
    model = tiny_model(name)
    whole = logits_of(backend, model.tokens, len(model.tokens))
    assert row_errors(whole, model.logits).max() < 0.01
    start = logits_of(backend, model.tokens[:61], 61)
    rest = logits_of(backend, model.tokens[61:], 1, past=61)
    assert row_errors(np.vstack([start, rest]), model.logits).max() < 0.01


@pytest.mark.parametrize("name", VARIANTS)
def test_every_family(device, name):
    with hybrid(tiny_graph(name), device) as backend:
        assert_matches(backend, name)


@pytest.mark.parametrize(
    ("resident", "streamed", "shards"),
    [(0, 0, 1), (0, 1, 1), (0.5, 0, 1), (0.3, 0.5, 1), (0.3, 0.5, 2), (1, None, 1)],
)
@pytest.mark.parametrize("name", [*MOE, "awkward", "gpt-oss", "gemma4-moe", "nemotron3-latent"])
def test_experts_anywhere(device, name, resident, streamed, shards):
    options = {"resident_share": resident, "streamed": streamed, "tensor_parallel": shards}
    with hybrid(tiny_graph(name), device, **options) as backend:
        assert backend.plan.is_whole == (resident == 1)
        assert any(backend.plan.resident) == (resident > 0)
        assert_matches(backend, name)


def test_little_memory_streams_in_small_groups(device):
    graph = tiny_graph("v3")
    with hybrid(graph, device) as roomy:
        limit = roomy.plan.total - roomy.plan.usage["streaming"] // 2
    with hybrid(graph, device, gpu_memory=limit / 2**30, streamed=1) as backend:
        assert backend.plan.group_size < 16
        assert_matches(backend, "v3")


@pytest.mark.parametrize("name", MOE)
def test_q8_0_cache(device, name):
    model = tiny_model(name)
    with hybrid(tiny_graph(name), device, kv_type="q8_0") as backend:
        errors = row_errors(logits_of(backend, model.tokens, 33), model.logits)
    assert np.median(errors) < 0.02  # eight-bit rounding flips a few close routing choices


@pytest.mark.parametrize("name", MOE)
def test_recorded_steps_equal_plain_ones(device, name):
    tokens = tiny_model(name).tokens[:8]
    with hybrid(tiny_graph(name), device, resident_share=0.3) as backend:
        recorded = logits_of(backend, tokens, 1)
        buckets = backend._buckets.values()  # with the warm-up's prompt, which streams its experts
        assert all(bucket.pieces if bucket.streams else bucket.replay for bucket in buckets)
        backend._buckets.clear()
        backend.device.can_record = False
        np.testing.assert_array_equal(logits_of(backend, tokens, 1), recorded)
        assert [bucket.replay for bucket in backend._buckets.values()] == [None]


@pytest.mark.parametrize("name", MOE)
def test_a_batch_gives_what_its_sequences_do(device, name):
    model = tiny_model(name)
    tables, lengths = [[5, 0], [1, 7], [3, 2], [4, 6]], [62, 3, 30, 17]
    with hybrid(tiny_graph(name), device, resident_share=0.3) as backend:
        prompts = [(model.tokens[:n], 0, table) for n, table in zip(lengths, tables, strict=True)]
        expected = np.vstack([model.logits[:n] for n in lengths])
        assert row_errors(step(backend, *prompts), expected).max() < 0.01
        for count in (4, 4, 3, 3, 2):  # three are padded to four, in a recording that four used
            places = list(zip(lengths[:count], tables, strict=False))
            spans = [([model.tokens[n]], n, table) for n, table in places]
            together = step(backend, *spans)
            alone = np.vstack([step(backend, span) for span in spans])
            assert row_errors(together, alone).max() < 0.002
            assert row_errors(together, model.logits[lengths[:count]]).max() < 0.01
            lengths = [n + 1 for n in lengths]


@pytest.mark.parametrize(("name", "resident"), [("v3", 1), ("qwen3moe", 0.3)])
def test_prompts_are_padded_and_replayed(device, name, resident):
    model, pages = tiny_model(name), np.int32([3, 1])
    with hybrid(tiny_graph(name), device, resident_share=resident, streamed=0.5) as backend:
        for ends in ([13, 29, 30, 39], [16, 18, 20, 37], [70], [66]):
            for past, end in pairwise([0, *ends]):
                chunk = SequenceChunk(model.tokens[past:end], past, pages, int(end != 18))
                logits = backend.step(build_batch([chunk]))
                assert (row_errors(logits, model.logits[end - chunk.outputs : end]) < 0.01).all()
        recorded = {shape.rows for shape, bucket in backend._buckets.items() if bucket.replay}
        assert recorded == {1, 16, 32} | ({128} if resident == 1 else set())
        in_pieces = {shape.rows for shape, bucket in backend._buckets.items() if bucket.pieces}
        assert in_pieces == (set() if resident == 1 else {128})


def test_a_result_outlasts_later_steps(device):
    with hybrid(tiny_graph("qwen3moe"), device) as backend:
        results = [step(backend, ([token], 0, [0])) for token in (1, 2, 1)]
    assert (results[0] == results[2]).all() and (results[0] != results[1]).any()


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_long_sequences_expand_their_latents_beside_short_ones(device, kv_type, monkeypatch):
    model = tiny_model("v3")
    spans = [(0, 3, [2]), (40, 70, [5, 0]), (9, 10, [1]), (0, 5, [3]), (0, 20, [4])]
    with hybrid(tiny_graph("v3"), device, kv_type=kv_type) as backend:
        step(backend, (model.tokens[:40], 0, [5]), (model.tokens[:9], 0, [1]))
        expand = Mock(wraps=backend.device.kernels.attend_expanded)
        monkeypatch.setattr(backend.device.kernels, "attend_expanded", expand)
        monkeypatch.setattr("runtime.backends.gpu.dispatch.latent._MIN_EXPANDED_ROWS", 20)
        logits = step(backend, *((model.tokens[a:b], a, table) for a, b, table in spans))
    assert {len(call.args[0]) for call in expand.call_args_list} == {30, 20}
    errors = row_errors(logits, np.vstack([model.logits[a:b] for a, b, _ in spans]))
    assert errors.max() < 0.01 if kv_type == "f16" else np.median(errors) < 0.02  # as above


def test_a_copied_page_continues_a_sequence(device):
    model = tiny_model("v3")
    with hybrid(tiny_graph("v3"), device, kv_type="q8_0") as backend:
        assert (
            backend.step(build_batch([SequenceChunk(model.tokens[:20], 0, np.int32([1]), 0)])).size
            == 0
        )
        backend.copy_page(1, 4)
        copied, first = (step(backend, (model.tokens[20:25], 20, [page])) for page in (4, 1))
    np.testing.assert_array_equal(copied, first)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"tokens": [320]}, "token id"),
        ({"tokens": [-1]}, "token id"),
        ({"pages": [[8]]}, "page is out of range"),
        ({"past": [64]}, "shorter than its sequence"),
        ({"outputs": [1]}, "output row"),
        ({"outputs": [0] * 129}, "more rows than the chunk"),
        ({"past": [600], "pages": [[0] * 10]}, "longer than the context"),
    ],
)
def test_a_bad_batch_is_refused(change, problem):
    good = build_batch([SequenceChunk([1], 0, np.int32([0]), 1)])
    with hybrid(tiny_graph("qwen3moe"), "hybrid-cpu", chunk=128) as backend:
        with pytest.raises(ValueError, match=problem):
            backend.step(replace(good, **{k: np.int32(v) for k, v in change.items()}))
        assert np.isfinite(backend.step(good)).all()


def test_a_failed_device_is_an_error_and_no_hang():
    def fail(*_):
        raise RuntimeError("the device fell over")

    with hybrid(tiny_graph("qwen3moe"), "hybrid-cpu") as backend:
        backend.interpreter._operations[Route] = fail
        with pytest.raises(RuntimeError, match="fell over"):
            step(backend, ([1], 0, [0]))


@pytest.mark.parametrize("rows", [1, 70])
def test_an_interrupted_step_leaves_the_model_usable(device, rows, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with hybrid(tiny_graph("qwen3moe"), device, streamed=0.5) as backend:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for answer in ("answer", "answer_aside"):
                patch.setattr(backend.interpreter.experts.host, answer, interrupt)
            step(backend, ([1] * rows, 0, [0, 1]))
        assert_matches(backend, "qwen3moe")


def test_close_ends_the_threads(device):
    def ours():
        names = [thread.name for thread in threading.enumerate()]
        for task in Path("/proc/self/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                names.append((task / "comm").read_text())
        return sum(name.startswith("runtime-") for name in names)

    gc.collect()
    before = ours()
    with hybrid(tiny_graph("qwen3moe"), device) as backend:
        step(backend, ([1], 0, [0]))
        assert ours() > before
    wait_until(lambda: ours() <= before)  # the kernel lists a joined thread a little longer
    with pytest.raises(ValueError, match="closed"):
        step(backend, ([1], 0, [0]))

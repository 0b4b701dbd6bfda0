"""Windows, sinks, gates and delta nets on long sequences, and states in recorded steps."""

import random

import numpy as np
import pytest

from runtime.engine.batching import SequenceChunk, build_batch
from support.hybrid import hybrid, logits_of, tiny_graph
from support.logits import row_errors
from support.random_graphs import recurrent_graph, reference_logits, windowed_graph

TOKENS = np.random.default_rng(1).integers(32, size=600).tolist()
HALF_NOISE = 2.0**-8  # eight roundings of a half


@pytest.fixture(params=["hybrid-cpu", "triton"])
def device(request):
    return request.param


def assert_matches_in_prefill_and_decode(graph, device):
    with hybrid(graph, device, context=640, chunk=640) as backend:
        pieces = [(0, 530, 530), (530, 596, 31), (596, 600, 1)]
        rows = [logits_of(backend, TOKENS[a:b], size, past=a) for a, b, size in pieces]
    assert row_errors(np.vstack(rows), reference_logits(graph, TOKENS)).max() < HALF_NOISE


@pytest.mark.parametrize("window", [0, 100])
def test_window_with_sinks_and_a_gate(device, window):
    assert_matches_in_prefill_and_decode(windowed_graph(window), device)


@pytest.mark.parametrize(("taps", "tiled"), [(4, False), (1, True)])
def test_delta_net(device, taps, tiled):
    assert_matches_in_prefill_and_decode(recurrent_graph(taps=taps, tiled=tiled), device)


def step(backend, *spans):
    """Each span is tokens, past and the two states."""
    page = np.zeros(1, np.int32)
    return backend.step(build_batch([SequenceChunk(t, p, page, 1, states=s) for t, p, s in spans]))


def test_sequences_branch_from_a_state_in_mixed_and_padded_steps(device):
    graph, start = recurrent_graph(), TOKENS[:10]
    with hybrid(graph, device) as backend:
        step(backend, (start, 0, (0, 0)))
        for ends in ([[1], [2, 3, 4], [5]], [[1], [2], [3]], [[4], [5], [6]]):
            logits = step(backend, *((end, 10, (0, 1 + i)) for i, end in enumerate(ends)))
            expected = np.array([reference_logits(graph, start + end)[-1] for end in ends])
            assert row_errors(logits, expected).max() < HALF_NOISE
        for states, cause in (((2, 1), "used by another"), ((2, 32), "out of range")):
            with pytest.raises(ValueError, match=cause):
                step(backend, ([1], 10, (1, 0)), ([1], 10, states))


@pytest.mark.parametrize("model", ["qwen3next", "kimi-linear", "qwen4exp", "nemotron-h"])
def test_wrong_guesses_leave_no_trace(device, model):
    """Two texts share padded, recorded steps. They change slots, and one is restored."""
    draw, texts = random.Random(0), [TOKENS[:90], TOKENS[100:190]]
    tables = np.arange(4, dtype=np.int32).reshape(2, 2)
    with hybrid(tiny_graph(model), device, resident_share=1) as backend:
        expected = [logits_of(backend, text, 128, pages=tables[0]) for text in texts]
        pasts, slots, errors = [0, 0], [0, 1], []
        for number, known in enumerate([1, 40, 1, 1, 1, 1, 1, 2, 1, 1]):
            chunks, rights = [], []
            for own, (text, past, slot) in enumerate(zip(texts, pasts, slots, strict=True)):
                right = draw.randint(0, 3) if number != 4 else backend.max_drafted
                wrong = [7] * draw.randint(0, backend.max_drafted - right)
                tokens = text[past : past + known + right] + wrong
                slots[own] = own + 2 * draw.randrange(2)
                drafted, states = right + len(wrong), (slot, slots[own])
                chunks.append(
                    SequenceChunk(tokens, past, tables[own], len(tokens), drafted, states)
                )
                rights.append(known + right)
            parts = np.split(backend.step(build_batch(chunks)), [len(chunks[0].tokens)])
            for own, (rows, count) in enumerate(zip(parts, rights, strict=True)):
                errors.append(row_errors(rows[:count], expected[own][pasts[own] :][:count]))
                pasts[own] += count
            if number == 4:
                image, pool = np.empty(backend.page_bytes[-1], np.uint8), len(backend.pools)
                backend.read_page(slots[0], image, pool)
                backend.write_page(4, image, pool)
                slots[0] = 4
        assert any(bucket.replay for shape, bucket in backend._buckets.items() if shape.rows > 2)
        with pytest.raises(ValueError, match="too long to take back"):
            backend.step(build_batch([SequenceChunk([1] * 9, 0, tables[0], 9, 8, (0, 0))]))
    # A near tie between experts may go either way, for a few rows.
    assert np.quantile(np.concatenate(errors), 0.9) < 2 * HALF_NOISE


@pytest.mark.parametrize("model", ["qwen3next", "nemotron-h"])
def test_a_prompt_is_replayed_though_only_its_end_is_read(device, model):
    tokens, page = TOKENS[:21], np.zeros(1, np.int32)
    with hybrid(tiny_graph(model), device, resident_share=1) as backend:
        expected = logits_of(backend, tokens, 128, pages=page)[-2:]
        for _ in range(2):
            prompt = SequenceChunk(tokens[:20], 0, page, 1, states=(0, 0), first_read=19)
            rows = [backend.step(build_batch([prompt])), step(backend, (tokens[20:], 20, (0, 0)))]
            assert row_errors(np.vstack(rows), expected).max() < HALF_NOISE
        assert any(bucket.replay for shape, bucket in backend._buckets.items() if shape.rows == 32)

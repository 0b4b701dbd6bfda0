"""Windows, sinks, gates and delta nets on long sequences, and states in recorded steps."""

import numpy as np
import pytest

from runtime.engine.batching import SequenceChunk, build_batch
from support.hybrid import hybrid, logits_of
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

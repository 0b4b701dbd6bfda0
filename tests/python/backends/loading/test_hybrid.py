"""The hybrid path before its experts are loaded, and with some on disk."""

import numpy as np
import pytest

from runtime.graph.backend import load_state
from support.hybrid import hybrid, logits_of, tiny_graph
from support.logits import row_errors
from support.on_disk import hold_only, never_idle
from support.tiny_models import tiny_model

DEVICES = ["hybrid-cpu", "cuda"]
PAGES = np.arange(8)  # the first are those of the warm-up


def assert_right(logits, name):
    assert np.median(row_errors(logits, tiny_model(name).logits[: len(logits)])) < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3moe", "qwen3next"])
def test_a_text_goes_on_across_the_end_of_the_load(monkeypatch, name, device):
    never_idle(monkeypatch)
    tokens = tiny_model(name).tokens[:30]
    with hybrid(tiny_graph(name), device, resident_share=0.5, experts_late=True) as backend:
        experts = backend.interpreter.experts
        assert load_state(backend).done < load_state(backend).total
        early = logits_of(backend, tokens[:2], 1, pages=PAGES)
        assert not any(experts.residency.present) and not experts.host.is_pinned
        experts.host.late.cache.fill(None)
        later = logits_of(backend, tokens[2:5], 1, past=2, pages=PAGES)
        assert experts.residency.present == backend.plan.resident and experts.host.is_pinned
        last = logits_of(backend, tokens[5:], 25, past=5, pages=PAGES)
    assert_right(np.vstack([early, later, last]), name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("resident", "shards"), [(0, 1), (0.5, 2)])
def test_experts_on_disk_give_the_bits_of_those_in_memory(monkeypatch, resident, shards, device):
    tokens, options = tiny_model("qwen3moe").tokens[:40], {"tensor_parallel": shards}

    def run():
        graph = tiny_graph("qwen3moe")
        with hybrid(graph, device, streamed=0, resident_share=resident, **options) as backend:
            backend.interpreter.experts.fetched = 0
            backend.interpreter.experts.residency._keeps_counts = False
            backend._buckets.clear()
            prompt = logits_of(backend, tokens[:34], 34)
            return np.vstack([prompt, logits_of(backend, tokens[34:], 1, 34)]), backend.describe()

    whole, _ = run()
    hold_only(monkeypatch, 0)
    logits, description = run()
    assert np.array_equal(logits, whole) and ("on disk" in description or resident)
    assert_right(logits, "qwen3moe")

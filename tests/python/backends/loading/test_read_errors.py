"""A failed read costs only the requests that need its bytes, whichever part of a step reads."""

from contextlib import closing

import numpy as np
import pytest

from runtime.backends.common import tables
from runtime.engine import Engine
from runtime.engine.speculation.draft_model import DraftModel
from runtime.engine.speculation.speculator import Speculator
from runtime.errors import ModelError
from runtime.graph.backend import MAX_DRAFT, PartlyFailedError
from support.backend_runs import BYTE_NOISE, batch_of, opened, worst_error
from support.engine_jobs import FreeRows, complete, finish, submit
from support.hybrid import hybrid
from support.on_disk import never_idle
from support.watched_experts import Picking


@pytest.fixture
def model(monkeypatch):
    never_idle(monkeypatch)
    return Picking()


def failing_step(backend, batch):
    with pytest.raises(PartlyFailedError, match="Input/output error") as raised:
        backend.step(batch)
    return sorted(raised.value.errors), raised.value.results.copy()


@pytest.mark.parametrize(("device", "piece"), [("cpu", 1 << 18), ("cpu", 64), ("hybrid-cpu", 64)])
def test_a_table_s_row_and_an_expert_fail_a_sequence_each(model, device, piece, monkeypatch):
    monkeypatch.setattr(tables, "_VALUES_PER_PIECE", piece)
    batch = batch_of(([0, 4], 0, [0]), ([1, 2, 3], 0, [1]), ([5, 0], 0, [2]), ([2], 0, [3]))
    model.bad_experts = {5}
    with opened(model.graph, device, experts_late=True) as backend:
        model.bad_rows = {4}
        failed, results = failing_step(backend, batch)
        model.mend()
        right = backend.step(batch)
    assert failed == [0, 2]
    np.testing.assert_array_equal(results[[2, 3, 4, 7]], right[[2, 3, 4, 7]])


def test_the_end_of_a_hybrid_load_needs_no_row_of_a_table(model):
    with hybrid(model.graph, "hybrid-cpu", experts_late=True) as backend:
        before = backend.step(batch := batch_of(([1], 0, [0]))).copy()
        backend.interpreter.experts.host.late.cache.fill(None)
        model.bad_rows = {0, 2, 3, 4, 5}
        assert worst_error(backend.step(batch), before) < BYTE_NOISE
        assert backend.interpreter.experts.host.is_in_place


@pytest.mark.parametrize("device", ["hybrid-cpu", "cuda"])
def test_a_long_hybrid_step_runs_though_the_load_cannot_end(model, device, monkeypatch):
    monkeypatch.setattr("runtime.backends.gpu.plan._DEFAULT_CHUNK", 64)
    monkeypatch.setattr("runtime.backends.gpu.plan._OPERATIONS_PER_STREAMED_BYTE", 10**6)
    texts = [0, 1, 2] * 15, [3, 4] * 20 + [5], [2, 1] * 15
    batch = batch_of(*((text, 0, [page]) for page, text in enumerate(texts)))
    spared, model.bad_experts = np.r_[:45, 86:116], {5}
    with hybrid(model.graph, device, experts_late=True, chunk=None) as backend:
        assert backend.plan.short_chunk < len(batch.tokens) <= backend.chunk
        failed, results = failing_step(backend, batch)
        hidden = backend.output("hidden", batch)
        some = backend.output_rows("hidden", batch, np.int32([100, 3])).cpu().numpy()
        model.mend()
        right, right_hidden = backend.step(batch), backend.output("hidden", batch)
        assert backend.interpreter.experts.host.is_in_place
    assert failed == [1] and np.array_equal(some, hidden[[100, 3]])
    assert worst_error(results[spared], right[spared]) < BYTE_NOISE
    assert worst_error(hidden[spared], right_hidden[spared]) < BYTE_NOISE


def test_a_lone_reply_that_fails_leaves_the_other_texts_cached(model):
    with opened(model.graph) as backend, closing(Engine(backend)) as engine:
        reply, _ = complete(engine, [1, 2], 2)
        complete(engine, earlier := [3] * 70, 1)
        model.bad_rows = {reply[0]}
        with pytest.raises(ModelError, match="Input/output error"):
            finish(engine, job := submit(engine, [1, 2], 2))
        assert job.sequence.tokens == [1, 2, reply[0]]
        model.mend()
        assert complete(engine, earlier, 1)[1].cached_tokens == 69
        assert complete(engine, [1, 2], 2)[0] == reply


def test_a_draft_model_that_cannot_read_costs_only_its_guesses(model):
    draft = Picking()
    with opened(model.graph) as backend, opened(draft.graph) as small:
        expected = complete(Engine(backend), [1, 2], 8)[0]
        draft.bad_rows = set(range(6))
        engine = Engine(backend, speculator=Speculator(DraftModel(small, 6), FreeRows(), MAX_DRAFT))
        assert complete(engine, [1, 2], 8)[0] == expected and draft.failures

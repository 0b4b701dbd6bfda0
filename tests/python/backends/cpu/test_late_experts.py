"""A back end that starts without its experts gives the logits of one that was loaded whole."""

import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from runtime.backends.common import loading
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend, late_experts
from runtime.errors import ModelError
from runtime.graph import ops
from support.backend_runs import batch_of, feed, integers, logits_of
from support.random_graphs import Blocks, ending_in

TOKENS = np.random.default_rng(0).integers(0, 150, 40)
COUNT, USED, WIDTH, LAYERS = 24, 2, 64, 2


class Watched:
    """A graph that notes which experts are read, by their down projections."""

    def __init__(self, last_rows_only=False):
        self.read, self.readable, self.all_read = [], True, threading.Event()
        blocks = Blocks("Q8_0")
        x = blocks.embed(WIDTH)
        for layer in range(LAYERS):
            if last_rows_only and layer == LAYERS - 1:
                x = ops.OutputRows(x)
            experts = blocks.experts(blocks.norm(x), 96, COUNT, USED)
            x = x + replace(experts, down=self._watched(experts.down, layer))
        self.graph = ending_in(x)

    def _watched(self, weight, layer):
        def read(start, stop):
            if not self.readable:
                raise ModelError("the file is gone")
            self.read += [(layer, e) for e in range(start // WIDTH, -(-stop // WIDTH))]
            if len(set(self.read)) == LAYERS * COUNT:
                self.all_read.set()
            return weight.read(start, stop)

        return replace(weight, read=read)

    def late(self, **options):
        options = {"threads": 1, "context": 320} | options
        return closing(CpuBackend(self.graph, BackendOptions(**options), experts_late=True))


@pytest.fixture
def never_idle(monkeypatch):
    monkeypatch.setattr(late_experts, "_IDLE_SECONDS", 3600)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
def test_logits_are_those_of_a_whole_model(never_idle, monkeypatch, shards, piece_bytes):
    monkeypatch.setattr(loading, "PIECE_BYTES", piece_bytes)
    model, cuts = Watched(), (1, 2, 5)
    with model.late(tensor_parallel=shards) as backend:
        late = feed(backend, TOKENS, cuts)
    assert np.array_equal(late, logits_of(model.graph, TOKENS, cuts, tensor_parallel=shards))


def test_a_token_loads_only_the_experts_that_it_picks_and_each_once(never_idle):
    model, reports = Watched(), []
    with model.late() as backend:
        backend.on_loading = lambda label, done, total: reports.append(done / total)
        assert not model.read
        feed(backend, TOKENS[:1])
        assert len(model.read) == LAYERS * USED
        assert reports[-1] == pytest.approx(USED / COUNT)
        feed(backend, TOKENS)
    assert len(model.read) == len(set(model.read)) > LAYERS * USED


def test_a_layer_of_output_rows_loads_for_those_alone(never_idle):
    model = Watched(last_rows_only=True)
    batch = replace(batch_of((TOKENS, 0, [0])), outputs=integers([7]))
    with model.late() as backend:
        late = backend.step(batch)
    assert sum(layer == LAYERS - 1 for layer, _ in model.read) == USED
    with closing(CpuBackend(model.graph, BackendOptions(threads=1, context=320))) as whole:
        assert np.array_equal(late, whole.step(batch))


def test_the_rest_is_loaded_while_no_step_runs():
    model = Watched()
    with model.late() as backend:
        assert model.all_read.wait(60)
        model.readable = False
        late = feed(backend, TOKENS)
    model.readable = True
    assert np.array_equal(late, logits_of(model.graph, TOKENS))


def test_a_step_that_cannot_load_fails_and_a_later_one_is_right(never_idle):
    model = Watched()
    with model.late() as backend:
        model.readable = False
        with pytest.raises(ModelError, match="the file is gone"):
            feed(backend, TOKENS)
        model.readable = True
        assert np.array_equal(feed(backend, TOKENS), logits_of(model.graph, TOKENS))


def test_closing_ends_the_loading_thread(never_idle):
    def loaders():
        return sum(thread.name == "loader" for thread in threading.enumerate())

    before = loaders()
    with Watched().late():
        assert loaders() == before + 1
    assert loaders() == before

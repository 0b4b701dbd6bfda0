"""A back end that lacks experts, for a while or for good, gives the logits of one loaded whole."""

import gc
import signal
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from runtime import _native
from runtime.backends.common import loading
from runtime.backends.common.late import guess
from runtime.backends.common.late.slots import SlotTable
from runtime.backends.common.options import BackendOptions
from runtime.engine import Engine
from runtime.engine.cache.states import PROMPT_TAIL
from runtime.errors import ModelError
from runtime.graph.backend import PartlyFailedError
from runtime.graph.reference import Reference
from runtime.machine import read_machine
from support.backend_runs import batch_of, feed, integers, opened
from support.engine_jobs import complete, finish, submit
from support.hybrid import tiny_graph
from support.on_disk import hold_only, never_idle
from support.random_graphs import Blocks, ending_in
from support.tiny_models import tiny_model
from support.waiting import PATIENCE, wait_until
from support.watched_experts import COUNT, LAYERS, USED, WIDTH, Watched

TOKENS = np.random.default_rng(0).integers(0, 60, 150)
CUTS = (1, 2, 5, 70, *range(100, 130))


@pytest.fixture
def busy(monkeypatch):
    never_idle(monkeypatch)


def whole_logits(model, device="cpu", **options):
    with opened(model.graph, device, **options) as backend:
        return feed(backend, TOKENS, CUTS)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("piece_bytes", [2000, 1 << 20])
def test_logits_are_those_of_a_whole_model(busy, monkeypatch, shards, piece_bytes):
    model, options = Watched(), {"tensor_parallel": shards, "threads": 2}
    whole = whole_logits(model, **options)
    monkeypatch.setattr(loading, "PIECE_BYTES", piece_bytes)
    with model.late(**options) as backend:
        assert np.array_equal(feed(backend, TOKENS, CUTS), whole)


MIXED = {"types": ("Q4_0", "Q8_0", "Q4_0", "Q4_0")}
RAGGED = {"types": ("F32", "F16", "F32", "F16"), "inner": 70}  # padding, in slots of two layouts


@pytest.mark.parametrize(
    ("share", "nodes", "evicts_at_random", "shape"),
    [
        (0, 1, False, {}),
        (0.5, 1, True, {}),
        (0.3, 2, True, {}),
        (0.8, 2, False, MIXED),
        (0, 1, True, MIXED),
        (0, 1, True, RAGGED),
    ],
)
def test_no_pattern_of_eviction_changes_a_bit(
    monkeypatch, machine_with, share, nodes, evicts_at_random, shape
):
    model, random = Watched(**shape), np.random.default_rng(0)
    options = {"machine": machine_with([1] * nodes), "threads": 2, "deterministic": True}
    whole = whole_logits(model, **options)
    hold_only(monkeypatch, share)
    if evicts_at_random:
        note = SlotTable.note_picks

        def misled(table, first, picks, rows):
            note(table, first, random.integers(1000, size=len(picks)), rows)

        monkeypatch.setattr(SlotTable, "note_picks", misled)
    model.read.clear()
    with model.late(**options) as backend:
        assert np.array_equal(feed(backend, TOKENS, CUTS), whole)
        assert "of the experts on disk" in backend.describe()
    assert len(model.read) > len(set(model.read))


def test_a_token_loads_only_the_experts_that_it_picks_and_each_once(busy):
    model, reports = Watched(), []
    with model.late() as backend:
        backend.on_loading = lambda label, done, total: reports.append(done / total)
        assert not model.read
        feed(backend, TOKENS[:1])
        assert set(model.read) == model.picked_by(TOKENS[:1])
        assert reports[-1] == pytest.approx(USED / COUNT)
        feed(backend, TOKENS)
    assert len(model.read) == len(set(model.read)) > LAYERS * USED


def test_a_later_model_is_planned_without_the_memory_that_experts_are_yet_to_take(busy):
    machine = read_machine()

    def lacking():
        return machine.available_memory - BackendOptions().limited(machine).available_memory

    gc.collect()
    before = lacking()
    with Watched().late() as backend:
        layers = backend.plan.expert_layers
        experts = sum(part.nbytes for layer in layers for part in layer)
        assert lacking() - before == experts
        feed(backend, TOKENS[:1])
        assert lacking() - before == experts * (COUNT - USED) // COUNT
    assert lacking() == before


def test_a_layer_of_output_rows_loads_for_those_alone(busy):
    model = Watched(last_rows_only=True)
    batch = replace(batch_of((TOKENS[:6], 0, [0])), outputs=integers([3]))
    with model.late() as backend:
        late = backend.step(batch)
    assert sum(layer == LAYERS - 1 for layer, _ in model.read) == USED
    with opened(model.graph) as whole:
        assert np.array_equal(late, whole.step(batch))


def test_a_chunk_reads_an_absent_expert_once_and_leaves_most_of_the_rest(busy, monkeypatch):
    model = Watched(("Q8_0",) * 12)
    hold_only(monkeypatch, 0.5)
    with opened(model.graph) as backend:
        for _ in range(3):
            model.read.clear()
            feed(backend, TOKENS)
            assert len(model.read) == len(set(model.read))
            assert len(model.read) <= (6 + 2) * COUNT  # the absent, and two layers' worth of room


def test_the_experts_in_use_stay(busy, monkeypatch):
    model = Watched()
    hold_only(monkeypatch, 0.4)
    with model.late() as backend:
        for token in TOKENS[:40]:
            feed(backend, [token])
            model.read.clear()
            feed(backend, TOKENS[:1])
    assert not model.picked_by(TOKENS[:1]).intersection(model.read)


@pytest.mark.parametrize("rule", [{}, {"scoring": "sigmoid", "groups": 4, "groups_used": 2}])
def test_an_early_router_is_right_where_the_stream_is_unchanged(rule, monkeypatch):
    monkeypatch.setattr(guess, "MIN_EXPERT_BYTES", 0)
    blocks = Blocks()
    x = blocks.embed(WIDTH)
    rule = rule and rule | {"bias": blocks.vector(COUNT)}
    first, second = (blocks.experts(blocks.norm(x), 32, COUNT, 3, **rule) for _ in range(2))
    router = guess.early_routers([first, second])[first.down]
    values = dict(Reference(TOKENS[:20]).values(ending_in(first + second)))
    for row, shares in zip(
        np.vstack(values[first.x]), np.vstack(values[second.route]), strict=True
    ):
        assert set(router.picks(np.float32([row]))) == set(shares.nonzero()[0])


def test_a_guess_is_read_before_its_layer_asks(busy, monkeypatch):
    """The first layer's own read is held until one for the second has begun."""
    blocks, guessed = Blocks(), threading.Event()

    def reading_after(action, op):
        def read(start, stop):
            assert not is_armed or action() is not False
            return op.down.read(start, stop)

        return replace(op, down=replace(op.down, read=read))

    x = blocks.embed(WIDTH)
    for action in (lambda: guessed.wait(PATIENCE), guessed.set):
        x += reading_after(action, blocks.experts(blocks.norm(x), 32, COUNT, 1))
    hold_only(monkeypatch, 0)
    is_armed = False
    with opened(ending_in(x), experts_late=True) as backend:
        is_armed = True
        feed(backend, TOKENS[:1])


def test_the_rest_is_loaded_while_no_step_runs():
    model = Watched()
    whole = whole_logits(model)
    with model.late() as backend:
        wait_until(lambda: backend.load_state().done == LAYERS * COUNT)
        model.unreadable = set(model.read)
        assert np.array_equal(feed(backend, TOKENS, CUTS), whole)


def test_the_load_goes_on_once_a_step_finds_the_file_readable_again():
    model = Watched()
    model.unreadable = {(layer, e) for layer in range(LAYERS) for e in range(COUNT)}
    with model.late() as backend:
        readers = backend._late.cache.readers
        wait_until(lambda: backend.load_state().problem and not readers._background)
        model.unreadable = set()
        feed(backend, TOKENS[:1])
        wait_until(lambda: backend.load_state().done == LAYERS * COUNT)


def touched_and_spared(model):
    """Two prompts, and an expert that only the first picks."""
    touched, spared = TOKENS[:3], TOKENS[3:5]
    return touched, spared, min(model.picked_by(touched) - model.picked_by(spared))


@pytest.mark.parametrize(
    ("device", "shards", "share"),
    [("cpu", 1, None), ("cpu", 3, 0.3), ("hybrid-cpu", 1, 0.3), ("hybrid-cpu,hybrid-cpu", 1, None)],
)
def test_a_read_error_fails_only_the_sequences_that_it_touches(
    busy, monkeypatch, device, shards, share
):
    model = Watched()
    touched, spared, expert = touched_and_spared(model)
    batch = batch_of((spared, 0, [0]), (touched, 0, [1]), (spared, 0, [2]))
    if share:
        hold_only(monkeypatch, share)
    with model.late(device, tensor_parallel=shards) as backend:
        model.unreadable = {expert}
        with pytest.raises(PartlyFailedError, match="Input/output error") as raised:
            backend.step(batch)
        assert list(raised.value.errors) == [1] and backend.load_state().problem
        partial, model.unreadable = raised.value.results.copy(), set()
        right = backend.step(batch)
    assert np.array_equal(partial[[0, 1, 5, 6]], right[[0, 1, 5, 6]])
    assert not np.array_equal(partial, right)


def test_an_engine_goes_on_with_the_other_requests_and_caches_nothing_wrong(busy):
    model = Watched()
    touched, spared, expert = touched_and_spared(model)
    prompts = [touched.tolist(), spared.tolist()]
    with opened(model.graph) as backend, closing(Engine(backend)) as engine:
        expected = [complete(engine, prompt, 1)[0] for prompt in prompts]
    with model.late() as backend, closing(Engine(backend)) as engine:
        model.unreadable = {expert}
        jobs = [submit(engine, prompt, 1) for prompt in prompts]
        assert finish(engine, jobs[1])[0] == expected[1]
        with pytest.raises(ModelError, match="Input/output error"):
            finish(engine, jobs[0])
        model.unreadable = set()
        assert complete(engine, prompts[0], 1)[0] == expected[0]


def test_a_failed_sequence_leaves_no_snapshot_of_its_state(busy, monkeypatch):
    graph, tokens = tiny_graph("qwen3next"), tiny_model("qwen3next").tokens
    with opened(graph) as backend, closing(Engine(backend)) as engine:
        expected = complete(engine, tokens[:20], 3)[0]
    with opened(graph) as backend, closing(Engine(backend)) as engine:
        step = backend.step

        def fail_at_the_tail(batch):
            results = step(batch)
            if batch.past[0] > 12:  # the state has moved on, in place
                raise PartlyFailedError({0: ModelError("Input/output error")}, results)
            return results

        monkeypatch.setattr(backend, "step", fail_at_the_tail)
        jobs = [submit(engine, tokens[:14], 9), submit(engine, tokens[30:32], 9)]
        with pytest.raises(ModelError, match="Input/output"):
            finish(engine, jobs[0])
        monkeypatch.setattr(backend, "step", step)
        finish(engine, jobs[1])
        assert complete(engine, tokens[:20], 3)[0] == expected
        assert engine.stats().cached_tokens == 14 - PROMPT_TAIL


def test_what_the_watcher_raises_ends_the_step_and_a_later_one_is_right(busy):
    def press_ctrl_c(*progress):
        raise KeyboardInterrupt

    model = Watched()
    whole = whole_logits(model, threads=2)
    model.read.clear()
    with model.late(threads=2) as backend:
        backend.on_loading = press_ctrl_c
        with pytest.raises(KeyboardInterrupt):
            feed(backend, TOKENS[:2])
        assert {layer for layer, _ in model.read} <= {0}
        backend.on_loading = None
        assert np.array_equal(feed(backend, TOKENS, CUTS), whole)


def test_a_long_step_can_be_given_up_though_no_expert_keeps_it_waiting(busy):
    def give_up(*_):
        raise KeyboardInterrupt

    tokens = np.resize(TOKENS[:2], 256)
    with Watched().late(threads=2) as backend:
        right = feed(backend, tokens)
        backend.on_loading = give_up
        feed(backend, tokens[:2])
        with pytest.raises(KeyboardInterrupt):
            feed(backend, tokens)
        backend.on_loading = None
        assert np.array_equal(feed(backend, tokens), right)


def test_a_signal_handler_may_raise_while_native_code_runs(busy, monkeypatch):
    """It would run as the next op asks for its experts, where an exception has nowhere to go."""

    def time_out(*_):
        raise TimeoutError

    class Signalled(_native.ExpertSupply):
        def __init__(self, request, wait):
            super().__init__(lambda rows: (send(), request(rows))[1], wait)

    model, numbers = Watched(), [signal.SIGUSR1]
    whole = whole_logits(model, threads=1)
    monkeypatch.setattr(_native, "ExpertSupply", Signalled)

    def send():
        if numbers:
            signal.raise_signal(numbers.pop())

    usual = signal.signal(signal.SIGUSR1, time_out)
    try:
        model.read.clear()
        with model.late(threads=1) as backend:
            with pytest.raises(TimeoutError):
                feed(backend, TOKENS[:2])
            assert {layer for layer, _ in model.read} <= {0}
            assert signal.getsignal(signal.SIGUSR1) is time_out
            assert np.array_equal(feed(backend, TOKENS, CUTS), whole)
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_a_team_that_waits_for_a_slot_takes_what_another_fetched_meanwhile(busy, monkeypatch):
    model, reading, go_on = Watched(), threading.Event(), threading.Event()
    hold_only(monkeypatch, 0)
    with model.late() as backend:
        cache, everyone = backend._late.cache, np.arange(COUNT)
        guessed, asked = cache.layers[:2]
        model.read.clear()
        model.before_read = lambda: (reading.set(), go_on.wait(PATIENCE))
        cache.fetch_ahead(guessed, everyone[:1], False)
        assert reading.wait(PATIENCE)

        def other_team(_):
            del cache.readers.ended.wait
            go_on.set()
            cache.wait(asked, cache.fetch(asked, everyone, "turn"), lambda: None)
            cache.readers.ended.wait = lambda _: pytest.fail("it waits for experts at hand")

        cache.readers.ended.wait = other_team
        jobs = cache.fetch(asked, everyone, "turn")
        assert go_on.is_set() and all(job.has_ended for job in jobs.values())
    assert len(model.read) == len(set(model.read)) == COUNT + 1


def test_closing_an_engine_does_not_wait_for_its_step_to_load(busy):
    model, reading, go_on = Watched(), threading.Event(), threading.Event()
    with model.late() as backend:
        engine = Engine(backend)
        model.before_read = lambda: (reading.set(), go_on.wait(PATIENCE))
        job = submit(engine, TOKENS[:2].tolist(), 1)
        (stepping := threading.Thread(target=engine.wait, args=([job],))).start()
        assert reading.wait(PATIENCE)
        (closer := threading.Thread(target=engine.close)).start()
        stepping.join(PATIENCE)
        assert not stepping.is_alive()
        go_on.set()
        closer.join()
    assert {layer for layer, _ in model.read} == {0}


@pytest.mark.parametrize("closes", [True, False])
def test_the_readers_end_with_their_model(busy, closes):
    before = set(threading.enumerate())
    backend = Watched().late().thing
    feed(backend, TOKENS[:1])
    own = {t for t in set(threading.enumerate()) - before if t.name == "reader"}
    assert own
    if closes:
        backend.close()
    else:
        del backend
        gc.collect()
        wait_until(lambda: not any(thread.is_alive() for thread in own))
    assert not any(thread.is_alive() for thread in own)

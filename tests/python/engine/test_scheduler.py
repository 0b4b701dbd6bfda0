import numpy as np
import pytest

from runtime.engine import Engine, QueueFullError
from support.engine_jobs import complete, finish, submit
from support.scripted_backend import ScriptedBackend, continuation


@pytest.fixture(autouse=True)
def each_read_takes_one_step(monkeypatch):
    monkeypatch.setattr("runtime.engine.job._FLUSH_INTERVAL", 1e-9)


def rows(batch):
    return np.diff(batch.offsets).tolist()


def test_a_lone_prompt_runs_in_whole_chunks_with_one_row_of_logits():
    backend = ScriptedBackend()
    engine = Engine(backend)
    job = submit(engine, range(40), 2)
    assert [engine.read(job).prefilled for _ in range(4)] == [16, 32, 40, 40]
    assert [rows(batch) for batch in backend.batches] == [[16], [16], [8], [1]]
    assert [batch.outputs.tolist() for batch in backend.batches] == [[], [], [7], [0]]


def test_streams_share_steps_up_to_the_limit():
    backend = ScriptedBackend()
    engine = Engine(backend, max_sequences=3)
    for job in [submit(engine, [i], 5) for i in range(4)]:
        finish(engine, job)
    assert [rows(batch) for batch in backend.batches] == [[1, 1, 1]] * 5 + [[1]] * 5


def test_a_stream_keeps_moving_during_a_long_prefill():
    backend = ScriptedBackend()
    engine = Engine(backend)
    stream = submit(engine, [1], 50)
    engine.read(stream)
    submit(engine, range(100, 200), 1)
    assert [len(engine.read(stream).tokens) for _ in range(10)] == [1] * 10
    assert [rows(batch) for batch in backend.batches[1:]] == [[1, 4]] * 10


def test_a_short_prompt_passes_a_long_one_without_stopping_it():
    backend = ScriptedBackend()
    engine = Engine(backend)
    submit(engine, range(100, 200), 1)
    complete(engine, range(12), 1)
    assert [rows(batch) for batch in backend.batches] == [[8, 8], [12, 4]]


def test_requests_that_together_exceed_the_cache_all_finish():
    backend = ScriptedBackend(context=64)
    engine = Engine(backend)
    prompts = [list(range(100 * i, 100 * i + 10)) for i in range(6)]
    jobs = [submit(engine, prompt, 40) for prompt in prompts]
    for prompt, job in zip(prompts, jobs, strict=True):
        ids, update = finish(engine, job)
        assert ids == continuation(backend.script, prompt, 40)
        assert update.cached_tokens == 0  # resuming is not a cache hit
    stats = engine.stats()
    assert stats.preemptions > 0
    assert (stats.pages_in_use, stats.prompt_tokens, stats.generated_tokens) == (0, 60, 240)
    assert stats.finished == {"length": 6}


def test_a_long_prompt_is_not_overtaken_while_it_waits_for_room():
    engine = Engine(ScriptedBackend(context=64))
    submit(engine, range(20), 4)
    long = submit(engine, range(100, 160), 1)
    complete(engine, [7], 1)
    assert long.has_update


def test_the_queue_is_bounded():
    engine = Engine(ScriptedBackend(), max_sequences=2, max_queue=3)
    jobs = [submit(engine, [i], 1) for i in range(5)]
    with pytest.raises(QueueFullError, match="3 requests"):
        submit(engine, [9], 1)
    engine.cancel(jobs[-1])
    assert complete(engine, [9], 1)[1].finish_reason == "length"


def test_a_reader_that_stops_gives_up_its_slot_and_loses_nothing():
    backend = ScriptedBackend()
    engine = Engine(backend, max_sequences=1)
    stalled = submit(engine, [1], 200)
    complete(engine, [2], 250)  # needs the only slot and every page
    assert backend.computed == 64 + 250
    assert finish(engine, stalled)[0] == continuation(backend.script, [1], 200)


@pytest.mark.parametrize("steps", [0, 2, 9], ids=["queued", "prefill", "decode"])
def test_cancelled_work_stops_and_stays_cached(steps):
    backend = ScriptedBackend()
    engine = Engine(backend)
    job = submit(engine, range(100), 50)
    for _ in range(steps):
        engine.read(job)
    engine.cancel(job)
    assert engine.read(job).finish_reason == "cancelled"
    assert len(backend.batches) == steps
    assert engine.stats().pages_in_use == 0
    assert complete(engine, range(100), 1)[1].cached_tokens == min(16 * steps, 99)


def test_cancelling_during_a_step_ends_with_that_step():
    backend = ScriptedBackend()
    engine = Engine(backend)
    leaving = submit(engine, range(100), 50)
    backend.before_step = lambda batch: engine.cancel(leaving)
    assert complete(engine, [500], 3)[0] == continuation(backend.script, [500], 3)
    assert [len(batch.past) for batch in backend.batches] == [2, 1, 1]

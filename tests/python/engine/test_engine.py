import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from runtime.engine import ContextError, Engine
from runtime.engine.scheduler import Scheduler
from runtime.errors import ModelError
from support.engine_jobs import complete, finish, submit
from support.scripted_backend import ScriptedBackend, continuation


async def finish_async(engine, job):
    ids = []
    while True:
        update = await engine.read_async(job)
        ids += [token.id for token in update.tokens]
        if update.finish_reason:
            return ids


def fail(*_):
    raise RuntimeError("broken")


def test_a_stop_token_ends_the_reply_and_is_not_part_of_it():
    engine = Engine(ScriptedBackend(lambda history: history[-1] + 1))
    ids, update = complete(engine, [1], 10, stop_tokens=frozenset([5]))
    assert (ids, update.finish_reason) == ([2, 3, 4], "stop")


@pytest.mark.parametrize(("length", "room"), [(20, 10), (29, 1)])
def test_generating_into_the_context_ends_with_length(length, room):
    ids, update = complete(Engine(ScriptedBackend(context=30)), range(length), None)
    assert (len(ids), update.finish_reason) == (room, "length")


@pytest.mark.parametrize("length", [30, 31])
def test_a_prompt_that_leaves_no_room_is_refused_with_both_counts(length):
    with pytest.raises(ContextError, match=f"{length} tokens.* 30"):
        submit(Engine(ScriptedBackend(context=30)), range(length), 5)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "empty"),
        ([1, 1000], {}, "1000"),
        ([-1], {}, "-1"),
        ([1.0], {}, "1.0"),
        ([True], {}, "True"),
        ([1], {"logit_bias": {1000: 1}}, "logit_bias"),
        ([1], {"logit_bias": {1: float("nan")}}, "nan"),
        ([1], {"logit_bias": {1: "up"}}, "up"),
        ([1], {"top_logprobs": -1}, "top_logprobs"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(prompt, options, cause):
    engine = Engine(ScriptedBackend())
    with pytest.raises(ValueError, match=cause):
        submit(engine, prompt, 1, **options)
    assert engine.stats().waiting == 0


def test_prompt_logits_cover_every_position_even_when_it_is_cached():
    backend = ScriptedBackend(context=40)
    engine = Engine(backend)
    prompt = list(range(40))
    complete(engine, prompt[:30], 1)
    seen = []

    def observe(start, logits):
        assert start == len(seen)
        seen.extend(logits.argmax(axis=1))

    ids, update = complete(engine, prompt, 0, on_prompt_logits=observe)
    assert (ids, update.finish_reason) == ([], "length")
    assert seen == [backend.script(prompt[: i + 1]) for i in range(40)]


@pytest.mark.parametrize(
    ("prompt", "options", "error"),
    [
        ([1], {"constraint": SimpleNamespace(restrict=fail)}, RuntimeError),
        ([1], {"on_prompt_logits": fail}, RuntimeError),
        ([13], {}, ModelError),
    ],
)
def test_one_request_fails_alone(prompt, options, error):
    engine = Engine(ScriptedBackend(lambda history: np.nan if history[0] == 13 else 7))
    bad = submit(engine, prompt, 5, **options)
    assert complete(engine, [2], 5)[0] == [7] * 5
    with pytest.raises(error):
        engine.read(bad)
    assert engine.stats().pages_in_use == 0


def test_a_failed_step_fails_its_requests_after_their_tokens_and_spares_the_queue():
    backend = ScriptedBackend()
    engine = Engine(backend, max_sequences=1)
    running, queued = submit(engine, [1], 9), submit(engine, [2], 3)

    def fail_once(batch):
        if batch.past[0] == 4:
            fail()

    backend.before_step = fail_once
    assert finish(engine, queued)[0] == continuation(backend.script, [2], 3)
    assert len(engine.read(running).tokens) == 4
    with pytest.raises(RuntimeError, match="broken"):
        engine.read(running)
    assert engine.stats().pages_in_use == 0


def test_a_failed_page_copy_does_not_wedge_the_engine():
    backend = ScriptedBackend()
    backend.copy_page = fail
    engine = Engine(backend)
    complete(engine, [1, 2, 3], 1)
    assert complete(engine, [1, 2, 4], 2)[0] == continuation(backend.script, [1, 2, 4], 2)


def test_ctrl_c_during_a_step_reaches_the_caller_and_loses_no_work():
    backend = ScriptedBackend()
    engine = Engine(backend)
    job = submit(engine, range(20), 4)
    backend.before_step = lambda batch: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        engine.read(job)
    backend.before_step = lambda batch: None
    assert finish(engine, job)[0] == continuation(backend.script, range(20), 4)
    assert backend.computed == 23
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_blocking_reader_takes_its_own_steps():
    backend = ScriptedBackend()
    complete(Engine(backend), [1], 5)
    assert backend.threads == {threading.current_thread()}


def test_threads_and_an_event_loop_share_one_engine():
    backend = ScriptedBackend(context=128)
    engine = Engine(backend)
    prompts = [[*range(10), i] for i in range(40)]

    async def main(pool):
        loop = asyncio.get_running_loop()
        blocking = [
            loop.run_in_executor(pool, lambda p: complete(engine, p, 70)[0], p)
            for p in prompts[:20]
        ]
        waiting = [finish_async(engine, submit(engine, p, 70)) for p in prompts[20:]]
        return await asyncio.gather(*blocking, *waiting)

    with ThreadPoolExecutor(6) as pool:
        replies = asyncio.run(main(pool))
    engine.close()
    assert replies == [continuation(backend.script, prompt, 70) for prompt in prompts]
    assert backend.closed
    assert not any(thread.is_alive() for thread in backend.threads)


def test_a_timed_out_read_loses_nothing_and_the_engine_then_sleeps():
    backend = ScriptedBackend()
    engine = Engine(backend)
    gate = threading.Event()
    backend.before_step = lambda batch: gate.wait()

    async def main():
        job = submit(engine, [1], 100)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.read_async(job), 0.01)
        gate.set()
        while len(backend.batches) < 64:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        assert engine.stats().steps == 64  # paused, as nobody reads
        return await finish_async(engine, job)

    assert asyncio.run(main()) == continuation(backend.script, [1], 100)
    engine.close()


@pytest.mark.parametrize(("interval", "woken"), [(1e-9, list(range(1, 41))), (1e12, [1, 33, 40])])
def test_a_reader_is_woken_at_the_start_at_each_flush_and_at_the_end(monkeypatch, interval, woken):
    monkeypatch.setattr("runtime.engine.job._FLUSH_INTERVAL", interval)
    engine, steps = Engine(ScriptedBackend()), []
    job = submit(engine, [1], 40)
    for _ in woken:
        job.wake = lambda: steps.append(len(engine.backend.batches))
        engine.read(job)
        assert len(engine.backend.batches) == steps[-1]
    assert steps == woken


def test_a_lone_decode_is_planned_once_a_page_and_leaves_its_work_cached(monkeypatch):
    monkeypatch.setattr("runtime.engine.job._FLUSH_INTERVAL", 1e12)
    backend, plans, plan = ScriptedBackend(page_size=8), [], Scheduler.plan
    monkeypatch.setattr(Scheduler, "plan", lambda s: plans.append(backend.computed) or plan(s))
    engine = Engine(backend)
    ids, _ = complete(engine, [1, 2, 3], 20)
    assert ids == continuation(backend.script, [1, 2, 3], 20)
    assert plans == [0, 3, 8, 16]
    more, update = complete(engine, [1, 2, 3, *ids], 2)
    assert more == continuation(backend.script, [1, 2, 3, *ids], 2)
    assert update.cached_tokens == 22


@pytest.mark.parametrize("event", ["arrival", "cancel"])
def test_a_lone_decode_heeds_others_at_its_next_step(monkeypatch, event):
    monkeypatch.setattr("runtime.engine.job._FLUSH_INTERVAL", 1e12)
    backend = ScriptedBackend(page_size=64)
    engine = Engine(backend)
    job = submit(engine, [1], 9)

    def intrude(batch):
        if batch.past[0] == 4:
            submit(engine, [7, 7], 1) if event == "arrival" else engine.cancel(job)

    backend.before_step = intrude
    ids, _ = finish(engine, job)
    assert ids == continuation(backend.script, [1], 9 if event == "arrival" else 4)
    after = [3, 1, 1, 1] if event == "arrival" else []
    assert [len(batch.tokens) for batch in backend.batches] == [1] * 5 + after


def test_a_sampling_error_in_a_lone_decode_comes_after_its_tokens():
    engine = Engine(ScriptedBackend(lambda history: np.nan if len(history) == 4 else 7))
    job, ids = submit(engine, [1], 9), []
    with pytest.raises(ModelError):
        while True:
            ids += [token.id for token in engine.read(job).tokens]
    assert ids == [7] * 3
    assert engine.stats().pages_in_use == 0


def test_closing_waits_for_the_step_and_fails_the_reader():
    backend = ScriptedBackend()
    engine = Engine(backend)
    inside, gate = threading.Event(), threading.Event()
    backend.before_step = lambda batch: (inside.set(), gate.wait())
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(complete, engine, [1], 200)
        inside.wait()
        threading.Timer(0.05, gate.set).start()
        engine.close()
        with pytest.raises(ValueError, match="closed"):
            reader.result()
    assert len(backend.batches) == 1
    with pytest.raises(ValueError, match="closed"):
        submit(engine, [1], 1)

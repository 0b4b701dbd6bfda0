import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.engine import Engine
from runtime.engine.cache import pages
from support.engine_jobs import complete, finish, submit
from support.scripted_backend import ScriptedBackend, continuation


def ask(engine, prompt, count=1):
    """Checks the answer and the reported reuse, and gives the number of prompt tokens computed."""
    backend, before = engine.backend, engine.backend.computed
    ids, update = complete(engine, prompt, count)
    assert ids == continuation(backend.script, prompt, count)
    computed = backend.computed - before - (count - 1)
    assert update.cached_tokens == len(prompt) - computed
    return computed


@pytest.mark.parametrize("kept", [0, 1, 7, 8, 9, 16, 21, 39, 40])
def test_only_the_changed_tail_is_computed(kept):
    engine = Engine(ScriptedBackend())
    first = list(range(40))
    assert ask(engine, first) == 40
    ask(engine, range(500, 530))
    assert ask(engine, [*first[:kept], 900, 901, 902]) == 3
    assert ask(engine, first) == 1  # the edit spoiled nothing; the last token gives the logits


def test_the_next_turn_reuses_the_reply():
    engine = Engine(ScriptedBackend())
    prompt = list(range(13))
    reply, _ = complete(engine, prompt, 10)
    assert ask(engine, [*prompt, *reply, 5, 6]) == 3


def test_the_least_recently_used_text_is_evicted_from_its_end():
    engine = Engine(ScriptedBackend(context=64))
    old, recent = list(range(100, 124)), list(range(200, 224))
    ask(engine, recent)
    ask(engine, old)
    ask(engine, recent)
    ask(engine, range(300, 324))  # three pages, where two are free
    assert ask(engine, recent) == 1
    assert ask(engine, old) == 16  # one page for the new text, one to repeat `recent`


def test_a_full_pool_diverges_inside_its_last_page():
    engine = Engine(ScriptedBackend(context=32))
    ask(engine, range(31))
    assert ask(engine, [*range(27), 900, 901]) == 2


def test_low_pages_are_used_first_and_repeats_take_no_more():
    backend = ScriptedBackend()
    engine = Engine(backend)
    for _ in range(20):
        ask(engine, range(20), 6)
    assert engine.stats().pages_cached == 4
    assert max(batch.pages.max() for batch in backend.batches) <= 4


def test_a_lookup_does_not_read_every_cached_text(monkeypatch):
    engine, compared = Engine(ScriptedBackend(context=2048)), []
    for token in range(200):
        ask(engine, [7, token * 37 % 200, 8, 9])
    compare = pages.common_length
    monkeypatch.setattr(pages, "common_length", lambda *two: compared.append(two) or compare(*two))
    assert ask(engine, [7, 123, 8, 5, 6]) == 2
    assert len(compared) == 2


def test_requests_that_arrive_together_compute_their_common_start_once():
    backend = ScriptedBackend(context=160)
    engine = Engine(backend)
    prompts = [[*range(96), 500 + i] for i in range(4)]
    jobs = [submit(engine, prompt, 3) for prompt in prompts]
    for prompt, job in zip(prompts, jobs, strict=True):
        assert finish(engine, job)[0] == continuation(backend.script, prompt, 3)
    assert backend.computed == 96 + 4 * 3
    assert engine.stats().preemptions == 0


_ACTIONS = st.one_of(
    st.tuples(st.just("submit"), st.lists(st.integers(0, 1), min_size=1, max_size=22)),
    st.tuples(st.sampled_from(["read", "cancel", "extend"]), st.integers(0, 20)),
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(_ACTIONS, max_size=40), st.sampled_from([1, 3, 4]), st.sampled_from([1, 5, 32]))
def test_any_traffic_gives_right_answers_and_leaks_no_page(actions, page_size, chunk):
    # With two tokens in the vocabulary, texts share starts all the time.
    backend = ScriptedBackend(vocab_size=2, context=30, page_size=page_size, chunk=chunk)
    engine = Engine(backend, max_sequences=4)
    live = []
    for action, argument in actions:
        if action == "submit":
            live.append((submit(engine, argument, 8), argument, []))
        elif live:
            job, prompt, said = live[argument % len(live)]
            if action == "read":
                said += [token.id for token in engine.read(job).tokens]
            elif action == "cancel":
                engine.cancel(job)
            else:
                longer = (prompt + said)[:22]
                live.append((submit(engine, longer, 8), longer, []))
    for job, prompt, said in live:
        rest, update = finish(engine, job)
        count = len(said + rest) if update.finish_reason == "cancelled" else 8
        assert said + rest == continuation(backend.script, prompt, count)
    assert engine.stats().pages_in_use == 0
    ask(engine, [1] * 29)  # needs every page

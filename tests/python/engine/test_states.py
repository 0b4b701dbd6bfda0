"""Scheduling and the prefix cache for models with recurrent layers."""

import random

import numpy as np
import pytest

from runtime import LLM, Sampling
from runtime.engine import Engine
from runtime.engine.cache.states import PROMPT_TAIL
from support.engine_jobs import complete, finish, submit
from support.scripted_backend import ScriptedBackend, continuation
from support.tiny_models import tiny_model


class RecurrentBackend(ScriptedBackend):
    """A state is the text that led to it, which must be what the sequence's pages hold."""

    def __init__(self, state_count=32, **options):
        super().__init__(**options)
        self.state_count = state_count
        self._states = [None] * state_count

    def _step(self, batch):
        logits = super()._step(batch)
        for index, (source, target) in enumerate(batch.states):
            assert (batch.states == target).any(axis=1).sum() == 1, "a written slot is shared"
            past, text = batch.past[index], self.read_back(batch, 0, index).tolist()
            assert past == 0 or self._states[source] == text[:past]
            self._states[target] = text
        return logits


def cached_for(engine, prompt, count=5, **options):
    """Checks the reply, and gives it with the number of prompt tokens that were reused."""
    reply, update = complete(engine, prompt, count, **options)
    assert reply == continuation(engine.backend.script, prompt, count)
    return reply, update.cached_tokens


def test_a_new_turn_computes_only_what_is_new():
    engine, prompt = Engine(RecurrentBackend()), list(range(60))
    reply, _ = cached_for(engine, prompt)
    cached_for(engine, [500] * 30)  # an unrelated request
    assert cached_for(engine, prompt + reply + [7] * 20)[1] == len(prompt + reply) - 1
    regenerated, rewritten = prompt, prompt[:-4] + [9] * 30
    for turn in (regenerated, rewritten):
        assert cached_for(engine, turn)[1] == len(prompt) - PROMPT_TAIL
    assert cached_for(engine, prompt, scope="another")[1] == 0


def test_a_shared_start_is_kept_once_two_texts_have_parted_there():
    engine, start = Engine(RecurrentBackend()), list(range(43))
    assert [cached_for(engine, start + [n] * 30)[1] for n in (100, 101, 102)] == [0, 0, 43]


def test_requests_that_come_together_compute_their_shared_start_once():
    engine, start = Engine(backend := RecurrentBackend()), list(range(43))
    jobs = [submit(engine, start + [n] * 30, 1) for n in (100, 101, 102, 100)]
    assert [finish(engine, job)[1].cached_tokens for job in jobs] == [0, 43, 43, 73 - PROMPT_TAIL]
    assert backend.computed == 43 + 3 * 30 + PROMPT_TAIL


@pytest.mark.parametrize("windows", [[], [(9, 8)]])
@pytest.mark.parametrize(("slots", "context"), [(2, 256), (4, 96), (7, 128), (32, 96)])
def test_a_crowd_with_few_slots_and_pages(slots, context, windows):
    engine = Engine(RecurrentBackend(slots, context=context, windows=windows))
    draw = random.Random(slots)
    texts = [[1]]
    for _ in range(12):
        starts = [text[: draw.randint(1, 50)] for text in draw.choices(texts, k=6)]
        prompts = [start + draw.choices(range(3), k=draw.randint(0, 25)) for start in starts]
        jobs = [submit(engine, prompt, 18) for prompt in prompts]
        engine.read(jobs[0])
        engine.cancel(jobs[0])
        for prompt, job in zip(prompts[1:], jobs[1:], strict=True):
            reply, _ = finish(engine, job)
            assert reply == continuation(engine.backend.script, prompt, 18)
            texts.append(prompt + reply)
    assert engine.stats().cached_tokens > 0


def test_a_failed_step_leaves_no_snapshot():
    engine, prompt = Engine(backend := RecurrentBackend()), list(range(30))
    cached_for(engine, prompt)
    backend.before_step = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        complete(engine, prompt, 1)
    backend.before_step = lambda batch: None
    assert cached_for(engine, prompt)[1] == 0


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu"])
def test_a_real_state_goes_on_from_a_snapshot(device):
    model, greedy = tiny_model("qwen3next"), Sampling(temperature=0, max_tokens=6)
    with LLM(model.folder, device=device, threads=2) as llm:
        first = llm.generate(model.tokens[:40], greedy)
        turn = model.tokens[:40] + first.tokens + model.tokens[40:]
        second = llm.generate(turn, greedy)
        assert second.cached_tokens == 45
        fresh = llm.logits(turn + second.tokens)[len(turn) - 1 : -1]
    assert np.argmax(fresh, axis=1).tolist() == second.tokens

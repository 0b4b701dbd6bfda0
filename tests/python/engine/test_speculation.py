import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

from runtime.engine import Engine, Request, Sampling
from runtime.engine.sampling.sampler import Sampler
from runtime.engine.speculation.draft_model import DraftModel
from runtime.engine.speculation.lookup import Lookup, _longest_match
from runtime.engine.speculation.speculator import Speculator
from runtime.engine.speculation.step_costs import StepCosts
from support.engine_jobs import FreeRows, complete, finish, submit
from support.scripted_backend import ScriptedBackend, checksum_script, continuation


def speculating(backend, drafter=None, **options):
    return Engine(backend, speculator=Speculator(drafter or Lookup(), FreeRows()), **options)


def mostly_copying(history):
    """Repeats what came 9 tokens ago, but for a slip that depends on the whole history."""
    slip = checksum_script(1000)(history)
    return slip if slip % 7 == 0 or len(history) < 9 else history[-9]


def usually_agreeing(history):
    return 0 if len(history) % 11 == 0 else mostly_copying(history)


DRAFTERS = {
    "lookup": Lookup,
    "model": lambda: DraftModel(ScriptedBackend(usually_agreeing, chunk=4), 1000),
    "cramped model": lambda: DraftModel(ScriptedBackend(usually_agreeing, context=64), 1000),
    "model of fewer tokens": lambda: DraftModel(
        ScriptedBackend(lambda history: usually_agreeing(history) % 900, vocab_size=900), 1000
    ),
}


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_the_same_tokens_in_fewer_steps_and_a_cache_without_the_wrong_guesses(drafter):
    engine, prompt = speculating(ScriptedBackend(mostly_copying), DRAFTERS[drafter]()), range(12)
    expected = continuation(mostly_copying, prompt, 150)
    assert complete(engine, prompt, 100)[0] == expected[:100]
    stats = engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.steps == 100 - stats.accepted_tokens
    ids, update = complete(engine, [*prompt, *expected[:100]], 50)
    assert (ids, update.cached_tokens) == (expected[100:], 111)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("chunk", [1, 5, 64])
def test_requests_that_outgrow_the_cache_all_finish_right(drafter, chunk):
    backend = ScriptedBackend(mostly_copying, context=96, chunk=chunk)
    engine = speculating(backend, DRAFTERS[drafter]())
    prompts = [[*range(10), *range(i, 2 * i)] for i in range(6)]
    jobs = [submit(engine, prompt, None) for prompt in prompts]
    for prompt, job in zip(prompts, jobs, strict=True):
        assert finish(engine, job)[0] == continuation(mostly_copying, prompt, 96 - len(prompt))
    assert engine.stats().pages_in_use == 0
    assert (engine.stats().accepted_tokens > 0) == (chunk > 1)


def test_a_reply_ends_in_the_middle_of_a_right_draft():
    engine, prompt = speculating(ScriptedBackend(lambda h: h[-9])), [*range(9)] * 3
    ids, update = complete(engine, prompt, 50, stop_tokens=frozenset({5}))
    assert (ids, update.finish_reason, engine.stats().steps) == ([0, 1, 2, 3, 4], "stop", 3)
    ids, update = complete(engine, prompt, 4)
    assert (ids, update.finish_reason) == ([0, 1, 2, 3], "length")


def test_a_failure_in_the_middle_of_a_draft_keeps_the_tokens_before_it():
    engine = speculating(ScriptedBackend(lambda h: math.nan if h[-9:-8] == [4] else (h * 9)[-9]))
    job, ids = submit(engine, [*range(9)] * 3, 50), []
    with pytest.raises(Exception, match="logit of nan"):
        while True:
            ids += [token.id for token in engine.read(job).tokens]
    assert ids == [0, 1, 2, 3]


# The next token's weights, by the last one.
CHAIN = np.array([[1, 6, 2, 1], [2, 1, 5, 2], [4, 2, 1, 3], [3, 3, 3, 1]], np.float32)
REPEATING = [0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 0]


class NeverTwiceRunning:
    """A grammar with a state, which a guess must neither move nor get past."""

    def __init__(self):
        self.last = REPEATING[-1]

    def restrict(self, logits):
        logits[self.last] = -math.inf

    def accept(self, token):
        self.last = token


def markov_engine(speculate=True):
    backend = ScriptedBackend(lambda h: np.log(CHAIN[h[-1]]), vocab_size=4, context=128)
    return speculating(backend) if speculate else Engine(backend)


def sampled(engine, count, grammar=False, top_logprobs=None, **sampling):
    options = {"constraint": NeverTwiceRunning() if grammar else None, "top_logprobs": top_logprobs}
    job = engine.submit(Request(REPEATING, Sampling(max_tokens=count, **sampling), **options))
    tokens = []
    while True:
        tokens += (update := engine.read(job)).tokens
        if update.finish_reason:
            return tokens


def misfit(temperature, grammar):
    """Pearson's statistic for pairs of tokens against the chain's law, in standard deviations."""
    law = CHAIN.astype(float) ** (1 / temperature) * (1 - np.eye(4) * grammar)
    law /= law.sum(axis=1, keepdims=True)
    engine, pairs = markov_engine(), Counter()
    for seed in range(40):
        tokens = sampled(engine, 100, grammar, temperature=temperature, seed=seed)
        pairs.update(itertools.pairwise([REPEATING[-1], *(token.id for token in tokens)]))
    assert 500 < engine.stats().accepted_tokens < engine.stats().drafted_tokens - 500
    seen = np.array([[pairs[a, b] for b in range(4)] for a in range(4)])
    expected, possible = seen.sum(axis=1, keepdims=True) * law, law > 0
    assert not seen[~possible].any()
    statistic = ((seen - expected)[possible] ** 2 / expected[possible]).sum()
    freedom = possible.sum() - 4
    return (statistic - freedom) / math.sqrt(2 * freedom)


@pytest.mark.parametrize(("temperature", "grammar"), [(1, False), (0.6, False), (2, True)])
def test_sampled_text_keeps_its_distribution(temperature, grammar):
    assert misfit(temperature, grammar) < 4


def test_that_statistic_catches_a_biased_verifier(monkeypatch):
    def gives_a_guess_a_second_chance(self, rows, draft):
        for logits, guess in zip(rows, [*draft, None], strict=True):
            token = self.sample(logits.copy())
            if guess is not None and token.id != guess:
                token = self.sample(logits)
            yield token
            if token.id != guess:
                return

    monkeypatch.setattr(Sampler, "verify", gives_a_guess_a_second_chance)
    assert misfit(1, False) > 8


def test_a_seed_gives_the_same_reply_with_filters_penalties_and_a_grammar():
    options = {"temperature": 1.3, "top_p": 0.9, "frequency_penalty": 0.05, "top_logprobs": 2}
    engine = markov_engine()
    for seed in range(5):
        plain = sampled(markov_engine(False), 60, True, seed=seed, **options)
        assert sampled(engine, 60, True, seed=seed, **options) == plain
    assert engine.stats().accepted_tokens > 30


def test_lookup_finds_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("abc", k=rng.randrange(1, 40)))
        matches = [
            (length, end)
            for end in range(1, len(text))
            for length in range(1, end + 1)
            if text.endswith(text[end - length : end])
        ]
        assert _longest_match(text) == max(matches, default=(0, len(text)))


class Simulated(StepCosts):
    """A machine on which a step of some rows takes `seconds(rows)`, give or take a tenth."""

    def __init__(self, seconds):
        super().__init__(lambda rows: 1)
        self.seconds, self.elapsed, self._random = seconds, 0, random.Random(0)

    def observe(self, sequences, rows, seconds):
        self.elapsed += self.seconds(rows)
        super().observe(sequences, rows, self.seconds(rows) * self._random.uniform(0.9, 1.1))


def speed_up(script, seconds, drafter=None):
    costs, backend = Simulated(seconds), ScriptedBackend(script, context=512, chunk=64)
    engine = Engine(backend, speculator=Speculator(drafter or Lookup(), costs))
    assert len(complete(engine, range(12), 400)[0]) == 400
    return 399 * seconds(1) / costs.elapsed, engine.stats()


def test_drafts_grow_where_rows_are_cheap_and_shrink_where_they_wake_more_experts():
    dense, on_dense = speed_up(mostly_copying, lambda rows: 1 + rows / 50)
    sparse, on_sparse = speed_up(mostly_copying, lambda rows: rows**0.7)
    assert dense > 2 and sparse > 1.02
    assert on_dense.drafted_tokens > 2 * on_sparse.drafted_tokens


@pytest.mark.parametrize(
    ("script", "seconds"),
    [
        (checksum_script(30), lambda rows: 0.8 + rows / 5),
        (mostly_copying, lambda rows: rows),
    ],
    ids=["wrong guesses", "no spare arithmetic"],
)
def test_drafting_stops_when_it_does_not_pay(script, seconds):
    assert speed_up(script, seconds)[0] > 0.97


def test_an_unexpected_cost_is_learned_within_one_reply():
    costs = Simulated(lambda rows: 1 if rows == 1 else 6)
    backend = ScriptedBackend(mostly_copying, context=512)
    engine = Engine(backend, speculator=Speculator(Lookup(), costs))
    complete(engine, range(12), 400)
    costs.elapsed = 0
    complete(engine, range(20, 32), 400)
    assert 399 / costs.elapsed > 0.97


def test_slow_first_steps_and_a_stall_do_not_end_drafting():
    seen, steps = set(), itertools.count()

    class Stalling(Simulated):
        def observe(self, sequences, rows, seconds):
            stalls = (rows - 1).bit_length() not in seen or next(steps) == 20
            seen.add((rows - 1).bit_length())
            StepCosts.observe(self, sequences, rows, 100 if stalls else self.seconds(rows))

    costs = Stalling(lambda rows: 1 + rows / 50)
    engine = Engine(ScriptedBackend(mostly_copying), speculator=Speculator(Lookup(), costs))
    complete(engine, range(12), 200)
    assert engine.stats().steps < 100 and costs.relative(1, 4) < 1.3


def test_a_useless_draft_model_is_seldom_run():
    draft = ScriptedBackend(lambda history: 0, context=512, chunk=512)
    speed_up(mostly_copying, lambda rows: 0.7 + 0.3 * rows, DraftModel(draft, 1000))
    assert 0 < sum(batch.past[0] > 100 for batch in draft.batches) <= 4  # in 300 tokens


def test_a_draft_model_shares_its_cache_only_within_a_scope():
    model = DraftModel(ScriptedBackend(lambda history: 0, context=512, chunk=512), 1000)

    def computed(scope):
        before, guesser = model.backend.computed, model.follow(scope)
        guesser.guess([7] * 100, 1, 1.0, 0.0)
        guesser.close()
        return model.backend.computed - before

    assert [computed(scope) for scope in ("ours", "theirs", "ours")] == [100, 100, 1]


def test_a_mixture_of_experts_expects_drafts_to_cost_more():
    dense, sparse = StepCosts(lambda rows: 1), StepCosts(lambda rows: 1 - (1 - 8 / 256) ** rows)
    assert dense.relative(1, 4) < 1.2 and sparse.relative(1, 4) > 3.5

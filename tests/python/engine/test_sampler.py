from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from runtime.engine import Request, Sampling
from runtime.engine.sampling.candidates import Candidates, best_of
from runtime.engine.sampling.sampler import Sampler
from runtime.errors import ModelError

_WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def random_logits(vocab_size, spread=3.0, seed=0):
    return np.random.default_rng(seed).normal(0, spread, vocab_size).astype(np.float32)


def probabilities(sampler, logits):
    ids, weights = sampler.distribution(logits.copy())
    dense = np.zeros(len(logits))
    dense[ids] = weights / np.sum(weights, dtype=np.float64)
    return dense


def force(sampler, token, vocab_size):
    logits = np.full(vocab_size, -np.inf, np.float32)
    logits[token] = 1
    assert sampler.sample(logits).id == token


@pytest.mark.parametrize(("vocab_size", "spread"), [(50, 3), (5003, 0.5), (49152, 3), (151_936, 5)])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"top_k": 1},
        {"temperature": 1.5, "top_k": 40},
        {"top_k": 3000},
        {"top_k": 300, "top_p": 0.8},
        {"top_p": 0.0},
        {"temperature": 0.6, "top_p": 0.95},
        {"temperature": 1.3, "min_p": 0.05},
        {"top_p": 0.6, "min_p": 0.02},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
def test_filters_match_transformers(vocab_size, spread, settings):
    logits = random_logits(vocab_size, spread)
    logits[-1] = logits.max() - 0.25  # a likely token past the last whole group
    scores = torch.tensor(logits[None], dtype=torch.float64)
    for name, value in settings.items():
        scores = _WARPERS[name](value)(None, scores)
    ours = probabilities(Sampler(Request([0], Sampling(**settings))), logits)
    np.testing.assert_allclose(ours, scores.softmax(-1)[0].numpy(), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("tied", [5, 3000])
def test_tokens_that_tie_at_the_edge_all_stay(tied):
    logits = np.zeros(4000, np.float32)
    logits[:tied] = 1
    ours = probabilities(Sampler(Request([0], Sampling(top_k=2, top_p=0.5))), logits)
    np.testing.assert_allclose(ours, logits / tied)


def test_the_repetition_penalty_matches_transformers():
    prompt, reply = [3, 4, 4, 9, 11], [4, 20, 20, 31]
    logits = random_logits(50)
    assert logits[prompt + reply].min() < 0 < logits[prompt + reply].max()
    sampler = Sampler(Request(prompt, Sampling(repeat_penalty=1.7)))
    for token in reply:
        force(sampler, token, 50)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    expected = penalty(torch.tensor([prompt + reply]), torch.tensor(logits[None]))
    np.testing.assert_allclose(probabilities(sampler, logits), expected.softmax(-1)[0], rtol=1e-4)


def test_frequency_and_presence_cover_the_reply_only():
    sampling = Sampling(repeat_penalty=2, frequency_penalty=0.5, presence_penalty=0.25)
    sampler = Sampler(Request([0, 1], sampling, logit_bias={4: 3}))
    for token in [1, 2, 2]:
        force(sampler, token, 5)
    expected = np.exp([2, 2 - 0.5 - 0.25, 2 - 1 - 0.25, 4, 7])
    ours = probabilities(sampler, np.full(5, 4, np.float32))
    np.testing.assert_allclose(ours, expected / expected.sum(), rtol=1e-5)


@pytest.mark.parametrize("size", [7, 2000])
def test_draws_follow_the_weights_and_skip_empty_ones(size):
    weights = np.zeros(size, np.float32)
    places = [1, 2, size // 2, size - 2]
    weights[places] = [0.5, 1, 0.25, 0.25]
    draw = Candidates(np.arange(size), weights if size > 7 else weights.tolist()).draw
    drawn = [draw((i + 0.5) / 80) for i in range(80)]
    assert drawn == np.repeat(places, [20, 40, 10, 10]).tolist()
    assert [draw(0.0), draw(1 - 2**-53)] == [1, size - 2]


def test_a_seed_fixes_the_draws():
    def draws(seed):
        sampler = Sampler(Request([0], Sampling(seed=seed)))
        return [sampler.sample(random_logits(3000, 1)).id for _ in range(10)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)


@pytest.mark.parametrize("settings", [{"top_k": 40}, {"top_p": 0.99}, {"min_p": 1e-9}, {}], ids=str)
def test_a_constraint_is_obeyed_and_told_of_each_token(settings):
    def restrict(logits):
        logits[:] = -np.inf
        logits[[5, 4000]] = 0

    accepted = []
    constraint = SimpleNamespace(restrict=restrict, accept=accepted.append)
    sampler = Sampler(Request([0], Sampling(seed=0, **settings), constraint=constraint))
    drawn = [sampler.sample(random_logits(5000)).id for _ in range(20)]
    assert set(drawn) == {5, 4000}
    assert accepted == drawn


def test_banning_every_token_is_an_error():
    sampler = Sampler(Request([0], Sampling(), logit_bias={0: -np.inf, 1: -np.inf}))
    with pytest.raises(ValueError, match="no token"):
        sampler.sample(np.zeros(2, np.float32))


def test_logprobs_are_the_models_own():
    logits = random_logits(5000)
    request = Request([0], Sampling(temperature=0.1), logit_bias={7: 100}, top_logprobs=5)
    token = Sampler(request).sample(logits.copy())
    expected = torch.tensor(logits).log_softmax(-1)
    values, ids = expected.topk(5)
    assert token.id == 7
    assert token.logprobs.chosen == pytest.approx(expected[7].item(), abs=1e-5)
    assert list(token.logprobs.top) == ids.tolist()
    assert list(token.logprobs.top.values()) == pytest.approx(values.tolist(), abs=1e-5)


@pytest.mark.parametrize("size", [1, 63, 64, 200, 5000])
@pytest.mark.parametrize("count", [1, 3, 40, 300])
@pytest.mark.parametrize("masked", [0, 0.99])
def test_the_best_logits_are_those_of_a_full_sort_with_their_ties(size, count, masked):
    logits = random_logits(size).round(1)
    logits[1:][np.random.default_rng(1).random(size - 1) < masked] = -np.inf
    least = np.sort(logits[np.isfinite(logits)])[::-1][:count][-1]
    ids = np.flatnonzero(logits >= least)
    assert best_of(logits, count) == (ids.tolist(), logits[ids].tolist())


@pytest.mark.parametrize("place", [0, 37, 130, 999])
def test_a_nan_is_found_among_low_logits(place):
    logits = random_logits(1000)
    logits[500], logits[place] = 100, np.nan
    with pytest.raises(ModelError, match="nan"):
        best_of(logits, 1)


@pytest.mark.parametrize(
    ("rest", "one", "error", "cause"),
    [
        (0, np.nan, ModelError, "nan"),
        (0, np.inf, ModelError, "inf"),
        (-np.inf, -np.inf, ValueError, "no token"),
    ],
)
def test_top_k_names_what_keeps_it_from_choosing(rest, one, error, cause):
    logits = np.full(1000, rest, np.float32)
    logits[130] = one
    with pytest.raises(error, match=cause):
        Sampler(Request([0], Sampling(top_k=40))).sample(logits)

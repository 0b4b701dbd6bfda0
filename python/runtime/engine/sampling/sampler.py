"""Chooses one request's tokens."""

import random
from collections.abc import Iterator

import numpy as np

from runtime.engine.sampling.candidates import Candidates, Filters, best_of, narrow
from runtime.engine.sampling.logprobs import score
from runtime.engine.sampling.request import SamplingRequest, Token
from runtime.graph.weight import Floats

_GREEDY_BELOW = 1e-5  # a lower temperature changes no choice, and dividing by it may overflow


class Sampler:
    def __init__(self, request: SamplingRequest) -> None:
        self._request = request
        settings = request.sampling
        self._filters = Filters(
            1.0 if settings.temperature is None else settings.temperature,
            settings.top_k or 0,
            1.0 if settings.top_p is None else settings.top_p,
            settings.min_p or 0.0,
        )
        self._random = random.Random(settings.seed)
        self._penalties = _Penalties(request)
        self._biased = np.array(list(request.logit_bias), np.intp)
        self._biases = np.array(list(request.logit_bias.values()), np.float32)

    def verify(self, rows: Floats, draft: list[int]) -> Iterator[Token]:
        """Draws a token from each row, for as long as the draft has guessed the one before.

        The draft has no say in a draw, only in whether the next row is usable. So the tokens, and
        the random numbers that they take, are those of plain decoding. Overwrites `rows`.
        """
        for row, guess in enumerate([*draft, None]):
            yield (token := self.sample(rows[row]))
            if token.id != guess or token.id in self._request.stop_tokens:
                return

    def sample(self, logits: Floats) -> Token:
        """Draws the next token, and takes it into account from here on. Overwrites `logits`."""
        request, top = self._request, self._request.top_logprobs
        untouched = logits if top is None else logits.copy()
        token = self.distribution(logits).draw(self._random.random())
        self._penalties.count(token)
        if request.constraint and token not in request.stop_tokens:
            request.constraint.accept(token)
        return Token(token, None if top is None else score(untouched, token, top))

    def distribution(self, logits: Floats) -> Candidates:
        """The tokens that may come next. Overwrites `logits`."""
        if len(self._biased):
            logits[self._biased] += self._biases
        self._penalties.apply(logits)
        if constraint := self._request.constraint:
            constraint.restrict(logits)
        if self._filters.temperature < _GREEDY_BELOW:
            return Candidates(best_of(logits, 1)[0][:1], [1.0])
        return narrow(logits, self._filters)


class _Penalties:
    """Keeps one slot for each distinct token seen, so that a step touches only those logits."""

    def __init__(self, request: SamplingRequest) -> None:
        self._repeat = request.sampling.repeat_penalty or 1.0
        self._presence = request.sampling.presence_penalty or 0.0
        self._frequency = request.sampling.frequency_penalty or 0.0
        self._active = bool(self._repeat != 1 or self._presence or self._frequency)
        counts_prompt = self._repeat != 1 and request.embeddings is None
        seen = dict.fromkeys(request.prompt if counts_prompt else ())
        self._slots = {token: slot for slot, token in enumerate(seen)}
        self._ids = np.array(list(seen), np.intp)
        self._counts = np.zeros(len(seen), np.float32)  # in the reply alone

    def count(self, token: int) -> None:
        if not self._active:
            return
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._ids):
            self._ids = np.append(self._ids, token)
            self._counts = np.append(self._counts, np.float32(0))
        self._counts[slot] += 1

    def apply(self, logits: Floats) -> None:
        if not self._slots:
            return
        seen = logits[self._ids]
        if self._repeat != 1:
            seen = np.where(seen > 0, seen / self._repeat, seen * self._repeat)
        if self._presence or self._frequency:
            seen -= self._frequency * self._counts + self._presence * np.sign(self._counts)
        logits[self._ids] = seen

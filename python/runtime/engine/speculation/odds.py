"""Guesses, and how likely each is to be right."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from operator import mul

_PRIOR_WEIGHT, _MEMORY = 6, 32  # in guesses
# The kind of a model's guess is the probability that it gives it, cut at these.
_CONFIDENCES = (0.3, 0.5, 0.7, 0.9, 0.98)
CONFIDENCE_PRIORS = (0.25, 0.4, 0.55, 0.7, 0.88, 0.96)

# A token and its kind. Guesses of one kind are right about equally often.
Guess = tuple[int, int]


def kind_of(confidence: float) -> int:
    return bisect_right(_CONFIDENCES, confidence) if math.isfinite(confidence) else 0


def best_rate(reaches: list[float], price: float, overhead: float = 0.0) -> float:
    """Tokens for the time of a plain step, if the best number of these guesses is taken."""
    totals = accumulate(reaches, initial=1.0)
    return max(total / (1 + overhead + taken * price) for taken, total in enumerate(totals))


class Odds:
    """How often each kind of guess has lately been right, when those before it were."""

    def __init__(self, priors: Iterable[float]) -> None:
        self.chances = list(priors)
        self._weights = [_PRIOR_WEIGHT] * len(self.chances)

    def reaches(self, guesses: list[Guess]) -> list[float]:
        """For each guess, the chance that it and all before it are right."""
        return list(accumulate([self.chances[kind] for _, kind in guesses], mul))

    def score(self, guesses: list[Guess], truth: list[int]) -> None:
        """A guess that no step verified is scored too, if the text has reached it."""
        for (token, kind), actual in zip(guesses, truth, strict=False):
            self._weights[kind] = min(self._weights[kind] + 1, _MEMORY)
            self.chances[kind] += ((token == actual) - self.chances[kind]) / self._weights[kind]
            if token != actual:
                return

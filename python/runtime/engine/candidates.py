"""Narrows a row of logits to the tokens that may be drawn, with few passes over the vocabulary.

The filters act in transformers' order: temperature, top-k, top-p, min-p. Ties stay together.

A step flushes the CPU's caches, after which each distinct numpy function costs tens of
microseconds. So a few candidates are handled as lists, and only many as arrays.
"""

import math
from bisect import bisect_left, bisect_right
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.graph.weight import Floats

Ids = NDArray[np.intp]

_FEW = 256
_GROUPS = 1024
_LOWEST = float(np.finfo(np.float32).min)


class Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Candidates(NamedTuple):
    """Tokens and their relative weights."""

    ids: list[int] | Ids
    weights: list[float] | Floats

    def draw(self, uniform: float) -> int:
        """The token at which the running share of the weight passes `uniform`, in [0, 1)."""
        weights, start = self.weights, 0
        if not isinstance(weights, list):  # a running sum is slow, so find the block first
            sums = np.add.reduceat(weights, np.arange(0, len(weights), _FEW))
            block, uniform = _locate(sums.tolist(), uniform)
            start = block * _FEW
            weights = weights[start : start + _FEW].tolist()
        return int(self.ids[start + _locate(weights, uniform)[0]])


def _locate(weights: list[float], uniform: float) -> tuple[int, float]:
    """The index, which never has weight 0, and how far into its weight the point lies."""
    starts = list(accumulate(weights, initial=0.0))
    point = min(uniform * starts[-1], math.nextafter(starts[-1], 0))
    index = bisect_right(starts, point) - 1
    return index, (point - starts[index]) / weights[index]


def contenders(logits: Floats, count: int) -> Ids:
    """The ids of the `count` highest logits and of a few more, masked ones aside."""
    groups = max(_GROUPS, 2 * count)
    floor = _LOWEST
    if whole := len(logits) // groups * groups:
        # At least `count` logits reach the count-th best of the groups' maxima.
        maxima = np.maximum.reduce(logits[:whole].reshape(-1, groups))
        maxima.partition(-count)
        floor = max(floor, maxima.item(-count))
    return (logits >= floor).nonzero()[0]


def narrow(logits: Floats, best: float, filters: Filters) -> Candidates:
    """`best` is the highest logit."""
    if filters.top_k:
        ids = contenders(logits, filters.top_k)
    elif filters.min_p and filters.top_p == 1:  # top-p would need the weight of what min-p drops
        floor = best + filters.temperature * math.log(filters.min_p)
        ids = (logits >= max(floor, _LOWEST)).nonzero()[0]
    else:
        return _filter_many(_all_ids(len(logits)), logits, best, filters)
    if len(ids) <= _FEW:
        return _filter_few(ids.tolist(), logits[ids].tolist(), best, filters)
    return _filter_many(ids, logits[ids], best, filters)


@cache
def _all_ids(vocab_size: int) -> Ids:
    return np.arange(vocab_size)


def _filter_few(ids: list[int], logits: list[float], best: float, filters: Filters) -> Candidates:
    temperature, top_k, top_p, least = filters
    weights = [math.exp((logit - best) / temperature) for logit in logits]
    ranked = sorted(weights, reverse=True)
    if 0 < top_k < len(ranked):
        ranked = [weight for weight in ranked if weight >= ranked[top_k - 1]]
    sums = list(accumulate(ranked))
    least = max(least, ranked[bisect_left(sums, top_p * sums[-1])])
    return Candidates(ids, [weight if weight >= least else 0.0 for weight in weights])


def _filter_many(ids: Ids, logits: Floats, best: float, filters: Filters) -> Candidates:
    temperature, top_k, top_p, least = filters
    weights = logits - best
    weights *= 1 / temperature
    np.exp(weights, out=weights)
    if 0 < top_k < len(weights):
        weights[logits < np.partition(logits, -top_k)[-top_k]] = 0
    if top_p < 1:
        least = max(least, _nucleus_edge(weights, top_p))
    if not least:
        return Candidates(ids, weights)
    kept = (weights >= least).nonzero()[0]
    return Candidates(ids[kept], weights[kept])


def _nucleus_edge(weights: Floats, top_p: float) -> float:
    """The least weight in the smallest set of best tokens that holds `top_p` of the total."""
    wanted = top_p * float(weights.sum())
    for floor in (1e-2, 1e-4, 1e-6, 0):  # sort no more of the tail than the nucleus may reach
        head = weights[weights > floor]
        if head.sum() >= wanted:
            break
    head = np.sort(head)[::-1]
    edge = int(head.cumsum(dtype=np.float64).searchsorted(wanted))
    return float(head[min(edge, len(head) - 1)])

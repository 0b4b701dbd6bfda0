"""Narrows a row of logits to the tokens that may be drawn, with few passes over the vocabulary.

The filters act in transformers' order: temperature, top-k, top-p, min-p. Ties stay together.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from runtime.graph.weight import Floats

Ids = NDArray[np.intp]

_GROUPS = 1024
_DRAW_BLOCK = 512
_LEAST_WEIGHT = 1e-30  # relative to the best token's; no draw of 53 bits could land on less
_LOWEST = float(np.finfo(np.float32).min)


def best_ids(logits: Floats, count: int) -> Ids:
    """The ids of the `count` highest logits and any that tie with them, masked ones aside."""
    groups = max(_GROUPS, 2 * count)
    whole = len(logits) // groups * groups
    # At least `count` logits reach the count-th best of the groups' maxima, and few more do.
    maxima = logits[:whole].reshape(-1, groups).max(axis=0) if whole else logits
    ids = (logits >= _nth_best(maxima, count)).nonzero()[0]
    if len(ids) > count:
        found = logits[ids]
        ids = ids[found >= _nth_best(found, count)]
    return ids


def _nth_best(values: Floats, count: int) -> float:
    if count > len(values):
        return _LOWEST
    return max(float(np.partition(values, -count)[-count]), _LOWEST)


def candidates(
    logits: Floats, best: float, temperature: float, top_k: int, top_p: float, min_p: float
) -> tuple[Ids, Floats]:
    """Token ids in rising order and their relative weights. `best` is the highest logit."""
    if top_k:
        ids = best_ids(logits, top_k)
        logits = logits[ids]
    elif min_p and top_p == 1:  # top-p would need the weight of what min-p drops
        ids = (logits >= max(best + temperature * math.log(min_p), _LOWEST)).nonzero()[0]
        logits = logits[ids]
    else:
        ids = _all_ids(len(logits))
    weights = logits - best
    weights *= 1 / temperature
    np.exp(weights, out=weights)
    least = max(min_p, _nucleus_edge(weights, top_p) if top_p < 1 else 0)
    if not least:
        return ids, weights
    kept = (weights >= least).nonzero()[0]
    return ids[kept], weights[kept]


@cache
def _all_ids(vocab_size: int) -> Ids:
    return np.arange(vocab_size)


def _nucleus_edge(weights: Floats, top_p: float) -> float:
    """The least weight in the smallest set of best tokens that holds `top_p` of the total."""
    wanted = top_p * float(weights.sum())
    head = weights
    if len(weights) > _GROUPS:  # sort no more of the tail than the nucleus may reach
        for floor in (1e-2, 1e-4, 1e-6, _LEAST_WEIGHT):
            head = weights[weights >= floor]
            if head.sum() >= wanted:
                break
    head = np.sort(head)[::-1]
    edge = int(head.cumsum(dtype=np.float64).searchsorted(wanted))
    return float(head[min(edge, len(head) - 1)])


def draw(weights: Floats, uniform: float) -> int:
    """The index at which the running share of the total weight passes `uniform`, in [0, 1)."""
    start = 0
    if len(weights) > _DRAW_BLOCK:  # a running sum is slow, so find the block first
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _DRAW_BLOCK))
        block, uniform = _locate(sums, uniform)
        start = block * _DRAW_BLOCK
    return start + _locate(weights[start : start + _DRAW_BLOCK], uniform)[0]


def _locate(weights: Floats, uniform: float) -> tuple[int, float]:
    """The index, which never has weight 0, and how far into its weight the point lies."""
    ends = weights.cumsum(dtype=np.float64)
    total = float(ends[-1])
    point = min(uniform * total, math.nextafter(total, 0))
    index = int(ends.searchsorted(point, "right"))
    begin = float(ends[index - 1]) if index else 0.0
    return index, (point - begin) / float(weights[index])

"""The part of `reference.py` that decides what each token sees of a cache.

Every cache holds a row for each token here, and masks do the rest.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph import ops

Array = NDArray[Any]


def visible(cache: ops.Cache, length: int) -> Array:
    """[query, key]"""
    in_window = np.tri(length) > np.tri(length, k=-(cache.window or length))
    return np.asarray(in_window & (np.arange(1, length + 1) % cache.period == 0))


def visible_to_blocks(op: ops.Attend, length: int) -> list[Array]:
    """[query, key] in each cache, if the text comes a block at a time."""
    ages = (np.arange(length) // op.block * op.block)[:, None] - np.arange(length)
    return [(ages > 0) & (ages <= (op.cache.window or length)), (ages <= 0) & (ages > -op.block)]


def compress(op: ops.Compress, raw: Array) -> Array:
    """From and to [sequence, position, column]."""
    out = np.zeros((*raw.shape[:2], op.width), raw.dtype)
    values, logits = np.split(raw, [op.runs * op.width], axis=2)
    if op.bias:
        logits = logits + op.bias.floats()[np.arange(raw.shape[1]) % op.period]
    for end in range(op.period, raw.shape[1] + 1, op.period):
        tokens = np.arange(max(0, end - op.raw.window), end)[:, None]
        columns = (tokens - end + op.raw.window) // op.period * op.width + np.arange(op.width)
        picked = values[:, tokens, columns]
        scores = logits[:, tokens, columns] if logits.size else np.zeros_like(picked)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        out[:, end - 1] = np.average(picked, axis=1, weights=weights)
    return out


def span_scores(op: ops.Select, query: Array, keys: Array, *others: Array) -> Array:
    """From [sequence, position, column] to [sequence, group, position, span].

    A span that a token cannot choose has -inf, and one that it must has inf. `others` are the
    heads' weights and the mask of the candidates, if the op has them.
    """
    (sequences, length, _), spans = query.shape, keys.shape[1] // op.span + 1
    heads = query.reshape(sequences, length, op.groups, -1, op.keys.width)
    products = np.einsum("sqghc,skc->sqghk", heads, keys)
    products = products.clip(min=0) if op.relu else products
    if op.head_weights:
        products = products * others[0].reshape(*heads.shape[:-1], 1)
    sums = products.sum(axis=3).swapaxes(1, 2)
    if op.within:
        sums = np.where(others[-1], sums, np.finfo(sums.dtype).min)
    scores = np.full((sequences, op.groups, length, spans * op.span), -np.inf)
    scores[..., :length] = np.where(visible(op.keys, length), sums, -np.inf)
    best = scores.reshape(*scores.shape[:-1], spans, op.span).max(axis=-1)
    is_open = best > -np.inf
    is_local = np.arange(spans) >= is_open.sum(axis=-1, keepdims=True) - op.local
    return np.where(is_open & is_local, np.inf, best)


def select(op: ops.Select, *inputs: Array) -> Array:
    """[sequence, group, query, key]: whether the choice lets a key through."""
    scores = span_scores(op, *inputs)
    ranks = np.argsort(-scores, kind="stable").argsort()
    kept = (ranks < op.top_k) | (scores == -np.inf)
    return np.asarray(kept.repeat(op.span, axis=-1)[..., : scores.shape[2]])

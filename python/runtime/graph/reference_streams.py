"""The reference's ops on several residual streams, and the functions that it shares with them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph import ops

Rows = NDArray[Any]  # [tokens, width]


def on_streams(op: ops.Op, *xs: Rows) -> Rows:
    tokens = len(xs[0])
    match op:
        case ops.WriteStreams(count=n):
            streams, weights = xs[0].reshape(tokens, n, -1), xs[2].reshape(tokens, -1, n)
            if weights.shape[1] > 1:
                streams = weights[:, 1:].mT @ streams
            result = streams + weights[:, 0, :, None] * xs[1][:, None]
        case ops.ReadStreams(count=n):
            streams, weights = (x.reshape(tokens, n, -1) for x in (np.hstack(xs[:-1]), xs[-1]))
            result = (streams * (weights if op.by.width == n else sigmoid(weights))).sum(axis=1)
        case ops.HyperWeights():
            result = _hyper_weights(op, xs[0])
        case ops.StreamScores():
            result = softmax(unit_rms(np.stack(xs, axis=1), op.eps) @ op.query.floats())
        case ops.MatchGate():
            match = (xs[0] * xs[1]).reshape(tokens, -1, op.value.width).sum(axis=2, keepdims=True)
            root = np.sqrt(np.abs(match / op.value.width**0.5).clip(min=1e-6))
            result = sigmoid(np.sign(match) * root) * xs[2][:, None]
        case _:
            raise NotImplementedError(type(op).__name__)
    return np.asarray(result.reshape(tokens, -1))


def _hyper_weights(op: ops.HyperWeights, streams: Rows) -> Rows:
    n, products = op.count, unit_rms(streams, op.norm_eps) @ op.projection.floats().T
    logits = products * op.scale.floats().repeat(op.runs) + op.bias.floats()
    to_read = sigmoid(logits[:, :n]) + op.eps
    if op.width == n:
        return to_read
    matrix = softmax(logits[:, 2 * n :].reshape(-1, n, n)) + op.eps
    for axis in ((1, 2) * op.iterations)[:-1]:
        matrix /= matrix.sum(axis=axis, keepdims=True) + op.eps
    return np.hstack([to_read, 2 * sigmoid(logits[:, n : 2 * n]), matrix.reshape(-1, n * n)])


def unit_rms(x: Rows, eps: float) -> Rows:
    return np.asarray(x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + eps))


def sigmoid(x: Rows) -> Rows:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def softmax(x: Rows) -> Rows:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))

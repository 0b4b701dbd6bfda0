"""Runs a graph in numpy to learn how large each channel's activations get.

Every op handles all tokens before the next starts, so one matrix is in memory at a time.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from runtime.graph import Graph, Weight, ops
from runtime.graph.weight import Floats
from runtime.progress import Progress

MAX_TOKENS = 8192
MIN_TOKENS = 64
_WINDOW = 512
_COMMON_TOKENS = 32  # seen by every expert, so that a rarely chosen one is measured too

# For a norm's weight, the peaks of its output; for a down projection, those of its input.
Peaks = dict[Weight, Floats]


def activation_peaks(
    graph: Graph, lead: list[int], tokens: list[int], progress: Progress | None = None
) -> Peaks:
    """The first `MAX_TOKENS` tokens are cut into equal windows, which each start with `lead`."""
    if len(tokens) < MIN_TOKENS:
        raise ValueError(f"the calibration text has {len(tokens)} tokens; {MIN_TOKENS} are needed")
    tokens = tokens[:MAX_TOKENS]
    count = -(-len(tokens) // max(1, min(_WINDOW, graph.context_length) - len(lead)))
    length = len(tokens) // count
    run = _Run(np.array([lead + tokens[i * length :][:length] for i in range(count)]))

    last_norm = max(i for i, op in enumerate(graph.ops) if isinstance(op, ops.RmsNorm))
    users = Counter(source for op in graph.ops for source in op.inputs)
    values: dict[ops.Op, Floats] = {}
    for index, op in enumerate(graph.ops[: last_norm + 1]):
        values[op] = run.evaluate(op, *(values[source] for source in op.inputs))
        users.subtract(op.inputs)
        values = {source: value for source, value in values.items() if users[source]}
        if progress:
            progress("Calibrating", index, last_norm)
    return run.peaks


class _Run:
    def __init__(self, windows: NDArray[np.int64]) -> None:
        self._windows = windows
        self.peaks: Peaks = {}

    def evaluate(self, op: ops.Op, *inputs: Floats) -> Floats:
        """One row for each token of each window."""
        match op, inputs:
            case ops.Embed() as op, ():
                return np.vstack(
                    [op.table.read_floats(t, t + 1) for t in self._windows.ravel().tolist()]
                )
            case ops.Add(), [left, right]:
                return left + right
            case ops.Scale() as op, [x]:
                return x * np.float32(op.factor)
            case ops.SigmoidGate(), [x, logit]:
                return x * _sigmoid(logit)
            case ops.OutputRows(), [x]:
                return x
            case ops.RmsNorm() as op, [x]:
                heads = x.reshape(-1, op.weight.columns)
                size = np.sqrt(np.square(heads).mean(axis=1, keepdims=True) + op.eps)
                normed: Floats = heads / size * op.weight.floats()
                self.peaks[op.weight] = np.abs(normed).max(axis=0)
                return normed.reshape(x.shape)
            case ops.Linear() as op, [x]:
                if isinstance(op.x, ops.GatedActivation):
                    self.peaks[op.weight] = np.abs(x).max(axis=0)
                return _linear(x, op.weight, op.bias)
            case ops.GatedActivation() as op, [x]:
                return _gated(_linear(x, op.gate, op.gate_bias), _linear(x, op.up, op.up_bias))
            case ops.Attention() as op, [query, key, value]:
                query, key = self._heads(query, op.heads), self._heads(key, op.kv_heads)
                if op.rope:
                    query, key = _turned(query, op.rope), _turned(key, op.rope)
                return _attend(query, key, self._heads(value, op.kv_heads), op.scale, op.window)
            case ops.LatentAttention() as op, [query, latent, rotary_key]:
                return self._latent_attention(op, query, latent, rotary_key)
            case ops.Route() as op, [logits]:
                return _route(op, logits)
            case ops.Experts() as op, [x, shares]:
                return self._experts(op, x, shares)
        raise ValueError(f"a model with {type(op).__name__} cannot be calibrated")

    def _heads(self, x: Floats, heads: int) -> Floats:
        """[window, head, position, channel]"""
        return x.reshape(*self._windows.shape, heads, -1).swapaxes(1, 2)

    def _latent_attention(
        self, op: ops.LatentAttention, query: Floats, latent: Floats, rotary_key: Floats
    ) -> Floats:
        query = _turned(self._heads(query, op.heads), op.rope, op.plain_width)
        key, value = (
            self._heads(_linear(latent, weight), op.heads)
            for weight in (op.latent_to_key, op.latent_to_value)
        )
        shared = _turned(self._heads(rotary_key, 1), op.rope).repeat(op.heads, axis=1)
        return _attend(query, np.concatenate([key, shared], axis=-1), value, op.scale)

    def _experts(self, op: ops.Experts, x: Floats, shares: Floats) -> Floats:
        common = np.arange(len(x)) % max(1, len(x) // _COMMON_TOKENS) == 0
        total, peaks = np.zeros_like(x), []
        for expert, share in enumerate(shares.T):
            gate, up, down = (
                w.read_floats(expert * w.shape[1], (expert + 1) * w.shape[1]).T
                for w in (op.gate, op.up, op.down)
            )
            rows = (share != 0) | common
            hidden = _gated(x[rows] @ gate, x[rows] @ up)
            total[rows] += hidden @ down * share[rows, None]
            peaks.append(np.abs(hidden).max(axis=0))
        self.peaks[op.down] = np.array(peaks)
        return total


def _linear(x: Floats, weight: Weight, bias: Weight | None = None) -> Floats:
    product = x @ weight.read_floats(0, weight.rows).T
    return product + bias.floats() if bias else product


def _sigmoid(x: Floats) -> Floats:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def _softmax(x: Floats) -> Floats:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _gated(gate: Floats, up: Floats) -> Floats:
    return gate * _sigmoid(gate) * up


def _turned(heads: Floats, rope: ops.Rope, start: int = 0) -> Floats:
    angles = np.outer(np.arange(heads.shape[2]), rope.frequencies)
    cos, sin = ((rope.magnitude * f(angles)).astype(np.float32) for f in (np.cos, np.sin))
    turned = heads.copy()
    part = turned[..., start : start + rope.width]
    a, b = np.split(part, 2, -1) if rope.pairing == "half" else (part[..., ::2], part[..., 1::2])
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    return turned


def _attend(query: Floats, key: Floats, value: Floats, scale: float, reach: int = 0) -> Floats:
    windows, heads, length, _ = query.shape
    seen = np.tri(length) > np.tri(length, k=-(reach or length))
    hidden = np.where(seen, 0, -np.inf).astype(np.float32)
    mixed = np.empty((windows, length, heads, value.shape[-1]), np.float32)
    for window, head in np.ndindex(windows, heads):
        shared = (window, head * key.shape[1] // heads)
        scores = query[window, head] * np.float32(scale) @ key[shared].T + hidden
        mixed[window, :, head] = _softmax(scores) @ value[shared]
    return mixed.reshape(windows * length, -1)


def _route(op: ops.Route, logits: Floats) -> Floats:
    """Each expert's weight for each token: zero unless it is chosen."""

    def is_among_best(values: Floats, count: int) -> NDArray[np.bool]:
        return np.asarray(np.argsort(-values).argsort() < count)

    scores = _softmax(logits) if op.scoring == "softmax" else _sigmoid(logits)
    groups = (scores + op.bias.floats() if op.bias else scores).reshape(len(scores), op.groups, -1)
    kept = is_among_best(np.sort(groups)[..., -op.group_rank :].sum(axis=-1), op.groups_used)
    candidates = np.where(kept[..., None], groups, -np.inf).reshape(scores.shape)
    shares = scores * is_among_best(candidates, op.top_k)
    if op.normalize:
        shares /= shares.sum(axis=1, keepdims=True) + 1e-20
    return shares * np.float32(op.scale)

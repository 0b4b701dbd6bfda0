"""What a graph computes, in numpy and with no cache: for calibration, and to test back ends.

Each op takes all tokens before the next starts, so one matrix is in memory at a time.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime.graph import ops
from runtime.graph.graph import Graph
from runtime.graph.reference_caches import compress, select, visible, visible_to_blocks
from runtime.graph.reference_streams import on_streams, sigmoid, softmax, unit_rms
from runtime.graph.weight import Weight

Rows = NDArray[Any]  # [tokens, width]


class Reference:
    """Runs `[sequences, length]` tokens from position 0, all under one adapter.

    Every token is an output. The rows of a `Route` are each expert's weight, 0 if it is not picked.
    A `Select` gives a mask in place of rows.
    """

    def __init__(
        self,
        tokens: ArrayLike,
        dtype: type[np.floating[Any]] = np.float64,
        inputs: Mapping[str, Rows] | None = None,
        adapter: int = 0,
    ) -> None:
        self._tokens = np.atleast_2d(tokens)
        self._dtype, self._inputs, self._adapter = dtype, inputs or {}, adapter

    def outputs(self, graph: Graph) -> dict[str, Rows]:
        kept = {op: rows for op, rows in self.values(graph) if op in graph.outputs.values()}
        return {name: kept[op] for name, op in graph.outputs.items()}

    def values(self, graph: Graph) -> Iterator[tuple[ops.Op, Rows]]:
        """Each op's result in turn, which is dropped after its last use."""
        uses = Counter(source for op in graph.ops for source in op.inputs)
        values: dict[ops.Op, Rows] = {}
        for op in graph.ops:
            values[op] = self.evaluate(op, *(values[source] for source in op.inputs))
            yield op, values[op]
            uses.subtract(op.inputs)
            values = {source: rows for source, rows in values.items() if uses[source]}

    def evaluate(self, op: ops.Op, *xs: Rows) -> Rows:
        match op:
            case ops.Lookup():
                found = op.table.pick_floats(np.vstack(list(map(op.rows, self._tokens))).ravel())
                return found.reshape(-1, op.width).astype(self._dtype)
            case ops.Input():
                return self._inputs[op.name].astype(self._dtype)
            case ops.Embed():
                rows = [op.table.read_floats(t, t + 1) for t in self._tokens.ravel().tolist()]
                return np.vstack(rows, dtype=self._dtype)
            case ops.OutputRows():
                return xs[0]
            case ops.Add():
                return sum(xs[1:], xs[0])
            case ops.Scale():
                return xs[0] * op.factor
            case ops.SoftCap():
                return _capped(xs[0], op.cap)
            case ops.Temperature():
                periods = np.arange(self._tokens.size) % self._tokens.shape[1] // op.period
                growth = np.log1p(periods, dtype=self._dtype)[:, None]
                return np.asarray(op.bases.floats() + op.slopes.floats() * growth)
            case ops.Multiply():
                return xs[0] * xs[1].repeat(op.width // op.by.width, axis=1)
            case ops.Activation():
                if op.function == "softplus":
                    return np.asarray(np.logaddexp(0, xs[0]))
                return _silu(xs[0]) if op.function == "silu" else sigmoid(xs[0])
            case ops.Slice():
                return xs[0][:, op.columns]
            case ops.Concat() | ops.Cache():
                return np.hstack(xs)
            case ops.RmsNorm():
                heads = xs[0].reshape(-1, *op.weight.shape)
                return _normalized(heads, op.weight, op.eps).reshape(xs[0].shape)
            case ops.LayerNorm():
                centred = xs[0] - xs[0].mean(axis=1, keepdims=True)
                return _normalized(centred, op.weight, op.eps) + op.bias.floats()
            case ops.Linear():
                return _product(xs[0], op.weight) + (op.bias.floats() if op.bias else 0)
            case ops.GroupedLinear():
                runs = np.hsplit(xs[0], op.stack.shape[0])
                return np.hstack([_product(x, op.stack, group) for group, x in enumerate(runs)])
            case ops.Gated():
                return _gated(xs[0], xs[1], op.glu)
            case ops.Convolve():
                return self._convolve(xs[0], op.weight, op.dilation, op.bias)
            case ops.AdapterLinear():
                return sum(xs[1:], _product(xs[0], op.stack, self._adapter))
            case ops.Rotate():
                return self._rotate(op, xs[0])
            case ops.Compress():
                return compress(op, self._heads(xs[0], 1)[:, 0]).reshape(-1, op.width)
            case ops.Select():
                return select(op, *(self._heads(x, 1)[:, 0] if x.ndim == 2 else x for x in xs))
            case ops.Attend():
                return self._attend_grouped(op, *xs)
            case ops.AttendLatent():
                return self._attend_latent(op, *xs)
            case ops.DeltaNet():
                return self._delta_net(op, *xs)
            case ops.StateSpace():
                return self._state_space(op, *xs)
            case ops.Route():
                return _route(op, *xs)
            case ops.Experts():
                return self._experts(op, *xs)
        return on_streams(op, *xs)

    def expert_hidden(self, op: ops.Experts, expert: int, x: Rows, picked: Rows) -> Rows:
        """The input of one expert's down projection, for the rows where `picked` is true."""
        gate = up = _product(x[picked], op.up, expert) + _bias(op.up_bias, expert)
        if op.gate:
            gate = _product(x[picked], op.gate, expert) + _bias(op.gate_bias, expert)
        return _gated(gate, up, op.glu)

    def _experts(self, op: ops.Experts, x: Rows, shares: Rows) -> Rows:
        total = np.zeros_like(x)
        for expert, share in enumerate(shares.T):
            hidden = self.expert_hidden(op, expert, x, picked := share != 0)
            result = _product(hidden, op.down, expert) + _bias(op.down_bias, expert)
            total[picked] += result * share[picked, None]
        return total

    def _heads(self, x: Rows, heads: int) -> Rows:
        """[sequence, head, position, channel]"""
        return x.reshape(*self._tokens.shape, heads, -1).swapaxes(1, 2)

    def _rotate(self, op: ops.Rotate, x: Rows) -> Rows:
        rope = op.rope
        angles = np.outer(np.arange(self._tokens.shape[1]) - rope.lag, rope.frequencies)
        cos, sin = ((rope.magnitude * f(angles)).astype(self._dtype) for f in (np.cos, np.sin))
        turned = x.copy()
        a, b = rotated_pairs(op, self._heads(turned, op.heads))
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos
        return turned

    def _attend(
        self,
        op: ops.Attend | ops.AttendLatent,
        query: Rows,
        keys: Rows,
        values: Rows,
        seen: Rows,
        sinks: Weight | None = None,
    ) -> Rows:
        queries, (sequences, length) = self._heads(query, op.heads), self._tokens.shape
        seen = np.broadcast_to(seen, (*keys.shape[:2], length, keys.shape[2]))
        sink_scores = sinks.floats() if sinks else np.full(op.heads, -np.inf)
        scores = np.empty((length, keys.shape[2] + 1), self._dtype)
        mixed = np.empty((sequences, length, op.heads, op.value_width), self._dtype)
        for sequence, head in np.ndindex(sequences, op.heads):
            shared = (sequence, head * keys.shape[1] // op.heads)
            products = queries[sequence, head] * op.scale @ keys[shared].T
            scores[:, :-1] = np.where(seen[shared], products, -np.inf)
            scores[:, -1] = sink_scores[head]
            mixed[sequence, :, head] = softmax(scores)[:, :-1] @ values[shared]
        return mixed.reshape(len(query), -1)

    def _attend_grouped(self, op: ops.Attend, query: Rows, *rest: Rows) -> Rows:
        caches = [op.cache, op.compressed] if op.compressed else [op.cache]
        masks = [visible(cache, self._tokens.shape[1]) for cache in caches]
        if op.block:
            masks = visible_to_blocks(op, self._tokens.shape[1])
        if op.choice:
            masks[-1] = masks[-1] & rest[-1]
        heads, cached = op.cache.heads, rest[: len(caches)]
        keys, values = (
            np.concatenate([self._heads(x[:, part], heads) for x in cached], axis=2)
            for part in (np.s_[: heads * op.key_width], np.s_[-heads * op.value_width :])
        )
        seen = np.concatenate(np.broadcast_arrays(*masks), axis=-1)
        return self._attend(op, query, keys, values, seen, op.sinks)

    def _attend_latent(
        self, op: ops.AttendLatent, query: Rows, cached: Rows, chosen: Rows | bool = True
    ) -> Rows:
        latent, shared = np.split(self._heads(cached, 1), [op.latent_width], axis=-1)
        plain, values = (
            self._heads(_product(latent[:, 0], weight), op.heads)
            for weight in (op.latent_to_key, op.latent_to_value)
        )
        keys = np.concatenate([plain, shared.repeat(op.heads, axis=1)], axis=-1)
        seen = visible(op.cache, keys.shape[2]) & chosen
        return self._attend(op, query, keys, values, seen, op.sinks)

    def _convolve(
        self, x: Rows, weight: Weight, dilation: int = 1, bias: Weight | None = None
    ) -> Rows:
        remembered = (weight.columns - 1) * dilation
        inputs = np.pad(self._heads(x, 1)[:, 0], ((0, 0), (remembered, 0), (0, 0)))
        spans = np.lib.stride_tricks.sliding_window_view(inputs, remembered + 1, axis=1)
        sums = (spans[..., ::dilation] * weight.floats()).sum(axis=-1)
        return _silu(sums + _bias(bias, 0)).reshape(x.shape)

    def _state_space(self, op: ops.StateSpace, *xs: Rows) -> Rows:
        query, key = (self._heads(x, op.groups).repeat(op.heads // op.groups, 1) for x in xs[:2])
        steps = np.logaddexp(0, xs[4] + op.step_bias.floats())
        decays = np.exp(steps * op.decay_scale.floats())
        value, steps, decays = (self._heads(x, op.heads) for x in (xs[2], steps, decays))
        matrix = np.zeros((len(value), op.heads, op.key_width, op.value_width), self._dtype)
        reads = value * op.skip.floats()[:, None, None]
        for position in range(self._tokens.shape[1]):
            now = np.s_[:, :, position : position + 1]
            matrix = matrix * decays[now] + key[now].mT @ (value[now] * steps[now])
            reads[now] += query[now] @ matrix
        return np.asarray(reads.swapaxes(1, 2).reshape(xs[3].shape) * _silu(xs[3]))

    def _delta_net(self, op: ops.DeltaNet, *xs: Rows) -> Rows:
        *convolved, gate, rate, decay = xs
        mixed = self._convolve(np.hstack(convolved), op.convolution)
        query, key, value = np.split(mixed, [op.key.width, 2 * op.key.width], axis=-1)
        key_heads = [op.key_head_of(head) for head in range(op.heads)]
        query, key = (_unit(self._heads(x, op.key_heads)[:, key_heads]) for x in (query, key))
        scale = op.decay_scale.floats().repeat(op.decay.width // op.heads)
        decay, bound = decay + op.decay_bias.floats(), op.decay_bound
        decay = np.exp(bound * sigmoid(-scale * decay) if bound else scale * np.logaddexp(0, decay))
        value, rate, decay = (self._heads(x, op.heads) for x in (value, sigmoid(rate), decay))

        matrix = np.zeros((len(value), op.heads, op.key_width, op.value_width), self._dtype)
        reads = np.empty_like(value)
        for position in range(self._tokens.shape[1]):
            now = np.s_[:, :, position : position + 1]
            matrix *= decay[now].mT
            matrix += key[now].mT @ (value[now] - key[now] @ matrix) * rate[now]
            reads[now] = query[now] @ matrix * op.key_width**-0.5
        normed = _normalized(reads, op.norm, op.eps).swapaxes(1, 2).reshape(gate.shape)
        return np.asarray(normed * (_silu(gate) if op.gate_function == "silu" else sigmoid(gate)))


def rotated_pairs(op: ops.Rotate, heads: Rows) -> tuple[Rows, Rows]:
    """Views of each pair's first and second values, along the last axis."""
    part = heads[..., op.start : op.start + op.rope.width]
    if op.rope.pairing == "adjacent":
        return part[..., ::2], part[..., 1::2]
    return part[..., : op.rope.width // 2], part[..., op.rope.width // 2 :]


def _product(x: Rows, weight: Weight, matrix: int | None = None) -> Rows:
    """By one matrix of a stack, or by all of them side by side."""
    height = weight.shape[-2]
    rows = (0, weight.rows) if matrix is None else (matrix * height, (matrix + 1) * height)
    return x @ weight.read_floats(*rows).T


def _bias(stack: Weight | None, expert: int) -> Rows | int:
    return stack.read_floats(expert, expert + 1) if stack else 0


def _normalized(x: Rows, weight: Weight, eps: float) -> Rows:
    return np.asarray(unit_rms(x, eps) * weight.floats())


def _unit(x: Rows) -> Rows:
    return np.asarray(x / np.sqrt(np.square(x).sum(axis=-1, keepdims=True) + 1e-6))


def _silu(x: Rows) -> Rows:
    return np.asarray(x * sigmoid(x))


def _capped(x: Rows, cap: float) -> Rows:
    return cap * np.tanh(x / cap) if cap else x


def _gated(gate: Rows, up: Rows, glu: ops.Glu) -> Rows:
    limit = glu.limit or np.inf
    gate = gate if glu.limits_result else gate.clip(max=limit)
    x = glu.slope * gate
    if glu.function == "gelu":
        x = 2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)
    opened = _capped(gate, glu.gate_cap) * (x > 0 if glu.function == "relu" else sigmoid(x))
    factor = _capped(up.clip(-limit, limit), glu.up_cap) + glu.shift
    return np.asarray(opened.clip(max=limit) * factor)


def _route(op: ops.Route, logits: Rows, picks: Rows | None = None) -> Rows:
    def is_among_best(values: Rows, count: int) -> Rows:
        return np.asarray(np.argsort(-values).argsort() < count)

    scores = softmax(logits) if op.scoring == "softmax" else sigmoid(logits)
    if op.scoring == "sqrt_softplus":
        scores = np.sqrt(np.logaddexp(0, logits))
    groups = (scores + op.bias.floats() if op.bias else scores).reshape(len(scores), op.groups, -1)
    kept = is_among_best(np.sort(groups)[..., -op.group_rank :].sum(axis=-1), op.groups_used)
    candidates = np.where(kept[..., None], groups, -np.inf).reshape(scores.shape)
    shares = scores * is_among_best(candidates, op.top_k)
    if picks is not None:
        shares = scores * (picks[..., None] == np.arange(op.logits.width)).sum(axis=1)
    if op.normalize:
        shares /= shares.sum(axis=1, keepdims=True) + 1e-20
    return np.asarray(shares * op.scale * (op.gains.floats() if op.gains else 1))

"""What a graph computes for one whole sequence, in float64 and with no cache."""

import numpy as np

from runtime.graph import ops


def reference_logits(graph, tokens):
    values = {}
    for op in graph.ops:
        values[op] = _evaluate(op, np.asarray(tokens), *(values[source] for source in op.inputs))
    return values[graph.logits]


def _evaluate(op, tokens, x=None, *others):
    match op:
        case ops.Embed():
            return _values(op.table)[tokens]
        case ops.Add():
            return x + others[0]
        case ops.Scale():
            return x * op.factor
        case ops.SigmoidGate():
            return x * _sigmoid(others[0])
        case ops.OutputRows():
            return x
        case ops.RmsNorm():
            heads = x.reshape(len(x), -1, op.weight.columns)
            root = np.sqrt((heads**2).mean(axis=-1, keepdims=True) + op.eps)
            return (heads / root * _values(op.weight)).reshape(x.shape)
        case ops.Linear():
            return _linear(x, op.weight, op.bias)
        case ops.GatedActivation():
            return _silu(_linear(x, op.gate, op.gate_bias)) * _linear(x, op.up, op.up_bias)
        case ops.Attention():
            return _grouped_attention(op, _heads(x, op.heads), *others)
        case ops.DeltaNet():
            return _delta_net(op, x, *others)
        case ops.LatentAttention():
            return _latent_attention(op, _heads(x, op.heads), *others)
        case ops.Route():
            return _route(op, x)
        case ops.Experts():
            gate, up, down = (_values(weight).mT for weight in (op.gate, op.up, op.down))
            return np.einsum("te,etw->tw", others[0], (_silu(x @ gate) * (x @ up)) @ down)
    raise NotImplementedError(type(op))


def _values(weight):
    return weight.floats().astype(np.float64)


def _linear(x, weight, bias):
    return x @ _values(weight).T + (_values(bias) if bias else 0)


def _silu(x):
    return x / (1 + np.exp(-x))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _heads(x, count):
    """[head, token, value]"""
    return x.reshape(len(x), count, -1).swapaxes(0, 1)


def _rotated(x, rope):
    if not rope:
        return x
    pairs = np.arange(rope.width // 2)
    adjacent = rope.pairing == "adjacent"
    real, imaginary = (2 * pairs, 2 * pairs + 1) if adjacent else (pairs, pairs + len(pairs))
    turns = rope.magnitude * np.exp(1j * np.outer(np.arange(x.shape[-2]), rope.frequencies))
    turned = (x[..., real] + 1j * x[..., imaginary]) * turns
    x = x.copy()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def _attend(query, key, value, scale, window=0, sinks=None):
    heads, length, _ = query.shape
    seen = np.tri(length) - np.tri(length, k=-(window or length))
    scores = np.where(seen, query @ key.mT * scale, -np.inf)
    sink = np.full(heads, -np.inf) if sinks is None else _values(sinks)
    scores = np.dstack([scores, sink[:, None].repeat(length, 1)])
    return np.concatenate(_softmax(scores)[..., :-1] @ value, axis=1)


def _grouped_attention(op, query, key, value, gate=np.inf):
    key, value = (_heads(y, op.kv_heads).repeat(op.heads // op.kv_heads, 0) for y in (key, value))
    query, key = _rotated(query, op.rope), _rotated(key, op.rope)
    return _attend(query, key, value, op.scale, op.window, op.sinks) * _sigmoid(gate)


def _delta_net(op, query, key, value, gate, rate, decay):
    inputs = np.pad(np.hstack([query, key, value]), ((op.taps - 1, 0), (0, 0)))
    spans = np.lib.stride_tricks.sliding_window_view(inputs, op.taps, axis=0)
    mixed = _silu((spans * _values(op.convolution)).sum(axis=-1))
    query, key, value = np.split(mixed, [op.key.width, 2 * op.key.width], axis=1)
    spread = np.tile if op.tiled else np.repeat
    key_heads = spread(np.arange(op.key_heads), op.heads // op.key_heads)
    query, key = (_heads(y, op.key_heads)[key_heads] for y in (query, key))
    query, key = (y / np.sqrt((y**2).sum(axis=-1, keepdims=True) + 1e-6) for y in (query, key))
    decay = np.exp(_values(op.decay_scale) * np.logaddexp(0, decay + _values(op.decay_bias)))

    matrix = np.zeros((op.heads, op.key_width, op.value_width))
    value, rows = _heads(value, op.heads), []
    for t in range(len(gate)):
        matrix *= decay[t, :, None, None]
        surprise = value[:, [t]] - key[:, [t]] @ matrix
        matrix += key[:, [t]].mT @ surprise * _sigmoid(rate[t, :, None, None])
        read = query[:, [t]] @ matrix / np.sqrt(op.key_width)
        rows.append(read / np.sqrt((read**2).mean(axis=-1, keepdims=True) + op.eps))
    return (np.array(rows) * _values(op.norm)).reshape(gate.shape) * _silu(gate)


def _latent_attention(op, query, latent, rotary_key):
    plain, rotary = np.split(query, [op.plain_width], axis=-1)
    shared = np.broadcast_to(_rotated(rotary_key, op.rope), rotary.shape)
    query = np.concatenate([plain, _rotated(rotary, op.rope)], axis=-1)
    key = np.concatenate([latent @ _values(op.latent_to_key).mT, shared], axis=-1)
    return _attend(query, key, latent @ _values(op.latent_to_value).mT, op.scale)


def _among_best(ranks, count):
    return ranks >= np.sort(ranks)[..., [-count]]


def _route(op, logits):
    """Each expert's weight for each token."""
    scores = _softmax(logits) if op.scoring == "softmax" else _sigmoid(logits)
    ranks = (scores + (_values(op.bias) if op.bias else 0)).reshape(len(scores), op.groups, -1)
    kept = _among_best(np.sort(ranks)[..., -op.group_rank :].sum(axis=-1), op.groups_used)
    ranks = np.where(kept[..., None], ranks, -np.inf).reshape(scores.shape)
    weights = scores * _among_best(ranks, op.top_k)
    return op.scale * weights / (weights.sum(axis=-1, keepdims=True) if op.normalize else 1)

"""The layers that keep a state, in plain torch, a token at a time. Lists follow an op's fields."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from runtime._native import MAX_DRAFTED
from runtime.backends.gpu.inputs import Inputs, Run
from runtime.backends.gpu.memory import States
from runtime.backends.gpu.spec import LARGEST_HALF
from runtime.graph import ops


def convolve(
    step: Inputs,
    op: ops.Convolve,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: States,
    out: Tensor,
) -> None:
    for run in _runs(step):
        span = _with_history(run, x[run.rows].float(), states.histories)
        sums = (span.unfold(0, op.remembered + 1, 1)[..., :: op.dilation] * weight).sum(2)
        out[run.rows] = functional.silu(sums if bias is None else sums + bias)


def delta_net(
    step: Inputs,
    op: ops.DeltaNet,
    inputs: list[Tensor],
    weights: list[Tensor],
    states: States,
    work: Tensor,
    out: Tensor,
) -> None:
    """The kernels may spoil `work`."""
    convolution, decay_scale, decay_bias, norm = weights
    key_heads = [op.key_head_of(head) for head in range(op.heads)]
    widths = [2 * op.key.width, op.width, op.heads, op.decay.width]

    def advance(matrix: Tensor, token: Tensor) -> Tensor:
        keyed, value, rate, decay = token.split_with_sizes(widths)
        query, key = keyed.view(2, op.key_heads, -1, 1)[:, key_heads]
        matrix *= decay.view(op.heads, -1, 1)
        matrix += key * ((value.view(op.heads, 1, -1) - key.mT @ matrix) * rate.view(-1, 1, 1))
        return torch.matmul(query.mT, matrix)[:, 0]

    for run in _runs(step):
        *mixed, gate, rate, decay = (x[run.rows].float() for x in inputs)
        span, count = _with_history(run, torch.cat(mixed, 1), states.histories), len(gate)
        convolved = functional.silu((span.unfold(0, op.taps, 1) * convolution).sum(2))
        keyed, values = convolved.split_with_sizes(widths[:2], 1)
        keyed = keyed.reshape(count, -1, op.key_width)
        keyed = keyed * (keyed.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        logits, scale = (decay + decay_bias).view(count, op.heads, -1), decay_scale[:, None]
        if op.decay_bound:
            logs = op.decay_bound * (-scale * logits).sigmoid()
        else:
            logs = scale * functional.softplus(logits)
        tokens = torch.cat([keyed.flatten(1), values, rate.sigmoid(), logs.exp().flatten(1)], 1)
        read = _scan(run, tokens, states, advance) * op.key_width**-0.5
        normed = read * (read.square().mean(2, keepdim=True) + op.eps).rsqrt() * norm
        opened = functional.silu(gate) if op.gate_function == "silu" else gate.sigmoid()
        out[run.rows] = (normed.flatten(1) * opened).clamp(-LARGEST_HALF, LARGEST_HALF)


def state_space(
    step: Inputs,
    op: ops.StateSpace,
    inputs: list[Tensor],
    weights: list[Tensor],
    states: States,
    out: Tensor,
) -> None:
    decay_scale, step_bias, skip = (x.view(op.groups, -1, 1, 1) for x in weights)
    widths = [op.key.width, op.key.width, op.width, op.heads]

    def advance(matrix: Tensor, token: Tensor) -> Tensor:
        query, key, value, logits = token.split_with_sizes(widths)
        value = value.view(*skip.shape[:3], -1)
        steps = functional.softplus(logits.view_as(step_bias) + step_bias)
        matrix *= (steps * decay_scale).exp()
        matrix += key.view(op.groups, 1, -1, 1) * (value * steps)
        return (query.view(op.groups, 1, 1, -1) @ matrix + skip * value).flatten()

    for run in _runs(step):
        query, key, value, gate, logits = (x[run.rows].float() for x in inputs)
        read = _scan(run, torch.cat([query, key, value, logits], 1), states, advance)
        out[run.rows] = read * functional.silu(gate)


def _runs(step: Inputs) -> list[Run]:
    runs = (Run(*fields) for fields in step.runs.view(-1, len(Run._fields)).tolist())
    starts = zip(runs, step.offsets.tolist(), strict=False)
    return [run for run, start in starts if start == run.first]


def _with_history(run: Run, x: Tensor, histories: Tensor) -> Tensor:
    """The run's rows after those that a convolution remembers. Leaves the next step's."""
    remembered = histories.shape[1] - MAX_DRAFTED
    history = histories[run.source, max(0, run.right) :][:remembered]
    span = torch.cat([history if run.right >= 0 else torch.zeros_like(history), x])
    kept = span[run.guesses - run.first :]
    histories[run.target, : len(kept)] = kept
    return span


def _scan(
    run: Run, tokens: Tensor, states: States, advance: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """What `advance` reads at each token. The journal takes the guesses' last columns."""
    matrix = states.matrices[run.source]
    matrix = matrix.clone() if run.right >= 0 else torch.zeros_like(matrix)
    left_out = tokens.shape[1] - states.journal.shape[2]
    for token in states.journal[run.source, : max(0, run.right)]:
        advance(matrix, functional.pad(token, (left_out, 0)))
    known, guesses = tokens.tensor_split([run.guesses - run.first])
    reads = [advance(matrix, token) for token in known]
    states.matrices[run.target] = matrix
    states.journal[run.target, : len(guesses)] = guesses[:, left_out:]
    return torch.stack(reads + [advance(matrix, token) for token in guesses])

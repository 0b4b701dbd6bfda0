"""Mamba-2's scan. A warp keeps a strip of one head's matrix, and takes a run's tokens in turn."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.kernels.common import (
    ceil_div,
    follow,
    power_of_two,
    silu,
    softplus,
    starts_early,
    write,
)
from runtime.backends.gpu.kernels.recurrent.runs import MAX_DRAFTED, keep_inputs, run_of
from runtime.backends.gpu.memory import States
from runtime.graph import ops

_STRIP = constexpr(8)  # of a matrix's value columns


@dataclass(frozen=True)
class _Shape:
    heads: int
    groups: int
    key_width: int
    value_width: int
    size: int  # a power of two that holds a key


@triton.jit
def _token(
    inputs: tl.tuple,
    strides: tl.tuple,
    row: tensor,
    keyed: tensor,
    valued: tensor,
    masks: tl.tuple,
) -> tuple[tensor, ...]:
    """The op's five inputs, as one program reads them."""
    row = tl.cast(row, tl.int64)
    query = tl.load(inputs[0] + row * strides[0] + keyed, masks[0], 0.0).to(tl.float32)
    key = tl.load(inputs[1] + row * strides[1] + keyed, masks[0], 0.0).to(tl.float32)
    value = tl.load(inputs[2] + row * strides[2] + valued, masks[1], 0.0).to(tl.float32)
    gate = tl.load(inputs[3] + row * strides[3] + valued, masks[1], 0.0).to(tl.float32)
    logit = tl.load(inputs[4] + row * strides[4] + tl.program_id(1)).to(tl.float32)
    return query, key, value, gate, logit


@triton.jit
def _advance(matrix: tensor, key: tensor, value: tensor, logit: tensor, scale: tensor) -> tensor:
    step = softplus(logit)
    return matrix * tl.exp(step * scale) + key * (value * step)


@triton.jit
def _scan(
    inputs: tl.tuple,
    strides: tl.tuple,
    weights: tl.tuple,
    offsets: tensor,
    runs: tensor,
    matrices: tensor,
    journal: tensor,
    out: tensor,
    out_stride: tensor,
    S: constexpr,
) -> None:
    follow()
    head, owner = tl.program_id(1), tl.program_id(2)
    source, target, right, first, guesses, stop = run_of(runs, owner)
    if tl.load(offsets + owner) == first:
        line = tl.arange(0, S.size)[:, None]
        column = tl.program_id(0) * _STRIP + tl.arange(0, _STRIP)[None, :]
        keyed = head // (S.heads // S.groups) * S.key_width + line
        valued, masks = head * S.value_width + column, (line < S.key_width, column < S.value_width)
        scale, bias = tl.load(weights[0] + head), tl.load(weights[1] + head)
        skip, inside = tl.load(weights[2] + head), masks[0] & masks[1]
        SLOT: constexpr = S.heads * S.key_width * S.value_width
        cells = matrices + (head * S.key_width + line) * S.value_width + column
        matrix = tl.load(cells + source * SLOT, inside & (right >= 0), 0.0)

        VALUES: constexpr = S.groups * S.key_width
        LOGITS: constexpr = VALUES + S.heads * S.value_width
        for guess in range(right):
            kept = journal + (source * MAX_DRAFTED + guess) * (LOGITS + S.heads)
            old_key = tl.load(kept + keyed, masks[0], 0.0)
            old_value = tl.load(kept + VALUES + valued, masks[1], 0.0)
            old_logit = tl.load(kept + LOGITS + head)
            matrix = _advance(matrix, old_key, old_value, old_logit + bias, scale)

        for guessing in tl.static_range(2):
            start, end = (guesses, stop) if guessing else (first, guesses)
            coming = _token(inputs, strides, tl.minimum(start, stop - 1), keyed, valued, masks)
            query, key, value, gate, logit = coming
            for row in range(start, end):
                then = _token(inputs, strides, tl.minimum(row + 1, stop - 1), keyed, valued, masks)
                matrix = _advance(matrix, key, value, logit + bias, scale)
                read = (tl.sum(matrix * query, 0, keep_dims=True) + skip * value) * silu(gate)
                write(out + tl.cast(row, tl.int64) * out_stride + valued, read, masks[1])
                query, key, value, gate, logit = then
            if not guessing:
                tl.store(cells + target * SLOT, matrix, inside)


def state_space(
    step: Inputs,
    op: ops.StateSpace,
    inputs: list[Tensor],
    weights: list[Tensor],
    states: States,
    out: Tensor,
) -> None:
    shape = _Shape(op.heads, op.groups, op.key_width, op.value_width, power_of_two(op.key_width))
    _scan[ceil_div(op.value_width, _STRIP.value), op.heads, len(step.past)](
        *(tuple(inputs), tuple(x.stride(0) for x in inputs), tuple(weights), step.offsets),
        *(step.runs, states.matrices, states.journal, out, out.stride(0), shape),
        num_warps=1,
        num_stages=1,
        launch_pdl=starts_early(out),
    )
    _, key, value, _, logits = inputs
    keep_inputs(step, [key, value, logits], states.journal)

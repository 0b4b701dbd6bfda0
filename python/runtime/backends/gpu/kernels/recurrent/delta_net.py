"""The gated delta net in three launches, for decode and prefill alike.

The first and last take a token's heads one at a time. Between them, a warp keeps a strip of one
head's matrix in its registers, and takes a sequence's tokens in turn. A row of `work` holds the
convolved queries, keys and values, the rates, the decay factors, and then what the queries read.
The journal keeps a guess's row, from the keys to the decay factors.
"""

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
    sigmoid,
    silu,
    softplus,
    starts_early,
    write,
)
from runtime.backends.gpu.kernels.recurrent.runs import MAX_DRAFTED, run_of
from runtime.backends.gpu.memory import States
from runtime.graph import ops

_STRIP = constexpr(8)  # of a matrix's value columns


@dataclass(frozen=True)
class _Shape:
    heads: tuple[int, int, int]  # of the queries, the keys and the values
    widths: tuple[int, int, int]
    starts: tuple[int, ...]  # in `work`, of those three, the rates, the decays and the reads
    size: int  # a power of two that holds any head
    taps: int
    tap_size: int
    share: int  # of a row of the journal, which one program copies
    decays: int  # for each head
    tiled: bool
    is_bounded: bool
    is_silu: bool


@triton.jit
def _span(
    x: tensor,
    stride: tensor,
    history: tensor,
    age: tensor,
    before: tensor,
    columns: tensor,
    right: tensor,
    S: constexpr,
) -> tensor:
    """The convolution's inputs of each `age`, for a token that has so many `before` it in its run.

    `x` and `history` point at their columns, which `columns` masks.
    """
    new = tl.load(x - age * stride, columns & (age >= 0) & (age <= before), 0.0)
    history += (S.taps - 1 + right + before - age) * S.starts[3]
    return new + tl.load(history, columns & (age > before) & (right >= 0), 0.0)


@triton.jit
def _prepare(
    inputs: tl.tuple,
    strides: tl.tuple,
    weights: tl.tuple,
    bound: tensor,
    sequences: tl.tuple,
    histories: tensor,
    work: tensor,
    work_stride: tensor,
    S: constexpr,
) -> None:
    follow()
    owners, _offsets, runs = sequences
    convolution, decay_scale, decay_bias, _ = weights
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, S.size)[None, :]
    source, _target, right, first, _guesses, _stop = run_of(runs, tl.load(owners + row))
    tap = tl.arange(0, S.tap_size)[:, None]
    age, before = S.taps - 1 - tap, row - first
    histories += source * (S.taps - 1 + MAX_DRAFTED) * S.starts[3]
    work += row * work_stride
    for part in tl.static_range(3):
        head = tl.program_id(1) - part * S.heads[0]
        if (head >= 0) & (head < S.heads[part]):
            inside, own = column < S.widths[part], head * S.widths[part] + column
            x, channel = inputs[part] + row * strides[part] + own, S.starts[part] + own
            span = _span(x, strides[part], histories + channel, age, before, inside, right, S)
            taps = tl.load(convolution + channel * S.taps + tap, inside & (tap < S.taps), 0.0)
            y = silu(tl.sum(span * taps, 0, keep_dims=True))
            if part < 2:
                y *= tl.rsqrt(tl.sum(y * y) + 1e-6) * (S.widths[0] ** -0.5 if part == 0 else 1.0)
            tl.store(work + channel, y, inside)

    head = tl.program_id(1) - 2 * S.heads[0]
    if head >= 0:
        rate = tl.load(inputs[4] + row * strides[4] + head).to(tl.float32)
        tl.store(work + S.starts[3] + head, sigmoid(rate))
        decay, exists = head * S.decays + column, column < S.decays
        logits = tl.load(inputs[5] + row * strides[5] + decay, exists, 0.0)
        logits += tl.load(decay_bias + decay, exists, 0.0)
        scale = tl.load(decay_scale + head)
        logs = bound * sigmoid(-scale * logits) if S.is_bounded else scale * softplus(logits)
        tl.store(work + S.starts[4] + decay, tl.exp(logs), exists)


@triton.jit
def _keyed(work: tensor, head: tensor, S: constexpr) -> tensor:
    """A head's query or key, down the matrix's rows."""
    line = tl.arange(0, S.size)[:, None]
    key_head = head % S.heads[0] if S.tiled else head // (S.heads[2] // S.heads[0])
    return tl.load(work + key_head * S.widths[0] + line, line < S.widths[0], 0.0)


@triton.jit
def _token(work: tensor, head: tensor, column: tensor, S: constexpr) -> tuple[tensor, ...]:
    """Its key and decay down the matrix's rows, its value across them, and its rate."""
    if S.decays > 1:
        line = tl.arange(0, S.size)[:, None]
        decay = tl.load(work + S.starts[4] + head * S.decays + line, line < S.widths[0], 0.0)
    else:
        decay = tl.load(work + S.starts[4] + head)
    value = tl.load(work + S.starts[2] + head * S.widths[2] + column, column < S.widths[2], 0.0)
    return _keyed(work + S.starts[1], head, S), decay, value, tl.load(work + S.starts[3] + head)


@triton.jit
def _advance(matrix: tensor, key: tensor, decay: tensor, value: tensor, rate: tensor) -> tensor:
    matrix *= decay
    return matrix + key * ((value - tl.sum(matrix * key, 0, keep_dims=True)) * rate)


@triton.jit
def _take(
    matrix: tensor,
    work: tensor,
    work_stride: tensor,
    first: tensor,
    stop: tensor,
    column: tensor,
    S: constexpr,
) -> tensor:
    """The matrix after these rows, each of which is given what its query read."""
    if first < stop:
        head, own = tl.program_id(1), work + first.to(tl.int64) * work_stride
        query = _keyed(own, head, S)
        key, decay, value, rate = _token(own, head, column, S)
        for row in range(first, stop):
            following = own + tl.where(row + 1 < stop, work_stride, 0)
            next_query, coming = _keyed(following, head, S), _token(following, head, column, S)
            matrix = _advance(matrix, key, decay, value, rate)
            read = tl.sum(matrix * query, 0, keep_dims=True)
            tl.store(own + S.starts[5] + head * S.widths[2] + column, read, column < S.widths[2])
            query = next_query
            key, decay, value, rate = coming
            own += work_stride
    return matrix


@triton.jit
def _recur(
    sequences: tl.tuple,
    matrices: tensor,
    journal: tensor,
    work: tensor,
    work_stride: tensor,
    S: constexpr,
) -> None:
    follow()
    head, owner, line = tl.program_id(1), tl.program_id(2), tl.arange(0, S.size)[:, None]
    column = tl.program_id(0) * _STRIP + tl.arange(0, _STRIP)[None, :]
    source, target, right, first, guesses, stop = run_of(sequences[2], owner)
    if tl.load(sequences[1] + owner) == first:
        SLOT: constexpr = S.heads[2] * S.widths[0] * S.widths[2]
        cells = matrices + (head * S.widths[0] + line) * S.widths[2] + column
        inside = (line < S.widths[0]) & (column < S.widths[2])
        matrix = tl.load(cells + source * SLOT, inside & (right >= 0), 0.0)
        for guess in range(right):
            kept = journal + (source * MAX_DRAFTED + guess) * (S.starts[5] - S.starts[1])
            old = _token(kept - S.starts[1], head, column, S)
            matrix = _advance(matrix, old[0], old[1], old[2], old[3])

        matrix = _take(matrix, work, work_stride, first, guesses, column, S)
        tl.store(cells + target * SLOT, matrix, inside)
        _take(matrix, work, work_stride, guesses, stop, column, S)


@triton.jit
def _finish(
    inputs: tl.tuple,
    strides: tl.tuple,
    norm: tensor,
    eps: tensor,
    sequences: tl.tuple,
    histories: tensor,
    journal: tensor,
    work: tensor,
    work_stride: tensor,
    out: tensor,
    out_stride: tensor,
    S: constexpr,
) -> None:
    """Gates what was read, and keeps what the next step needs."""
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, S.size)[None, :]
    source, target, right, first, guesses, stop = run_of(sequences[2], tl.load(sequences[0] + row))
    if row + 1 == stop:
        SLOT: constexpr = (S.taps - 1 + MAX_DRAFTED) * S.starts[3]
        count = S.taps - 1 + stop - guesses
        for part in tl.static_range(3):
            head = tl.program_id(1) - part * S.heads[0]
            if (head >= 0) & (head < S.heads[part]):
                own = head * S.widths[part] + column
                x, kept = inputs[part] + row * strides[part] + own, histories + S.starts[part] + own
                for start in range(0, count, S.tap_size):
                    line = start + tl.arange(0, S.tap_size)[:, None]
                    age, inside = count - 1 - line, (column < S.widths[part]) & (line < count)
                    old = kept + source * SLOT
                    span = _span(x, strides[part], old, age, row - first, inside, right, S)
                    tl.debug_barrier()  # the slots may be one, but no row moves to a later place
                    tl.store(kept + target * SLOT + line * S.starts[3], span, inside)
    if (row >= guesses) & (row < stop):
        KEPT: constexpr = S.starts[5] - S.starts[1]
        piece = tl.program_id(1) * S.share + tl.arange(0, S.share)
        prepared = tl.load(work + row * work_stride + S.starts[1] + piece, piece < KEPT)
        entry = journal + (target * MAX_DRAFTED + row - guesses) * KEPT
        tl.store(entry + piece, prepared, piece < KEPT)

    gated = tl.program_id(1) - 2 * S.heads[0]
    if gated >= 0:
        exists, place = column < S.widths[2], gated * S.widths[2] + column
        read = tl.load(work + row * work_stride + S.starts[5] + place, exists, 0.0)
        read *= tl.rsqrt(tl.sum(read * read) / S.widths[2] + eps) * tl.load(norm + column, exists)
        gate = tl.load(inputs[3] + row * strides[3] + place, exists, 0.0).to(tl.float32)
        opened = silu(gate) if S.is_silu else sigmoid(gate)
        write(out + row * out_stride + place, read * opened, exists)


def delta_net(
    step: Inputs,
    op: ops.DeltaNet,
    inputs: list[Tensor],
    weights: list[Tensor],
    states: States,
    work: Tensor,
    out: Tensor,
) -> None:
    keyed, channels = op.key.width, op.convolution.rows
    shape = _Shape(
        heads=(op.key_heads, op.key_heads, op.heads),
        widths=(op.key_width, op.key_width, op.value_width),
        starts=(0, keyed, 2 * keyed, channels, channels + op.heads, work.shape[1] - op.width),
        size=power_of_two(max(op.key_width, op.value_width)),
        taps=op.taps,
        tap_size=power_of_two(op.taps),
        share=power_of_two(ceil_div(states.journal.shape[2], 2 * op.key_heads + op.heads)),
        decays=op.decay.width // op.heads,
        tiled=op.tiled,
        is_bounded=op.decay_bound < 0,
        is_silu=op.gate_function == "silu",
    )
    rows = (tuple(inputs), tuple(x.stride(0) for x in inputs))
    sequences = (step.owners, step.offsets, step.runs)
    by_head, room = (len(out), sum(shape.heads)), (work, work.stride(0))
    options = {"num_warps": 1, "launch_pdl": starts_early(out)}
    _prepare[by_head](
        *(*rows, tuple(weights), float(op.decay_bound), sequences, states.histories, *room, shape),
        **options,
    )
    _recur[ceil_div(op.value_width, _STRIP.value), op.heads, len(step.past)](
        sequences, states.matrices, states.journal, *room, shape, num_stages=1, **options
    )
    _finish[by_head](
        *(*rows, weights[3], op.eps, sequences, states.histories, states.journal),
        *(*room, out, out.stride(0), shape),
        **options,
    )

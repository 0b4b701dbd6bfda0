"""A causal convolution that stands alone. A program takes a block of one token's channels."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.kernels.common import ceil_div, follow, silu, starts_early, write
from runtime.backends.gpu.kernels.recurrent.runs import MAX_DRAFTED, keep_inputs, run_of
from runtime.backends.gpu.memory import States
from runtime.graph import ops

_BLOCK = constexpr(512)


@triton.jit
def _convolve(
    x: tensor,
    stride: tensor,
    weight: tensor,
    bias: tensor | None,
    owners: tensor,
    runs: tensor,
    histories: tensor,
    out: tensor,
    out_stride: tensor,
    WIDTH: constexpr,
    TAPS: constexpr,
    DILATION: constexpr,
) -> None:
    follow()
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    source, _target, right, first, _guesses, _stop = run_of(runs, tl.load(owners + row))
    REMEMBERED: constexpr = (TAPS - 1) * DILATION
    histories += (source * (REMEMBERED + MAX_DRAFTED) + REMEMBERED + right - first) * WIDTH
    inside, total = channel < WIDTH, tl.zeros((_BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        at = row - (TAPS - 1 - tap) * DILATION
        new = tl.load(x + at * stride + channel, inside & (at >= first), 0.0).to(tl.float32)
        old = tl.load(histories + at * WIDTH + channel, inside & (at < first) & (right >= 0), 0.0)
        total += (new + old) * tl.load(weight + channel * TAPS + tap, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0)
    write(out + row * out_stride + channel, silu(total), inside)


def convolve(
    step: Inputs,
    op: ops.Convolve,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: States,
    out: Tensor,
) -> None:
    _convolve[len(out), ceil_div(op.width, _BLOCK.value)](
        *(x, x.stride(0), weight, bias, step.owners, step.runs, states.histories),
        *(out, out.stride(0), op.width, op.weight.columns, op.dilation),
        launch_pdl=starts_early(out),
    )
    keep_inputs(step, [x], states.histories)

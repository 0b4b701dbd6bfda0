"""The gated activations that a product's own kernel does not apply."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import ceil_div, follow, sigmoid, starts_early, write
from runtime.backends.gpu.memory import ExpertRows
from runtime.graph import ops

_COLUMNS = constexpr(1024)


@triton.jit
def _capped_share(x: tensor) -> tensor:
    """tanh(x) / x."""
    series = 1 + x * x * (x * x * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(x) < 0.1, series, (2 * sigmoid(2 * x) - 1) / tl.where(x == 0, 1.0, x))


@triton.jit(do_not_specialize=["first", "stop"])
def _activate(
    gates: tensor,
    gate_strides: tl.tuple,
    ups: tensor,
    up_strides: tl.tuple,
    out: tensor,
    out_strides: tl.tuple,
    width: tensor,
    routes: tensor,
    routes_stride: tensor,
    indices: tensor,
    indices_stride: tensor,
    first: tensor,
    stop: tensor,
    gate_bias: tensor,
    up_bias: tensor,
    bias_stride: tensor,
    SLOPE: constexpr,
    LIMIT: constexpr,
    SHIFT: constexpr,
    GATE_CAP: constexpr,
    UP_CAP: constexpr,
    FUNCTION: constexpr,
    LIMITS_RESULT: constexpr,
) -> None:
    follow()
    row, slot = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.program_id(2) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = column < width
    if indices is not None:
        index = tl.load(indices + row * indices_stride + slot)
        if (index < first) | (index >= stop):
            return
    gate = tl.load(gates + row * gate_strides[0] + slot * gate_strides[1] + column, inside, 0.0)
    up = tl.load(ups + row * up_strides[0] + slot * up_strides[1] + column, inside, 0.0)
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if routes is not None:
        own = tl.load(routes + row * routes_stride + slot).to(tl.int64) * bias_stride + column
        if gate_bias is not None:
            gate += tl.load(gate_bias + own, inside, 0.0)
        if up_bias is not None:
            up += tl.load(up_bias + own, inside, 0.0)
    if LIMIT > 0:
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        if not LIMITS_RESULT:
            gate = tl.minimum(gate, LIMIT)
    if UP_CAP > 0:
        up *= _capped_share(up / UP_CAP)
    x = gate * SLOPE
    if FUNCTION == "relu":
        opened = tl.maximum(gate, 0.0)
    elif FUNCTION == "gelu":
        opened = gate * sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    else:
        opened = gate * sigmoid(x)
    if GATE_CAP > 0:
        opened *= _capped_share(gate / GATE_CAP)
    if LIMITS_RESULT and LIMIT > 0:
        opened = tl.minimum(opened, LIMIT)
    target = out + row * out_strides[0] + slot * out_strides[1] + column
    write(target, opened * (up + SHIFT), inside)


def activate(
    gate: Tensor, up: Tensor, glu: ops.Glu, out: Tensor, experts: ExpertRows | None = None
) -> None:
    rows, slots, width = out.shape
    chosen: tuple[object, ...] = (None, 0, None, 0, 0, 0, None, None, 0)
    if experts:
        routes, indices, span, *biases = experts
        stride = max((bias.stride(0) for bias in biases if bias is not None), default=0)
        chosen = (routes, routes.stride(0), indices, indices.stride(0), span.start, span.stop)
        chosen += (*biases, stride)
    _activate[rows, slots, ceil_div(width, _COLUMNS.value)](
        *(gate, gate.stride()[:2], up, up.stride()[:2], out, out.stride()[:2], width, *chosen),
        *map(float, (glu.slope, glu.limit, glu.shift, glu.gate_cap, glu.up_cap)),
        *(glu.function, glu.limits_result),
        launch_pdl=starts_early(out),
    )

"""Kernels that treat each row alone: embedding, and sums with their norms."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.kernels.common import ceil_div, follow, power_of_two, starts_early, write
from runtime.backends.gpu.kernels.reader import layout_of, read_block
from runtime.backends.gpu.memory import Packed, form_of


@triton.jit
def _embed(
    table: tensor,
    panel_bytes: tensor,
    blocks: tensor,
    skipped: tensor,
    codebook: tensor,
    tokens: tensor,
    out: tensor,
    out_stride: tensor,
    F: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    index = tl.minimum(tl.program_id(1) * 32 + tl.arange(0, 32), blocks - 1)
    panel = table + (token // 16).to(tl.int64) * panel_bytes
    values = read_block(panel, index, token % 16, skipped, codebook, F)
    for column in tl.static_range(32):  # a row of a buffer is padded to whole blocks
        tl.store(out + row * out_stride + index * 32 + column, values[column])


def embed(table: Packed, step: Inputs, out: Tensor) -> None:
    layout = layout_of(table)
    _embed[len(out), ceil_div(layout[1], 32)](
        *(table.data, *layout, table.codebook, step.tokens, out, out.stride(0)),
        form_of(table.type),
        num_warps=1,
    )


@triton.jit
def sum_terms(
    terms: tl.tuple,
    strides: tl.tuple,
    factors: tl.tuple,
    row: tensor,
    column: tensor,
    inside: tensor,
) -> tensor:
    x = tl.zeros(column.shape, tl.float32)
    for i in tl.static_range(len(terms)):
        x += tl.load(terms[i] + row * strides[i] + column, inside, 0.0) * factors[i]
    return x


@triton.jit
def write_normed(
    x: tensor,
    weight: tensor,
    eps: tensor,
    width: tensor,
    total: tensor,
    out: tensor,
    at: tensor,
    inside: tensor,
) -> None:
    if weight is not None:
        if total is not None:
            tl.store(total + at, x, inside)
        x *= tl.rsqrt(tl.sum(x * x) / width + eps) * weight
    write(out + at, x, inside)


@triton.jit
def _combine(
    terms: tl.tuple,
    strides: tl.tuple,
    factors: tl.tuple,
    picks: tensor,
    total: tensor,
    norm: tensor,
    eps: tensor,
    out: tensor,
    out_stride: tensor,
    width: tensor,
    WIDTH: constexpr,
    OWN_WEIGHTS: constexpr,
) -> None:
    follow()
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    source = row if picks is None else tl.load(picks + row).to(tl.int64)
    column, inside = tl.program_id(1) * width + within, within < width
    x = sum_terms(terms, strides, factors, source, column, inside)
    weight = None
    if norm is not None:
        weight = tl.load(norm + (column if OWN_WEIGHTS else within), inside)
    write_normed(x, weight, eps, width, total, out, row * out_stride + column, inside)


def combine(
    terms: list[Tensor],
    factors: tuple[float, ...],
    picks: Inputs | None,
    total: Tensor | None,
    norm: Tensor | None,
    eps: float,
    out: Tensor,
) -> None:
    width = out.shape[1] if norm is None else norm.shape[-1]
    _combine[len(out), out.shape[1] // width](
        *(tuple(terms), tuple(term.stride(0) for term in terms), factors),
        *(picks and picks.outputs, total, norm, eps, out, out.stride(0)),
        *(width, power_of_two(width), norm is not None and norm.dim() > 1),
        num_warps=8,
        launch_pdl=starts_early(out),
    )

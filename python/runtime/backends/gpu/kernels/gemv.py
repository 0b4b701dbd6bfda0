"""Products of a few rows with packed weights. A program takes one row and one panel."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import ceil_div, power_of_two, write_product
from runtime.backends.gpu.kernels.reader import layout_of, read_block
from runtime.backends.gpu.memory import Packed, form_of
from runtime.backends.gpu.spec import PANEL, Store

_MAX_BLOCKS = 64  # read at once
_FEW_OUTPUTS = 512


@triton.jit(do_not_specialize=["rows", "matrices", "blocks", "skipped", "height", "columns"])
def _gemv(
    x: tensor,
    x_strides: tl.tuple,
    weights: tensor,
    matrix_bytes: tensor,
    panel_bytes: tensor,
    blocks: tensor,
    skipped: tensor,
    codebook: tensor,
    bias: tensor,
    picks: tensor,
    picks_stride: tensor,
    out: tensor,
    out_strides: tl.tuple,
    rows: tensor,
    matrices: tensor,
    height: tensor,
    columns: tensor,
    F: constexpr,
    BLOCKS: constexpr,
    RAGGED: constexpr,
    STORE: constexpr,
) -> None:
    # Rows vary fastest, so that a panel is read from memory once and then from the cache.
    row, panel, slot = tl.program_id(0) % rows, tl.program_id(0) // rows, tl.program_id(1)
    matrix = slot if picks is None else tl.load(picks + row * picks_stride + slot)
    if matrix < matrices:
        x += row * x_strides[0] + slot * x_strides[1]
        start = weights + matrix.to(tl.int64) * matrix_bytes + panel.to(tl.int64) * panel_bytes
        lane = tl.arange(0, 16)
        sums = tl.zeros((BLOCKS, 16), tl.float32)
        for first in range(0, blocks, BLOCKS):
            wanted = first + tl.arange(0, BLOCKS)[:, None]
            index = tl.minimum(wanted, blocks - 1)
            values = read_block(start, index, lane[None, :], skipped, codebook, F)
            products = tl.zeros((BLOCKS, 16), tl.float32)
            for column in tl.static_range(32):
                if RAGGED:
                    inputs = tl.load(x + index * 32 + column, index * 32 + column < columns, 0.0)
                else:
                    inputs = tl.load(x + index * 32 + column)
                products += values[column] * inputs.to(tl.float32)
            sums += tl.where(wanted < blocks, products, 0.0)
        result, line = tl.sum(sums, 0), panel * 16 + lane
        if bias is not None:
            result += tl.load(bias + line, line < height)
        out += row * out_strides[0] + slot * out_strides[1]
        write_product(out + line, result, line < height, STORE)


def gemv(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    store: Store,
    bias: Tensor | None = None,
    picks: Tensor | None = None,
) -> None:
    rows, slots, columns = x.shape
    layout = layout_of(weight)
    blocks = min(_MAX_BLOCKS, max(8, power_of_two(layout[1])))
    programs = rows * ceil_div(weight.rows, PANEL)
    # A router has few panels, so each needs more loads in flight. Rows do not count here, since
    # the number of warps decides the order of the sum.
    is_small = weight.rows * slots <= _FEW_OUTPUTS
    _gemv[programs, slots](
        *(x, x.stride()[:2]),
        *(weight.data, weight.data.stride(0), *layout, weight.codebook, bias),
        *(picks, 0 if picks is None else picks.stride(0)),
        *(out, out.stride()[:2]),
        *(rows, len(weight.data), weight.rows, columns),
        *(form_of(weight.type), blocks, columns % 32 != 0, int(store)),
        num_warps=blocks // (2 if is_small and blocks == _MAX_BLOCKS else 8),
    )

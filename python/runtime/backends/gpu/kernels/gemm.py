"""Products of hundreds of rows, which repay unpacking the weights to halves beforehand."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.common.slices import PANEL, padded, whole_panels
from runtime.backends.gpu.kernels.common import ceil_div, chip_of, write_product
from runtime.backends.gpu.kernels.reader import layout_of, read_block
from runtime.backends.gpu.memory import Lists, Packed, form_of
from runtime.backends.gpu.spec import Store

_UNPACKED_AT_ONCE = 32  # blocks of a panel
_TILE_DEPTH = 64


@triton.jit(do_not_specialize=["blocks", "skipped", "panels"])
def _unpack(
    weights: tensor,
    matrix_bytes: tensor,
    panel_bytes: tensor,
    blocks: tensor,
    skipped: tensor,
    codebook: tensor,
    out: tensor,
    panels: tensor,
    F: constexpr,
    COUNT: constexpr,
) -> None:
    # Neighbours take the same block of consecutive panels, so that their stores are contiguous.
    wanted = tl.program_id(0) * COUNT + tl.arange(0, COUNT)[:, None]
    item = tl.minimum(wanted, panels * blocks - 1)
    panel, index, lane = item % panels, item // panels, tl.arange(0, 16)[None, :]
    matrix = tl.program_id(1).to(tl.int64)
    start = weights + matrix * matrix_bytes + panel.to(tl.int64) * panel_bytes
    values = read_block(start, index, lane, skipped, codebook, F)
    out += ((matrix * blocks + index) * 32 * panels + panel) * 16 + lane
    for column in tl.static_range(32):
        tl.store(out + column * panels * 16, values[column])


def unpack(weight: Packed, scratch: Tensor) -> Tensor:
    count, columns, rows = len(weight.data), padded(weight.columns), whole_panels(weight.rows)
    out = scratch[: 2 * count * columns * rows].view(torch.float16).view(count, columns, rows)
    layout = layout_of(weight)
    _unpack[ceil_div(rows // PANEL * layout[1], _UNPACKED_AT_ONCE), count](
        *(weight.data, weight.data.stride(0), *layout, weight.codebook),
        *(out, rows // PANEL, form_of(weight.type), _UNPACKED_AT_ONCE),
    )
    return out


@triton.jit(
    do_not_specialize=["rows", "row_tiles", "slots"],
    do_not_specialize_on_alignment=["lists", "lengths"],
)
def _gemm(
    x: tensor,
    x_strides: tl.tuple,
    weights: tensor,
    weight_strides: tl.tuple,
    bias: tensor,
    lists: tensor,
    lists_stride: tensor,
    lengths: tensor,
    out: tensor,
    out_strides: tl.tuple,
    rows: tensor,
    row_tiles: tensor,
    slots: tensor,
    height: tensor,
    columns: tensor,
    M: constexpr,
    N: constexpr,
    K: constexpr,
    STORE: constexpr,
) -> None:
    matrix = tl.program_id(1)
    line = tl.program_id(0) // row_tiles * N + tl.arange(0, N)
    depth = tl.arange(0, K)
    weights += matrix.to(tl.int64) * weight_strides[0]
    if lists is not None:
        rows = tl.load(lengths + matrix)
    for first in range(tl.program_id(0) % row_tiles * M, rows, row_tiles * M):
        wanted = first + tl.arange(0, M)
        row, slot = tl.minimum(wanted, rows - 1), matrix + tl.zeros((M,), tl.int32)
        if lists is not None:
            choice = tl.load(lists + row * lists_stride + matrix)
            row, slot = choice // slots, choice % slots
        row = row.to(tl.int64)
        left = x + (row * x_strides[0] + slot * x_strides[1])[:, None] + depth[None, :]
        right = weights + depth[:, None] * weight_strides[1] + line[None, :]
        sums = tl.zeros((M, N), tl.float32)
        for done in range(0, columns, K):
            inside = depth < columns - done
            a = tl.load(left, inside[None, :], 0.0).to(tl.float16)
            b = tl.load(right, inside[:, None] & (line < weight_strides[1])[None, :], 0.0)
            sums = tl.dot(a, b, sums)
            left += K
            right += K * weight_strides[1]
        if bias is not None:
            sums += tl.load(bias + line, line < height)[None, :]
        target = out + (row * out_strides[0] + slot * out_strides[1])[:, None] + line[None, :]
        write_product(target, sums, (wanted < rows)[:, None] & (line < height)[None, :], STORE)


def _tile(outputs: int, height: int, x: Tensor) -> tuple[int, int, int, int]:
    """Rows, lines, warps and stages of the largest tile that leaves few processors idle."""
    chip = chip_of(x.device)
    each = outputs // chip.processors
    if not chip.has_large_tiles:
        return 64, 128, 4, 3
    if each <= 3 * 128 * 128 // 4:
        return 64, 128, 4, 4
    if x.dtype is torch.float32:  # which takes more registers and shared memory
        return 128, 128, 8, 3
    return (128, 256, 8, 4) if each > 3 * 128 * 256 // 2 and height % 256 == 0 else (128, 128, 4, 4)


def gemm(
    x: Tensor,
    unpacked: Tensor,
    out: Tensor,
    store: Store,
    bias: Tensor | None = None,
    lists: Lists | None = None,
) -> None:
    rows, slots, columns = x.shape
    height = out.shape[2]
    # A list's length is known only on the device, so programs loop over what exceeds the usual.
    usual = 2 * lists.mean if lists else rows
    outputs = (lists.mean if lists else rows) * height * len(unpacked)
    tile, lines, warps, stages = _tile(outputs, height, x)
    row_tiles = ceil_div(usual, tile)
    _gemm[row_tiles * ceil_div(height, lines), len(unpacked)](
        *(x, x.stride()[:2], unpacked, unpacked.stride()[:2], bias),
        *((lists.choices, lists.choices.stride(0), lists.lengths) if lists else (None, 0, None)),
        *(out, out.stride()[:2], rows, row_tiles, slots, height, columns),
        *(tile, lines, _TILE_DEPTH, int(store)),
        num_warps=warps,
        num_stages=stages,
    )

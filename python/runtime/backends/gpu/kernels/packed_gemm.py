"""Products of many rows with packed weights, which become halves in registers.

The weights are the left operand, which the matrix units take from registers. A thread decodes one
whole block of a few lines (rows of the matrix), so it reads their scales once, and four
neighbouring threads make a step of 128 columns. Lines and columns are then renumbered so that each
value is already where those units want it. The order of a sum's terms is free, so that costs only
the same renumbering of the inputs' columns and the outputs' lines.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import (
    Chip,
    ceil_div,
    chip_of,
    follow,
    power_of_two,
    silu,
    starts_early,
    write_product,
)
from runtime.backends.gpu.kernels.reader import layout_of, read_halves
from runtime.backends.gpu.memory import Form, Lists, Packed, Partials, form_of
from runtime.backends.gpu.spec import Store

_WARPS = constexpr(4)
_STEP = constexpr(128)  # columns


class _Tile(NamedTuple):
    rows: int
    lanes: int  # lines for each thread
    run: int  # neighbouring columns that the matrix units take from one thread
    stages: int

    @property
    def lines(self) -> int:
        return 8 * int(_WARPS.value) * self.lanes


@triton.jit
def _as_operand(halves: tensor, LANES: constexpr, RUN: constexpr) -> tensor:
    """From `[thread, lane, column]`, where a warp is 8 sets of lanes by 4 blocks."""
    halves = halves.reshape(_WARPS, 8, 4, LANES // 2, 2, 32 // RUN, RUN)
    return halves.permute(3, 0, 4, 1, 5, 2, 6).reshape(8 * _WARPS * LANES, _STEP)


@triton.jit
def _in_order(sums: tensor, ROWS: constexpr, LANES: constexpr) -> tensor:
    """From the operand's `[line, row]` to the output's `[row, line]`."""
    sums = sums.reshape(LANES // 2, _WARPS, 2, 8, ROWS)
    return sums.permute(4, 1, 3, 0, 2).reshape(ROWS, 8 * _WARPS * LANES)


@triton.jit
def _gather(sums: tensor, partials: tensor, arrivals: tensor, mask: tensor) -> tuple[tensor, ...]:
    """The sum over a tile's splits, in their order, and whether this program, the last, has it."""
    ROWS: constexpr = sums.shape[0]
    LINES: constexpr = sums.shape[1]
    tile, splits = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
    partials += tile * splits * ROWS * LINES
    partials += tl.arange(0, ROWS)[:, None] * LINES + tl.arange(0, LINES)[None, :]
    tl.store(partials + tl.program_id(2) * ROWS * LINES, sums, mask)
    tl.debug_barrier()
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    total = tl.zeros((ROWS, LINES), tl.float32)
    if is_last:
        tl.store(arrivals + tile, 0)
        AT_ONCE: constexpr = 128 // ROWS if ROWS > 16 else 8
        for first in range(0, splits, AT_ONCE):
            for i in tl.static_range(AT_ONCE):
                part = partials + (first + i) * ROWS * LINES
                total += tl.load(part, mask & (first + i < splits), 0.0, cache_modifier=".cg")
    return total, is_last


@triton.jit(
    do_not_specialize=["blocks", "skipped", "rows", "row_tiles", "slots", "share"],
    do_not_specialize_on_alignment=["lists", "lengths"],
)
def _packed_gemm(
    x: tensor,
    x_strides: tl.tuple,
    weights: tensor,
    gates: tensor,
    matrix_bytes: tensor,
    panel_bytes: tensor,
    blocks: tensor,
    skipped: tensor,
    codebook: tensor,
    bias: tensor,
    lists: tensor,
    lists_stride: tensor,
    lengths: tensor,
    out: tensor,
    out_strides: tl.tuple,
    partials: tensor,
    arrivals: tensor,
    rows: tensor,
    row_tiles: tensor,
    slots: tensor,
    height: tensor,
    columns: tensor,
    share: tensor,
    F: constexpr,
    STORE: constexpr,
    ROWS: constexpr,
    LANES: constexpr,
    RUN: constexpr,
) -> None:
    follow()
    LINES: constexpr = 8 * _WARPS * LANES
    matrix, top = tl.program_id(1), tl.program_id(0) // row_tiles * LINES
    thread, line = tl.arange(0, 32 * _WARPS)[:, None], top + tl.arange(0, LINES)
    panel = tl.minimum((top + thread // 4 * LANES) // 16, (height - 1) // 16)
    start = matrix.to(tl.int64) * matrix_bytes + panel.to(tl.int64) * panel_bytes
    # A remainder in place of the mask would hide from the compiler that lanes are aligned.
    lane = (thread // 4 & 16 // LANES - 1) * LANES + tl.arange(0, LANES)[None, :]
    depth = tl.arange(0, _STEP)
    column = depth // RUN % 4 * 32 + depth // (4 * RUN) * RUN + depth % RUN
    column = tl.max_contiguous(tl.multiple_of(column, RUN), RUN)[None, :]
    begin = tl.program_id(2) * share * 4
    if lists is not None:
        rows = tl.load(lengths + matrix)
    for first in range(tl.program_id(0) % row_tiles * ROWS, rows, row_tiles * ROWS):
        row, slot = first + tl.arange(0, ROWS), matrix + tl.zeros((ROWS,), tl.int32)
        exists, row = row < rows, tl.minimum(row, rows - 1)
        if lists is not None:
            choice = tl.load(lists + row * lists_stride + matrix)
            row, slot = choice // slots, choice % slots
        row = row.to(tl.int64)
        source = x + (row * x_strides[0] + slot * x_strides[1])[:, None] + column
        sums, gate_sums = tl.zeros((LINES, ROWS), tl.float32), tl.zeros((LINES, ROWS), tl.float32)
        for done in range(begin, tl.minimum(begin + share * 4, blocks), 4):
            inside = column < columns - done * 32
            if ROWS == 16 and LANES == 4:  # elsewhere this mask costs more than it saves
                inside &= exists[:, None]
            inputs = tl.load(source + done * 32, inside, 0.0).to(tl.float16).T
            index = tl.minimum(done + thread % 4, blocks - 1)
            halves = read_halves(weights + start, index, lane, skipped, codebook, F)
            sums = tl.dot(_as_operand(halves, LANES, RUN), inputs, sums)
            if gates is not None:
                halves = read_halves(gates + start, index, lane, skipped, codebook, F)
                gate_sums = tl.dot(_as_operand(halves, LANES, RUN), inputs, gate_sums)
        if gates is not None:
            sums *= silu(gate_sums)
        result, mask = _in_order(sums, ROWS, LANES), exists[:, None] & (line < height)[None, :]
        if partials is not None and tl.num_programs(2) > 1:
            result, is_last = _gather(result, partials, arrivals, mask)
            mask &= is_last
        if bias is not None:
            result += tl.load(bias + line, line < height)[None, :]
        target = out + row * out_strides[0] + slot * out_strides[1]
        write_product(target[:, None] + line[None, :], result, mask, STORE)


def _tile(rows: int, form: Form, is_gated: bool, chip: Chip) -> _Tile:
    # Only Hopper's units take 64 rows with no detour through shared memory, and their runs are
    # pairs. For the others Triton makes runs the longer, the narrower the loads that feed them.
    is_hopper, has_byte_planes = chip.generation == 9, form.multiplier_bits + form.minimum_bits > 0
    rows = min(64 if is_hopper else 32, max(16, power_of_two(rows)))
    run = 2 if is_hopper else 8 if has_byte_planes else 4
    # Four lanes halve the reads of the inputs, and make a load from a byte plane wide enough to
    # be issued a step ahead. Two leave room for more programs.
    size = form.block_bytes * (1 + is_gated)
    is_wide = size <= 768 and (rows > 16 or (has_byte_planes and not form.indices))
    return _Tile(rows, 4 if is_wide else 2, run, 3 if size <= 1024 or chip.has_large_tiles else 2)


def _splits(tiles: int, steps: int, rows: int, chip: Chip) -> int:
    """Programs that share a tile's columns. The more rows, the more it costs to gather them."""
    one_each = min(chip.processors // tiles, steps // 2)
    return max(one_each, min(2 * chip.processors // tiles, steps // (2 if rows == 16 else 4)))


def packed_gemm(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    store: Store,
    bias: Tensor | None = None,
    lists: Lists | None = None,
    gate: Packed | None = None,
    partials: Partials | None = None,
) -> None:
    rows, slots, columns = x.shape
    chip, form, matrices = chip_of(x.device), form_of(weight.type), len(weight.data)
    # A list's length is known only on the device, so programs loop over what exceeds the usual.
    usual = 3 * lists.mean // 2 if lists else rows
    tile = _tile(usual, form, gate is not None, chip)
    row_tiles = ceil_div(usual, tile.rows)
    tiles, steps = row_tiles * ceil_div(weight.rows, tile.lines), ceil_div(columns, _STEP.value)
    splits = 1
    if partials and not (lists or gate) and tiles * matrices <= partials.arrivals.numel():
        room = partials.sums.numel() // (tiles * matrices * tile.rows * tile.lines)
        splits = max(1, min(room, _splits(tiles * matrices, steps, tile.rows, chip)))
    share = ceil_div(steps, splits)
    _packed_gemm[tiles, matrices, ceil_div(steps, share)](
        *(x, x.stride()[:2], weight.data, gate and gate.data, weight.data.stride(0)),
        *(*layout_of(weight), weight.codebook, bias),
        *((lists.choices, lists.choices.stride(0), lists.lengths) if lists else (None, 0, None)),
        *(out, out.stride()[:2]),
        *(partials or (None, None)),
        *(rows, row_tiles, slots, weight.rows, columns, share),
        *(form, int(store), tile.rows, tile.lanes, tile.run),
        num_warps=_WARPS.value,
        num_stages=tile.stages,
        launch_pdl=starts_early(x),
    )

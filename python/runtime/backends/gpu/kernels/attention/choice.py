"""An indexer's best spans. A program finds the lowest chosen score bit by bit, and then lists."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import follow, starts_early
from runtime.graph import ops

_PIECE = constexpr(4096)


@triton.jit
def _keys(scores: tensor, span: tensor, count: tensor, latest: tensor, LOCAL: constexpr) -> tensor:
    """Unsigned numbers in the order of the scores. Past `count` they are 0, which no score is."""
    score = tl.load(scores + span, span < count)
    if LOCAL > 0:
        score = tl.where((span <= latest) & (span > latest - LOCAL), float("inf"), score)
    bits = score.to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits) ^ -(2**31)
    return tl.where(span < count, key, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _count_above(
    scores: tensor, count: tensor, latest: tensor, bar: tensor, LOCAL: constexpr
) -> tensor:
    found = tl.zeros((_PIECE,), tl.int32)
    for first in range(0, count, _PIECE):
        keys = _keys(scores, first + tl.arange(0, _PIECE), count, latest, LOCAL)
        found += (keys > bar).to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["positions"])
def _choose(
    scores: tensor,
    width: tensor,
    positions: tensor,
    out: tensor,
    out_stride: tensor,
    TOP_K: constexpr,
    PERIOD: constexpr,
    BLOCK: constexpr,
    LOCAL: constexpr,
) -> None:
    follow()
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    scores += (row * tl.num_programs(1) + group) * width
    out += row * out_stride + group * TOP_K
    seen = tl.cdiv((tl.load(positions + row) + 1) // PERIOD, BLOCK)
    count, latest = tl.minimum(tl.maximum(seen, TOP_K), width), seen - 1
    # The highest bar that `TOP_K` keys reach. One that no others reach is as good.
    bar, bit, reached = tl.zeros((), tl.uint32), tl.full((), 2**31, tl.uint32), count
    while (bit > 0) & (reached > TOP_K):
        found = _count_above(scores, count, latest, (bar | bit) - 1, LOCAL)
        bar = tl.where(found >= TOP_K, bar | bit, bar)
        reached, bit = tl.where(found >= TOP_K, found, reached), bit >> 1
    ties, listed = TOP_K - _count_above(scores, count, latest, bar, LOCAL), 0
    for first in range(0, count, _PIECE):
        span = first + tl.arange(0, _PIECE)
        keys = _keys(scores, span, count, latest, LOCAL)
        is_tie = (keys == bar).to(tl.int32)
        chosen = ((keys > bar) | ((keys == bar) & (tl.cumsum(is_tie) <= ties))).to(tl.int32)
        tl.store(out + listed + tl.cumsum(chosen) - 1, span, chosen > 0)
        ties -= tl.sum(is_tie)
        listed += tl.sum(chosen)


def choose(op: ops.Select, scores: Tensor, positions: Tensor, out: Tensor) -> None:
    rows, groups, width = scores.shape
    _choose[rows, groups](
        *(scores, width, positions, out, out.stride(0)),
        *(op.top_k, op.keys.period, op.block, op.local),
        num_warps=8,
        launch_pdl=starts_early(out),
    )

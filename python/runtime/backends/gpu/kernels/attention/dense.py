"""Paged causal attention, grouped or latent, with an online softmax.

A program takes a tile of the queries that share one cached head, token by token and head by head.
When that leaves the chip idle, as in decode, the keys are split too and a second kernel merges.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime import _native
from runtime.backends.common.slices import padded
from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.kernels.attention.softmax import (
    LOG2_E,
    load_cached,
    load_query,
    merge,
    no_keys,
    splits_that_fit,
    store_mixed,
    with_keys,
)
from runtime.backends.gpu.kernels.common import (
    Chip,
    ceil_div,
    chip_of,
    dot_size,
    follow,
    starts_early,
)
from runtime.backends.gpu.memory import Cache

_PAGE = constexpr(_native.PAGE_TOKENS)
_FEW_SPLITS, _KEYS_PER_SPLIT = 32, 128  # more splits than that repay merging with so many keys
_WIDEST_IN_LARGE_TILES = 512 + 64  # a cached head; shared memory holds no more


@dataclass(frozen=True)
class _Shape:
    heads: int
    kv_heads: int
    widths: tuple[int, int]
    sizes: tuple[int, int]  # the widths as powers of two
    cached: int  # width of a head in the cache
    second_start: int
    value_part: int
    queries: int  # in a tile
    keys: int
    window: int


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _attend(
    query: tensor,
    query_stride: tensor,
    second_query: tensor,
    second_stride: tensor,
    values: tensor,
    scales: tensor,
    offsets: tensor,
    pasts: tensor,
    pages: tensor,
    table_stride: tensor,
    scale: tensor,
    sinks: tensor,
    splits: tensor,
    partials: tensor,
    out: tensor,
    out_stride: tensor,
    S: constexpr,
) -> None:
    GROUP: constexpr = S.heads // S.kv_heads
    WIDTH: constexpr = S.widths[S.value_part]
    SIZE: constexpr = S.sizes[S.value_part]
    QUERIES: constexpr = S.queries
    follow()
    # The last tiles see the most keys, so they go first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence, kv_head, split = (
        tl.program_id(1),
        tl.program_id(2) // splits,
        tl.program_id(2) % splits,
    )
    first_row, past = tl.load(offsets + sequence), tl.load(pasts + sequence)
    count = (tl.load(offsets + sequence + 1) - first_row) * GROUP
    if tile * QUERIES < count:
        wanted = tile * QUERIES + tl.arange(0, QUERIES)
        item = tl.minimum(wanted, count - 1)
        row, head = (first_row + item // GROUP).to(tl.int64), kv_head * GROUP + item % GROUP
        position = past + item // GROUP
        q = load_query(query, row * query_stride + head * S.widths[0], S.widths[0], S.sizes[0])
        if second_query is not None:
            start = row * second_stride + head * S.widths[1]
            second_q = load_query(second_query, start, S.widths[1], S.sizes[1])

        end = past + (tl.minimum((tile + 1) * QUERIES, count) - 1) // GROUP + 1
        begin = 0
        if S.window > 0:
            begin = tl.maximum(past + tile * QUERIES // GROUP + 1 - S.window, 0) // S.keys * S.keys
        share = tl.cdiv(end - begin, splits * S.keys) * S.keys
        begin += split * share
        largest, total, mixed = no_keys(sinks, head, split, SIZE)
        for first in range(begin, tl.minimum(end, begin + share), S.keys):
            page = tl.load(pages + sequence * table_stride + first // _PAGE).to(tl.int64)
            key = first + tl.arange(0, S.keys)
            at = ((page * _PAGE + key % _PAGE) * S.kv_heads + kv_head) * S.cached
            one = load_cached(values, scales, at, key < end, S.widths[0], S.sizes[0])
            at += S.second_start
            two = load_cached(values, scales, at, key < end, S.widths[1], S.sizes[1])
            scores = tl.dot(q, tl.trans(one))
            if second_query is not None:
                scores = tl.dot(second_q, tl.trans(two), scores)
            scores = tl.where(key[None, :] <= position[:, None], scores * scale, -float("inf"))
            if S.window > 0:
                scores = tl.where(
                    position[:, None] - key[None, :] < S.window, scores, -float("inf")
                )
            value = one if S.value_part == 0 else two
            largest, total, mixed = with_keys(scores, value, largest, total, mixed)
        target = out + row * out_stride + head * WIDTH
        partial = (row * S.heads + head) * splits + split
        store_mixed(target, partials, partial, wanted < count, largest, total, mixed, WIDTH)


def _tiles(queries: int, groups: int, sizes: tuple[int, int], chip: Chip) -> tuple[int, int, int]:
    """Queries and keys in a tile, and warps, for `groups` sets of queries that share keys."""
    is_wide = max(sizes) > 128
    tile, keys, warps = (32, 32, 8) if is_wide else (64, 64, 4)
    if max(sizes) > 512:
        return 16, 16, warps
    if queries <= 16 or (is_wide and not chip.has_large_tiles):
        return 16, keys, warps
    can_double = chip.has_large_tiles and sum(sizes) <= _WIDEST_IN_LARGE_TILES
    least = (1.8 if is_wide else 2) * tile * chip.processors  # queries that still fill the chip
    if can_double and queries > 2 * tile and queries * groups >= least:
        return 2 * tile, 64, warps
    return tile, keys, warps


def attend(
    step: Inputs,
    query: Tensor,
    second_query: Tensor | None,
    cache: Cache,
    scale: float,
    scratch: Tensor,
    out: Tensor,
    window: int = 0,
    sinks: Tensor | None = None,
) -> None:
    heads, (_, kv_heads, cached) = out.shape[1], cache.values.shape
    chip, queries = chip_of(out.device), step.longest * heads // kv_heads
    first, second = map(dot_size, cache.widths)
    tile, keys, warps = _tiles(queries, len(step.past) * kv_heads, (first, second), chip)
    parts = (cache.widths, (first, second), cached, padded(cache.widths[0]))
    value_part = int(second_query is None and cache.widths[1] > 0)
    shape = _Shape(heads, kv_heads, *parts, value_part, tile, keys, window)

    tiles, sequences = ceil_div(queries, shape.queries), len(step.past)
    # Merging costs more with every row, so a long step is split only to occupy each processor.
    wanted = (2 if step.longest == 1 else 1) * chip.processors // (tiles * sequences * kv_heads)
    most = max(_FEW_SPLITS, step.reach // _KEYS_PER_SPLIT) if step.longest == 1 else _FEW_SPLITS
    splits = splits_that_fit(min(wanted, most), scratch, out)
    partials = scratch.view(torch.float32) if splits > 1 else None
    _attend[tiles, sequences, kv_heads * splits](
        *(query, query.stride(0)),
        *(second_query, 0 if second_query is None else second_query.stride(0)),
        *(cache.values, cache.scales, step.offsets, step.past, step.pages, step.pages.stride(0)),
        *(scale * LOG2_E.value, sinks, splits, partials, out, out.stride(0), shape),
        num_warps=warps,
        num_stages=2,
        launch_pdl=starts_early(out),
    )
    if partials is not None:
        merge(partials, splits, out)

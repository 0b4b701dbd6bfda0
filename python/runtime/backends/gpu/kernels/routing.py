"""Picks each row's experts, and lists each expert's rows."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import power_of_two
from runtime.graph import ops

_TAKEN = constexpr(-float("inf"))
_WORST = constexpr(-1e30)


@triton.jit
def _places(merit: tensor, index: tensor) -> tensor:
    """How many entries come before each: the larger ones, and the equal ones of a lower index."""
    ties = (merit[None, :] == merit[:, None]) & (index[None, :] < index[:, None])
    return tl.sum(((merit[None, :] > merit[:, None]) | ties).to(tl.int32), 1)


@triton.jit
def _in_best_groups(
    merit: tensor,
    expert: tensor,
    SIZE: constexpr,
    GROUPS: constexpr,
    USED: constexpr,
    RANK: constexpr,
) -> tensor:
    group = tl.arange(0, GROUPS)
    member = expert[None, :] // SIZE == group[:, None]
    merits = tl.where(member, merit[None, :], _TAKEN)
    best, leader = tl.max(merits, 1, return_indices=True)
    if RANK == 2 and SIZE > 1:
        best += tl.max(tl.where(expert[None, :] == leader[:, None], _TAKEN, merits), 1)
    kept = _places(best, group) < USED
    return tl.max((member & kept[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _route(
    logits: tensor,
    logits_stride: tensor,
    bias: tensor,
    rank_of: tensor,
    picks: tensor,
    live: tensor,
    routes: tensor,
    routes_stride: tensor,
    ranks: tensor,
    ranks_stride: tensor,
    scale: tensor,
    EXPERTS: constexpr,
    SIZE: constexpr,
    USED: constexpr,
    SCORING: constexpr,
    NORMALIZE: constexpr,
    GROUP_SIZE: constexpr,
    GROUPS: constexpr,
    GROUPS_USED: constexpr,
    GROUP_RANK: constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, SIZE)
    exists = expert < EXPERTS
    x = tl.load(logits + row * logits_stride + expert, exists, _TAKEN).to(tl.float32)
    rank, counts = tl.load(rank_of + expert, exists), row < tl.load(live)
    if SCORING == "sigmoid":
        scores = 1 / (1 + tl.exp(-x))
    elif SCORING == "sqrt_softplus":
        small = tl.exp(-tl.abs(x))  # the series where 1 + small would round it away
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(x, 0.0) + tail)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merit = scores if bias is None else scores + tl.load(bias + expert, exists)
    # NaN ranks lowest, so that even a broken model picks distinct experts.
    merit = tl.where(exists, tl.where(merit > _WORST, merit, _WORST), _TAKEN)
    if GROUPS_USED * GROUP_SIZE < EXPERTS:
        kept = _in_best_groups(merit, expert, GROUP_SIZE, GROUPS, GROUPS_USED, GROUP_RANK)
        merit = tl.where(kept, merit, _TAKEN)

    choice = tl.full((SIZE,), -1, tl.int32)
    for i in tl.static_range(USED):
        is_best = expert == tl.min(tl.where(merit == tl.max(merit), expert, SIZE))
        choice, merit = tl.where(is_best, i, choice), tl.where(is_best, _TAKEN, merit)
    chosen = choice >= 0
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    tl.store(routes + row * routes_stride + choice, expert.to(tl.float32), chosen)
    tl.store(routes + row * routes_stride + USED + choice, scores * scale, chosen)
    tl.store(ranks + row * ranks_stride + choice, rank, chosen)
    tl.atomic_add(picks + expert, 1, chosen & counts, sem="relaxed")


def route(
    logits: Tensor,
    rule: ops.Route,
    bias: Tensor | None,
    rank_of: Tensor,
    picks: Tensor,
    live: Tensor,
    routes: Tensor,
    ranks: Tensor,
) -> None:
    rows, experts = logits.shape
    _route[(rows,)](
        *(logits, logits.stride(0), bias, rank_of, picks, live),
        *(routes, routes.stride(0), ranks, ranks.stride(0), float(rule.scale)),
        *(experts, power_of_two(experts), rule.top_k, rule.scoring, rule.normalize),
        *(experts // rule.groups, power_of_two(rule.groups), rule.groups_used, rule.group_rank),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["choices"])
def _list_choices(
    ranks: tensor,
    ranks_stride: tensor,
    choices: tensor,
    lists: tensor,
    lists_stride: tensor,
    lengths: tensor,
    USED: constexpr,
) -> None:
    rank, length = tl.program_id(0), 0
    for first in range(0, choices, 2048):
        choice = first + tl.arange(0, 2048)
        mine = tl.load(ranks + choice // USED * ranks_stride + choice % USED, choice < choices, -1)
        found = (mine == rank).to(tl.int32)
        place = length + tl.cumsum(found) - 1
        tl.store(lists + place * lists_stride + rank, choice, mine == rank)
        length += tl.sum(found)
    tl.store(lengths + rank, length)


def list_choices(ranks: Tensor, lists: Tensor, lengths: Tensor) -> None:
    _list_choices[(lists.shape[1],)](
        *(ranks, ranks.stride(0), ranks.numel(), lists, lists.stride(0), lengths, ranks.shape[1]),
        num_warps=8,
    )

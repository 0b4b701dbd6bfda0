"""Indexers, and attention to the rows that they choose, in plain torch.

Shapes depend on the width of the page tables alone, so a step of single tokens can be recorded.
Rows are taken in pieces that fit `SPARSE_FLOATS`.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runtime import _native
from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.memory import Cache
from runtime.backends.gpu.spec import LARGEST_HALF, SPARSE_FLOATS
from runtime.backends.gpu.torch_ops.caches import cached_parts, read_rows, sequences_of_rows
from runtime.graph import ops


def _reach(step: Inputs) -> int:
    """No sequence of the step is longer."""
    return step.pages.shape[1] * _native.PAGE_TOKENS


def _pieces(items: slice, floats_each: int) -> Iterator[slice]:
    size = max(1, SPARSE_FLOATS // 2 // floats_each)
    return (slice(a, min(a + size, items.stop)) for a in range(items.start, items.stop, size))


def select(
    step: Inputs, op: ops.Select, query: Tensor, weights: Tensor | None, keys: Cache, out: Tensor
) -> None:
    """Writes each group's spans in any order. Where there are too few, the rest are later ones."""
    if _reach(step) <= op.dense_length:
        return
    spans = -(-(_reach(step) // keys.period) // op.block)
    numbers, sequences = torch.arange(spans * op.block, device=out.device), sequences_of_rows(step)
    offsets = [0, len(out)] if step.longest == 1 else step.offsets.tolist()
    for run in map(slice, offsets, offsets[1:]):
        for rows in _pieces(run, 12 * op.groups * len(numbers)):
            counts = (step.positions[rows, None, None] + 1) // keys.period
            # The rows of one sequence share a reading of its keys.
            readers = slice(None) if step.longest == 1 else slice(-1, None)
            owners, heads = sequences[rows][readers], query[rows].float()
            scores = heads.new_empty(len(heads), op.groups, len(numbers))
            each = 2 * len(owners) * op.keys.width + len(heads) * op.heads
            for part in _pieces(slice(0, len(numbers)), each):
                wanted = numbers[None, None, part]
                cached = read_rows(step, keys, owners, wanted, wanted < counts[readers])
                products = heads @ cached_parts(keys, cached)[0].squeeze(1).squeeze(0).mT
                if op.relu:
                    products.relu_()
                if weights is not None:
                    products *= weights[rows, :, None]
                scores[..., part] = torch.unflatten(products, 1, (op.groups, -1)).sum(2)
            out[rows] = _best(op, scores.masked_fill_(numbers >= counts, -torch.inf), counts)


def _best(op: ops.Select, scores: Tensor, counts: Tensor) -> Tensor:
    scores = torch.unflatten(scores, 2, (-1, op.block)).amax(3)
    spans = torch.arange(scores.shape[2], device=scores.device)
    if op.local:
        ages = (counts - 1) // op.block - spans
        scores.masked_fill_((ages >= 0) & (ages < op.local), torch.inf)
    # Whole numbers that sort as the scores do, and put the earlier of two equals first.
    bits = scores.view(torch.int32)
    ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long() * 2**32 - spans
    return ranks.topk(op.top_k).indices.flatten(1)


def attend_sparsely(
    dense: Callable[..., None],
    step: Inputs,
    whole_step: Inputs,
    op: ops.Attend | ops.AttendLatent,
    queries: list[Tensor],
    caches: list[Cache],
    choices: Tensor | None,
    scratch: Tensor,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    """With two `queries`, both cached parts are keys. `whole_step` is for a second cache."""
    choice = op.choice if op.choice and _reach(step) > op.choice.dense_length else None
    if not choice and len(caches) == 1:
        second = queries[1] if len(queries) > 1 else None
        dense(step, queries[0], second, caches[0], op.scale, scratch, out, op.cache.window, sinks)
        return
    sequences, kv_heads = sequences_of_rows(step), op.cache.heads
    lists = [_seen(step, cache, op.cache.window) for cache in caches[:-1]]
    if choice and choices is not None:
        lists.append(_chosen(step, caches[-1], choice, choices))
    else:
        lists.append(_seen(whole_step, caches[-1], 0))
    count = sum(length for length, _ in lists)
    for rows in _pieces(slice(0, len(out)), count * (2 * op.cache.width + 2 * op.heads)):
        found = [find(rows) for _, find in lists]
        gathered = [
            read_rows(tables, cache, sequences[rows], *where)
            for tables, cache, where in zip((step, whole_step), caches, found, strict=False)
        ]
        parts = cached_parts(caches[0], torch.cat(gathered, 2) if len(caches) > 1 else gathered[0])
        scores = torch.stack(
            [
                torch.unflatten(query[rows].float(), 1, (kv_heads, -1)) @ keys.mT
                for query, keys in zip(queries, parts, strict=False)
            ]
        ).sum(0)
        seen = torch.cat([is_seen.expand(-1, kv_heads, -1) for _, is_seen in found], 2)
        scores.mul_(op.scale).masked_fill_(~seen[:, :, None], -torch.inf)
        values = parts[1] if len(queries) == 1 and caches[0].widths[1] else parts[0]
        mixed = (scores.softmax(3) @ values).flatten(1, 2)
        if sinks is not None:
            mixed *= (scores.logsumexp(3).flatten(1) - sinks).sigmoid()[..., None]
        out[rows] = mixed.clamp_(-LARGEST_HALF, LARGEST_HALF)


# A length, and what gives some tokens' lists: `[rows, groups, length]` numbers, and which count.
_List = tuple[int, Callable[[slice], tuple[Tensor, Tensor]]]


def _seen(step: Inputs, cache: Cache, window: int) -> _List:
    length = max(1, min(window or _reach(step), _reach(step) // cache.period))

    def find(rows: slice) -> tuple[Tensor, Tensor]:
        ends = (step.positions[rows, None, None] + 1) // cache.period
        numbers = ends + torch.arange(-length, 0, device=ends.device)
        return numbers, numbers >= 0

    return length, find


def _chosen(step: Inputs, cache: Cache, op: ops.Select, choices: Tensor) -> _List:
    span, tail = op.span // cache.period, (op.keys.period - 1) // cache.period

    def find(rows: slice) -> tuple[Tensor, Tensor]:
        lengths = step.positions[rows, None, None] + 1
        covered = -(-(lengths // op.keys.period) // op.block) * span
        starts = torch.unflatten(choices[rows], 1, (op.groups, -1))[..., None] * span
        spans = (starts + torch.arange(span, device=starts.device)).flatten(2)
        rest = (covered + torch.arange(tail, device=starts.device)).expand(-1, op.groups, -1)
        numbers = torch.cat([spans.masked_fill(spans >= covered, _reach(step)), rest], 2)
        return numbers, numbers < lengths // cache.period

    return op.top_k * span + tail, find

"""An indexer's scores, and attention to each token's own list of cached rows, in plain torch."""

import torch
from torch import Tensor

from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.memory import Cache
from runtime.backends.gpu.spec import LARGEST_HALF
from runtime.backends.gpu.torch_ops.caches import cached_parts, read_rows
from runtime.graph import ops

_List = tuple[Tensor, Tensor]  # `[rows, groups, length]` numbers of cached rows, and which count


def index_scores(
    step: Inputs,
    op: ops.Select,
    query: Tensor,
    weights: Tensor | None,
    keys: Cache,
    first_row: int,
    out: Tensor,
) -> None:
    """Into `[rows, groups, keys]`, for rows of one sequence or for single tokens.

    A key that a row cannot see scores minus infinity.
    """
    rows = slice(first_row, first_row + len(out))
    numbers = torch.arange(out.shape[2], device=out.device)[None, None]
    is_seen = numbers < (step.positions[rows, None, None] + 1) // keys.period
    readers = slice(None) if step.longest == 1 else slice(-1, None)
    cached = read_rows(step, keys, step.owners[rows][readers], numbers, is_seen[readers])
    products = query[rows].half().float() @ cached_parts(keys, cached)[0].squeeze(1).mT
    if op.relu:
        products.relu_()
    if weights is not None:
        products *= weights[rows, :, None]
    out.copy_(torch.unflatten(products, 1, (op.groups, -1)).sum(2))
    out.masked_fill_(~is_seen, -torch.inf)


def attend_listed(
    steps: list[Inputs],
    op: ops.Attend | ops.AttendLatent,
    queries: list[Tensor],
    caches: list[Cache],
    choices: Tensor | None,
    scratch: Tensor,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    """To the window of a first cache of two, and to the chosen rows of the last, or else all.

    Each cache has its step. With two `queries`, both cached parts are keys.
    """
    step, kv_heads = steps[0], op.cache.heads
    lists = [_seen(step, cache, op.cache.window) for cache in caches[:-1]]
    if op.choice and choices is not None:
        lists.append(_chosen(step, caches[-1], op.choice, choices))
    else:
        lists.append(_seen(step, caches[-1], 0))
    gathered = [
        read_rows(tables, cache, step.owners, *where)
        for tables, cache, where in zip(steps, caches, lists, strict=True)
    ]
    parts = cached_parts(caches[0], torch.cat(gathered, 2))
    by_part = zip(queries, parts, strict=False)
    products = [torch.unflatten(q.float(), 1, (kv_heads, -1)) @ keys.mT for q, keys in by_part]
    seen = torch.cat([is_seen.expand(-1, kv_heads, -1) for _, is_seen in lists], 2)
    scores = (torch.stack(products).sum(0) * op.scale).masked_fill_(~seen[:, :, None], -torch.inf)
    values = parts[1] if len(queries) == 1 and caches[0].widths[1] else parts[0]
    mixed = (scores.softmax(3) @ values).flatten(1, 2)
    if sinks is not None:
        mixed *= (scores.logsumexp(3).flatten(1) - sinks).sigmoid()[..., None]
    out.copy_(mixed.clamp_(-LARGEST_HALF, LARGEST_HALF))


def _seen(step: Inputs, cache: Cache, window: int) -> _List:
    ends = (step.positions[:, None, None] + 1) // cache.period
    length = max(1, min(window or step.reach, int(ends.max())))
    numbers = ends + torch.arange(-length, 0, device=ends.device)
    return numbers, numbers >= 0


def _chosen(step: Inputs, cache: Cache, op: ops.Select, choices: Tensor) -> _List:
    span, tail = op.span // cache.period, (op.keys.period - 1) // cache.period
    lengths = step.positions[:, None, None] + 1
    covered = -(-(lengths // op.keys.period) // op.block) * span
    starts = torch.unflatten(choices, 1, (op.groups, -1))[..., None] * span
    spans = (starts + torch.arange(span, device=starts.device)).flatten(2)
    rest = (covered + torch.arange(tail, device=starts.device)).expand(-1, op.groups, -1)
    numbers = torch.cat([spans.masked_fill(spans >= covered, step.reach), rest], 2)
    return numbers, numbers < lengths // cache.period


def choose(op: ops.Select, scores: Tensor, positions: Tensor, out: Tensor) -> None:
    """From `[row, group, span]`, each group's best spans in the order of their numbers."""
    spans = torch.arange(scores.shape[2], device=scores.device)
    if op.local:
        ages = ((positions[:, None, None] + 1) // op.keys.period - 1) // op.block - spans
        scores = scores.masked_fill((ages >= 0) & (ages < op.local), torch.inf)
    best = scores.sort(descending=True, stable=True).indices[:, :, : op.top_k]
    out.copy_(best.sort().values.flatten(1))

"""Indexers, and attention to the rows that they choose.

Shapes depend on the width of the page tables alone, so a step of single tokens can be recorded.
"""

import torch
from torch import Tensor

from runtime.backends.gpu.dispatch.kernel_set import KernelSet
from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.memory import Cache
from runtime.backends.gpu.spec import SPARSE_FLOATS
from runtime.graph import ops


def select(
    kernels: KernelSet,
    step: Inputs,
    op: ops.Select,
    query: Tensor,
    weights: Tensor | None,
    keys: Cache,
    within: Tensor | None,
    out: Tensor,
) -> None:
    """Writes each group's spans in any order. Where there are too few, the rest are later ones."""
    if step.reach <= op.dense_length:
        return
    count = -(-(step.reach // keys.period) // op.block) * op.block
    # Half the room, since the last piece is freed only once the next is made.
    size = max(1, SPARSE_FLOATS // (2 * op.groups * count))
    for run in [slice(0, len(out))] if step.longest == 1 else [rows for rows, _ in step.spans]:
        for first in range(run.start, run.stop, size):
            rows = slice(first, min(first + size, run.stop))
            scores = torch.empty(rows.stop - first, op.groups, count, device=out.device)
            kernels.index_scores(step, op, query, weights, keys, first, scores)
            if op.within and within is not None and step.reach > op.within.dense_length:
                _keep_candidates(scores, within[rows], op.within.block)
            if op.block > 1:
                scores = torch.unflatten(scores, 2, (-1, op.block)).amax(3)
            kernels.choose(op, scores, step.positions[rows], out[rows])


def _keep_candidates(scores: Tensor, spans: Tensor, block: int) -> None:
    rows, _, count = scores.shape
    is_out = torch.ones(rows, -(-count // block), dtype=torch.bool, device=scores.device)
    by_key = is_out.scatter_(1, spans.long(), 0)[:, :, None].expand(-1, -1, block).flatten(1)
    scores.masked_fill_(by_key[:, None, :count], -torch.inf)


def attend_sparsely(
    kernels: KernelSet,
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
    """`whole_step` is for a second cache."""
    if op.choice and step.reach <= op.choice.dense_length:
        choices = None
    if choices is None and len(caches) == 1:
        given = (queries[0], queries[1] if len(queries) > 1 else None, caches[0])
        kernels.attend(step, *given, op.scale, scratch, out, op.cache.window, sinks)
    else:
        steps = [step, whole_step][: len(caches)]
        kernels.attend_listed(steps, op, queries, caches, choices, scratch, sinks, out)

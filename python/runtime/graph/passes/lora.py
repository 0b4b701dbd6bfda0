"""Adds LoRA adapters to whichever ops use the weights that they change."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from runtime.graph import ops
from runtime.graph.graph import Graph
from runtime.graph.weight import Weight


class LowRank(NamedTuple):
    """What LoRA adds to a product: `up[a] · down[a] · x` for a row of adapter `a`."""

    down: Weight  # [adapters, rank, in]; beside an embedding, one table [vocabulary, rank]
    up: Weight  # [adapters, out, rank]


@dataclass(frozen=True)
class Updates:
    """By weight. A tied table has one update as an embedding and another as the output head."""

    linears: dict[Weight, LowRank] = field(default_factory=dict)
    tables: dict[Weight, LowRank] = field(default_factory=dict)


def with_lora(graph: Graph, updates: Updates) -> Graph:
    reduced = cache(ops.AdapterLinear)  # the parts of a fused weight share their first factor

    def adapted(op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Linear) and (update := updates.linears.get(op.weight)):
            return ops.AdapterLinear(reduced(op.x, update.down), update.up, op)
        if isinstance(op, ops.Embed) and (update := updates.tables.get(op.table)):
            return ops.AdapterLinear(ops.Embed(update.down, main=False), update.up, op)
        return op

    return graph.rewritten(adapted) if updates.linears or updates.tables else graph

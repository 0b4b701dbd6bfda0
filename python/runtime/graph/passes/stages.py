"""Cuts a graph into stages, at sums of the residual streams."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from runtime.errors import ModelError
from runtime.graph import ops
from runtime.graph.graph import Graph
from runtime.graph.passes.rows import op_lookbacks
from runtime.graph.patterns import without_scale
from runtime.graph.weight import FLOAT_TYPES

RESIDUAL = "residual"  # a stage's output, and the next one's input


def cut_graph(graph: Graph, memories: Sequence[int], holders: str = "ranks") -> list[Graph]:
    """A stage for each amount of memory, with weights in about those proportions."""
    places = _places_to_cut(graph)
    if len(places) < len(memories) - 1:
        raise ModelError(f"the model has room for {len(places) + 1} {holders}, not {len(memories)}")
    before = list(accumulate(sum(weight.nbytes for weight in op.weights) for op in graph.ops))
    stages, start = [], -1
    for index, memory in enumerate(accumulate(memories[:-1])):
        wanted, later_cuts = before[-1] * memory / sum(memories), len(memories) - 2 - index
        free = [place for place in places[: len(places) - later_cuts] if place > start]
        _, end = min((abs(before[place] - wanted), place) for place in free)
        stages.append(_stage(graph, start, end))
        start = end
    return [*stages, _stage(graph, start, len(graph.ops) - 1)]


def outline(graph: Graph) -> str:
    """Tells models apart by their shapes and a few values, without reading them whole."""
    digest = hashlib.sha256()
    for weight in graph.weights:
        digest.update(repr((weight.shape, weight.type)).encode())
        for row in (0, weight.rows - 1) if weight.type in FLOAT_TYPES else ():
            # Rounded, since values computed at load may differ in the last bit between hosts.
            digest.update((weight.read_floats(row, row + 1).view(np.uint32) >> 16).tobytes())
    return digest.hexdigest()


def _places_to_cut(graph: Graph) -> list[int]:
    """The sums past which only banked ones are used, while every token still has a row."""
    last_use = {source: index for index, op in enumerate(graph.ops) for source in op.inputs}
    last_use |= dict.fromkeys(_banked(graph), 0)
    last_use |= dict.fromkeys(graph.outputs.values(), len(graph.ops))
    places, needed_until = [], 0
    for index, op in enumerate(graph.ops[:-1]):
        if isinstance(op, ops.OutputRows):
            break
        # Back ends scale a sum's terms, which rounds otherwise than scaling it on the next host.
        is_sum = isinstance(without_scale(op)[0], ops.Add | ops.WriteStreams)
        if is_sum and needed_until <= index and not isinstance(graph.ops[index + 1], ops.Scale):
            places.append(index)
        needed_until = max(needed_until, last_use[op])
    return places


def _banked(graph: Graph) -> list[ops.Op]:
    """Earlier sums, and the weights of streams, by which the next branch may read them."""
    parts = (x for op in graph.ops if isinstance(op, ops.StreamScores) for x in op.parts[1:])
    lagging = (op for op in graph.ops if isinstance(op, ops.HyperWeights))
    return [x.x if isinstance(x, ops.OutputRows) else x for x in (*parts, *lagging)]


def _crossing(graph: Graph, place: int) -> list[ops.Op]:
    """What a stage that ends here hands on, side by side."""
    used = {source for op in graph.ops[place + 1 :] for source in op.inputs}
    return [op for op in graph.ops[: place + 1] if op in used]


def _stage(graph: Graph, start: int, end: int) -> Graph:
    """The ops after `start`, up to `end`."""
    copies: dict[ops.Op, ops.Op] = {}
    if taken := _crossing(graph, start):
        edges = [0, *accumulate(op.width for op in taken)]
        rows = ops.Input(RESIDUAL, edges[-1])
        for op, columns in zip(taken, map(range, edges, edges[1:]), strict=True):
            copies[op] = ops.Slice(rows, columns) if len(taken) > 1 else rows
    for op in graph.ops[start + 1 : end + 1]:
        copies[op] = op.with_inputs(copies.__getitem__)
    if not (crossing := _crossing(graph, end)):
        return graph.with_outputs({name: copies[op] for name, op in graph.outputs.items()})
    given, lookback = tuple(map(copies.__getitem__, crossing)), op_lookbacks(graph).__getitem__
    stage = graph.with_outputs({RESIDUAL: ops.Concat(given) if len(given) > 1 else given[0]})
    return stage.with_lookbacks({RESIDUAL: max(map(lookback, crossing))} if graph.lookbacks else {})

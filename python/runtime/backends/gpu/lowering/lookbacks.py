"""Gives each instruction the lookback of what it writes, since one may stand for several ops."""

from collections import defaultdict

from runtime.backends.gpu.spec import CachePages, GpuProgramSpec, Instruction, Rows
from runtime.graph import Graph
from runtime.graph.graph import EVERY_ROW


def _memory(instruction: Instruction) -> set[object]:
    leaves = list(instruction.leaves())
    buffers = {leaf.buffer for leaf in leaves if isinstance(leaf, Rows)}
    return {*buffers, *(leaf for leaf in leaves if isinstance(leaf, CachePages))}


def instruction_lookbacks(spec: GpuProgramSpec, graph: Graph) -> list[int]:
    """An instruction writes its `out` and all that it is the first to name, or else in place."""
    if not graph.lookbacks:
        return [EVERY_ROW] * len(spec.body)
    named: set[object] = {rows.buffer for rows in (*spec.inputs.values(), *spec.picks.values())}
    steps = []
    for instruction in spec.body:
        memory, out = _memory(instruction), vars(instruction).get("out")
        steps.append((memory, memory - named | ({out.buffer} if out else set()) or memory))
        named |= memory

    needed, found = defaultdict[object, int](int), []

    def read(memory: set[object], lookback: int) -> None:
        for each in memory:
            behind = (each.window or EVERY_ROW + 1) - 1 if isinstance(each, CachePages) else 0
            needed[each] = max(needed[each], min(lookback + behind, EVERY_ROW))

    for name in graph.outputs:
        last = {spec.outputs[name].buffer} if name in spec.outputs else _memory(spec.head)
        read({*last}, graph.lookbacks.get(name, EVERY_ROW))
    for memory, written in reversed(steps):
        found.append(max(needed[each] for each in written))
        read(memory, found[-1])
    return found[::-1]

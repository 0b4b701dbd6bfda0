"""Gives each task the lookback of what it writes, since one task may stand for several ops."""

from collections import defaultdict

from runtime.backends.cpu.spec import Buffer, CachePages, CpuProgramSpec
from runtime.graph.passes.rows import op_lookbacks
from runtime.graph.passes.tensor_parallel import ShardedGraph


def set_lookbacks(spec: CpuProgramSpec, sharded: ShardedGraph) -> None:
    """The teams' copies of a value get the same one, as their tasks may divide its rows."""
    graph = sharded.graph
    if not graph.lookbacks:
        return
    of_ops, needed = op_lookbacks(graph), defaultdict[object, int](int)

    def need(key: object, lookback: int) -> None:
        needed[key] = max(needed[key], lookback)

    def content(memory: Buffer | CachePages) -> object:
        return memory.content if isinstance(memory, CachePages) else memory.replica_of or memory

    for cache, share in sharded.caches.items():
        need(share, of_ops.get(cache, 0))
    for name, output in spec.ports.outputs.items():
        for buffer in output.parts if output else ():
            need(content(buffer), of_ops[graph.outputs[name]])
    for task in (task for phase in reversed(spec.phases) for task in phase):
        task.lookback = max((needed[content(memory)] for memory in task.changes), default=0)
        for memory in task.memory:
            if isinstance(memory, Buffer):
                need(content(memory), task.lookback)
        for buffer in task.writes:
            buffer.lookback = task.lookback

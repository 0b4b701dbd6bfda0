"""Computes only the rows that are read.

A batch gives each sequence's `first_read`, the first position whose logits are ever needed. An op's
lookback is the number of tokens before that one whose rows reach those logits. It is 0 at the top,
each window on the way down adds its length less one, and a cache without a window needs them all.
"""

from collections.abc import Mapping

from runtime.graph import ops
from runtime.graph.graph import EVERY_ROW, Graph


def trimmed(graph: Graph, per_token: Mapping[str, int] | None = None) -> Graph:
    """`per_token` has the lookbacks of any outputs that have a row for each token.

    The graph stays as it is unless a whole layer is spared. It does with recurrent layers too,
    which take their rows in order, while back ends put first those that go furthest.
    """
    read = {name: 0 for name, op in graph.outputs.items() if op in graph.on_outputs}
    result = graph.with_lookbacks({**read, **(per_token or {})})
    spared = [
        op
        for op, lookback in op_lookbacks(result).items()
        if isinstance(op, ops.Attend | ops.AttendLatent) and lookback < EVERY_ROW
    ]
    return result if len(spared) > 1 and not graph.is_recurrent else graph


def op_lookbacks(graph: Graph) -> dict[ops.Op, int]:
    found: dict[ops.Op, int] = {}
    for op in reversed(graph.ops):
        lookback = max(
            graph.lookbacks.get(user, EVERY_ROW) if isinstance(user, str) else found[user]
            for user in graph.users[op]
        )
        if isinstance(op, ops.Cache):
            lookback += op.window - 1 if op.window else EVERY_ROW
        found[op] = EVERY_ROW if op.is_recurrent else min(lookback, EVERY_ROW)
    return found


def window_lookbacks(graph: Graph) -> dict[int, int]:
    """For each window, the longest lookback among its caches that skip rows, or 0.

    A draft head may cache an output in the same pages, so the outputs count too.
    """
    least = max((n for n in graph.lookbacks.values() if n < EVERY_ROW), default=0)
    found: dict[int, int] = {}
    for op, lookback in op_lookbacks(graph).items():
        if isinstance(op, ops.Cache) and op.window:
            found[op.window] = max(found.get(op.window, least), lookback * (lookback < EVERY_ROW))
    return found

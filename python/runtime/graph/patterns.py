"""Groups of ops that back ends run as one."""

from typing import NamedTuple

from runtime.graph import ops
from runtime.graph.graph import Graph


class Product(NamedTuple):
    """function(x) * by"""

    x: ops.Op
    function: str | None = None
    by: ops.Op | None = None


def as_product(graph: Graph, op: ops.Op) -> Product:
    if isinstance(op, ops.Activation):
        return Product(op.x, op.function)
    if not isinstance(op, ops.Multiply):
        return Product(op)
    if isinstance(op.x, ops.Activation) and _is_private(graph, op.x):
        return Product(op.x.x, op.x.function, op.by)
    return Product(op.x, None, op.by)


def gate_and_up(graph: Graph, op: ops.Op) -> tuple[ops.Linear, ops.Linear] | None:
    """The two products, if the op is silu(gate · x) * (up · x) and nothing else reads them."""
    gate, function, up = as_product(graph, op)
    if function != "silu" or not isinstance(gate, ops.Linear) or not isinstance(up, ops.Linear):
        return None
    alike = gate.x is up.x and gate.width == up.width
    return (gate, up) if alike and _is_private(graph, gate, up) else None


def sigmoid_logits(op: ops.Op) -> ops.Op | None:
    """The logits, if the op multiplies by their sigmoid."""
    match op:
        case ops.Multiply(by=ops.Activation(x=logits, function="sigmoid")):
            return logits
    return None


def without_scale(op: ops.Op) -> tuple[ops.Op, float]:
    factor = 1.0
    while isinstance(op, ops.Scale):
        factor, op = factor * op.factor, op.x
    return op, factor


def _is_private(graph: Graph, *values: ops.Op) -> bool:
    return all(len(graph.users[op]) == 1 for op in values)

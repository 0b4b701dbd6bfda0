"""The speeds that this machine cannot exceed: memory for decode, arithmetic for prefill."""

from dataclasses import dataclass

from runtime import _native
from runtime.backends.common.hardware import node_of, select_kernels, start_pool
from runtime.graph import Graph, ops
from runtime.machine import read_machine

_READ_BYTES = 2 << 30  # for each node: well past any cache


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    ops_per_second: float

    def decode_rate(self, graph: Graph) -> float:
        """Tokens a second, if reading the weights were all."""
        read = sum(weight.nbytes * share for weight, share in graph.weights_per_token())
        return self.bytes_per_second / read

    def prefill_rate(self, graph: Graph) -> float:
        """Tokens a second, if the layers' matrix products at the 8-bit peak were all."""
        head = next(op.weight for op in reversed(graph.ops) if isinstance(op, ops.Linear))
        used = (item for item in graph.weights_per_token() if item[0] is not head)
        return self.ops_per_second / sum(2 * w.rows * w.columns * share for w, share in used)


def measure_limits(threads: int | None = None) -> Limits:
    machine, kernels = read_machine(), select_kernels()
    teams = machine.plan_teams(threads)
    pool = start_pool(machine, teams)
    size = min(_READ_BYTES, max(8 << 20, machine.available_memory // (4 * len(teams))))
    return Limits(
        _native.measure_read_rate(pool, kernels, [node_of(team) for team in teams], size),
        _native.measure_multiply_rate(pool, kernels),
    )

"""What a shard of experts needs beyond its matrices."""

import numpy as np

from runtime import _native
from runtime.graph import ops
from runtime.graph.weight import Floats, Weight


def expert_extras(op: ops.Experts, inner: range) -> _native.ExpertExtras:
    """For these columns of the inner width. The first shard adds the down projection's bias."""

    def columns(bias: Weight | None, wanted: range) -> Floats:
        if not bias:
            return np.zeros(0, np.float32)
        return np.ascontiguousarray(bias.floats()[:, wanted.start : wanted.stop])

    down_bias = columns(None if inner.start else op.down_bias, range(op.width))
    slope, limit = (op.clamp.slope, op.clamp.limit) if op.clamp else (1.0, 0.0)
    return _native.ExpertExtras(
        columns(op.gate_bias, inner), columns(op.up_bias, inner), down_bias, slope, limit
    )

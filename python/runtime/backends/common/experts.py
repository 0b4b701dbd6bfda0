"""What a shard of experts needs beyond its matrices."""

import numpy as np

from runtime import _native
from runtime.graph import ops
from runtime.graph.weight import Floats, Weight


def expert_extras(op: ops.Experts) -> _native.ExpertExtras:
    def floats(bias: Weight | None) -> Floats:
        return bias.floats() if bias else np.zeros(0, np.float32)

    slope, limit = (op.clamp.slope, op.clamp.limit) if op.clamp else (1.0, 0.0)
    return _native.ExpertExtras(
        floats(op.gate_bias), floats(op.up_bias), floats(op.down_bias), slope, limit
    )

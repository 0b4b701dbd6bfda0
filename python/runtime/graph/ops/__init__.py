"""The ops that models are wired from. An op stands for its result: one row of floats per token.

Constructors check shapes, so a file whose tensors disagree is refused before any is read.
"""

from runtime.graph.ops.attention import Attend, AttendLatent
from runtime.graph.ops.basic import (
    Activation,
    AdapterLinear,
    Add,
    Concat,
    Embed,
    Input,
    LayerNorm,
    Linear,
    Multiply,
    Op,
    OutputRows,
    Reduce,
    RmsNorm,
    Scale,
    Slice,
    sigmoid,
    silu,
)
from runtime.graph.ops.caches import Cache, Compress, Select
from runtime.graph.ops.experts import Clamp, Experts, Route
from runtime.graph.ops.recurrent import DeltaNet
from runtime.graph.ops.rope import Rope, Rotate, unrotated

__all__ = [
    "Activation",
    "AdapterLinear",
    "Add",
    "Attend",
    "AttendLatent",
    "Cache",
    "Clamp",
    "Compress",
    "Concat",
    "DeltaNet",
    "Embed",
    "Experts",
    "Input",
    "LayerNorm",
    "Linear",
    "Multiply",
    "Op",
    "OutputRows",
    "Reduce",
    "RmsNorm",
    "Rope",
    "Rotate",
    "Route",
    "Scale",
    "Select",
    "Slice",
    "sigmoid",
    "silu",
    "unrotated",
]

"""The ops that models are wired from. An op stands for its result: one row of floats per token.

Constructors check shapes, so a file whose tensors disagree is refused before any is read.
"""

from runtime.graph.ops.attention import Attend, AttendLatent, Cache, Rope, Rotate, unrotated
from runtime.graph.ops.basic import (
    Activation,
    AdapterLinear,
    Add,
    Concat,
    Embed,
    Input,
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
from runtime.graph.ops.experts import Clamp, Experts, Route
from runtime.graph.ops.recurrent import DeltaNet

__all__ = [
    "Activation",
    "AdapterLinear",
    "Add",
    "Attend",
    "AttendLatent",
    "Cache",
    "Clamp",
    "Concat",
    "DeltaNet",
    "Embed",
    "Experts",
    "Input",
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
    "Slice",
    "sigmoid",
    "silu",
    "unrotated",
]

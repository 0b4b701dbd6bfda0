"""The ops that models are wired from. An op stands for its result: one row of floats per token.

Constructors check shapes, so a file whose tensors disagree is refused before any is read.
"""

from runtime.graph.ops.attention import Attend, AttendLatent, Temperature
from runtime.graph.ops.basic import (
    Activation,
    AdapterLinear,
    Add,
    Concat,
    Embed,
    GroupedLinear,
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
    SoftCap,
    sigmoid,
    silu,
)
from runtime.graph.ops.caches import Cache, Compress, Select
from runtime.graph.ops.experts import SWIGLU, Experts, Gated, Glu, Route
from runtime.graph.ops.recurrent import Convolve, DeltaNet, StateSpace
from runtime.graph.ops.rope import Rope, Rotate, unrotated
from runtime.graph.ops.streams import (
    HyperWeights,
    MatchGate,
    ReadStreams,
    StreamScores,
    WriteStreams,
)
from runtime.graph.ops.tables import Lookup, NgramEmbed

__all__ = [
    "SWIGLU",
    "Activation",
    "AdapterLinear",
    "Add",
    "Attend",
    "AttendLatent",
    "Cache",
    "Compress",
    "Concat",
    "Convolve",
    "DeltaNet",
    "Embed",
    "Experts",
    "Gated",
    "Glu",
    "GroupedLinear",
    "HyperWeights",
    "Input",
    "LayerNorm",
    "Linear",
    "Lookup",
    "MatchGate",
    "Multiply",
    "NgramEmbed",
    "Op",
    "OutputRows",
    "ReadStreams",
    "Reduce",
    "RmsNorm",
    "Rope",
    "Rotate",
    "Route",
    "Scale",
    "Select",
    "Slice",
    "SoftCap",
    "StateSpace",
    "StreamScores",
    "Temperature",
    "WriteStreams",
    "sigmoid",
    "silu",
    "unrotated",
]

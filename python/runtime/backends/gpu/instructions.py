"""The instructions of a GPU program. Their fields are the arguments of what runs them, in order."""

from dataclasses import dataclass

from runtime.backends.gpu.spec import (
    CachePages,
    HeadPart,
    Instruction,
    Rows,
    Shared,
    Stack,
    StateSlots,
    Store,
    Vector,
)
from runtime.graph import ops


@dataclass(frozen=True)
class Embed(Instruction):
    table: Stack
    step: Shared
    out: Rows


@dataclass(frozen=True)
class ReplaceEmbedded(Instruction):
    out: Rows
    main: bool  # or else the rows become zeros


@dataclass(frozen=True)
class Combine(Instruction):
    terms: list[Rows]
    factors: tuple[float, ...]
    picks: Shared | None  # the step, if only its output rows are taken
    total: Rows | None
    norm: Vector | None
    eps: float
    out: Rows


@dataclass(frozen=True)
class Elementwise(Instruction):
    x: Rows
    function: str | None
    by: Rows | None
    by_function: str | None
    out: Rows


@dataclass(frozen=True)
class Activate(Instruction):
    gate: Rows
    up: Rows
    glu: ops.Glu
    out: Rows


@dataclass(frozen=True)
class Linear(Instruction):
    x: Rows
    weight: Stack
    bias: Vector | None
    out: Rows
    store: Store = Store.SET
    gate: Stack | None = None  # whose product's SiLU scales this one


@dataclass(frozen=True)
class AdapterLinear(Instruction):
    x: Rows
    stack: Stack
    out: Rows
    store: Store
    picks: Rows


@dataclass(frozen=True)
class PlaceHeads(Instruction):
    step: Shared
    query: HeadPart
    first: HeadPart | None  # both are None if an earlier layer wrote the cache
    second: HeadPart | None
    rope: ops.Rope | None
    frequencies: Vector | None
    out: Rows
    cache: CachePages


@dataclass(frozen=True)
class Attend(Instruction):
    step: Shared
    query: Rows
    second_query: Rows | None
    cache: CachePages
    scale: float
    scratch: Shared
    out: Rows
    window: int = 0
    sinks: Vector | None = None


@dataclass(frozen=True)
class AttendLatent(Instruction):
    step: Shared
    plain: Rows
    rotated: Rows | None
    stacks: list[Stack]
    cache: CachePages
    scale: float
    scratch: Shared
    absorbed: Rows
    out: Rows


@dataclass(frozen=True)
class LayerNorm(Instruction):
    x: Rows
    weight: Vector
    bias: Vector
    eps: float
    out: Rows


@dataclass(frozen=True)
class Rotate(Instruction):
    step: Shared
    op: ops.Rotate
    x: Rows
    frequencies: Vector
    out: Rows


@dataclass(frozen=True)
class WriteCache(Instruction):
    step: Shared
    parts: list[Rows]
    cache: CachePages


@dataclass(frozen=True)
class Compress(Instruction):
    step: Shared
    op: ops.Compress
    raw: CachePages
    bias: Vector | None
    out: Rows


@dataclass(frozen=True)
class Select(Instruction):
    records_prompts = False

    step: Shared
    op: ops.Select
    query: Rows
    weights: Rows | None
    keys: CachePages
    within: Rows | None
    out: Rows


@dataclass(frozen=True)
class AttendSparsely(Instruction):
    records_prompts = False

    step: Shared
    whole_step: Shared
    op: ops.Attend | ops.AttendLatent
    queries: list[Rows]
    caches: list[CachePages]
    choices: Rows | None
    scratch: Shared
    sinks: Vector | None
    out: Rows


@dataclass(frozen=True)
class DeltaNet(Instruction):
    step: Shared
    op: ops.DeltaNet
    inputs: list[Rows]
    weights: list[Vector]
    states: StateSlots
    work: Rows
    out: Rows


@dataclass(frozen=True)
class StateSpace(Instruction):
    step: Shared
    op: ops.StateSpace
    inputs: list[Rows]
    weights: list[Vector]
    states: StateSlots
    out: Rows


@dataclass(frozen=True)
class Temperature(Instruction):
    step: Shared
    slopes: Vector
    bases: Vector
    period: int
    out: Rows


@dataclass(frozen=True)
class Convolve(Instruction):
    step: Shared
    op: ops.Convolve
    x: Rows
    weight: Vector
    bias: Vector | None
    states: StateSlots
    out: Rows


@dataclass(frozen=True)
class Evaluate(Instruction):
    """An op that takes each row alone, in plain torch."""

    op: ops.Op
    inputs: list[Rows]
    weights: list[Vector]
    out: Rows


@dataclass(frozen=True)
class MixStreams(Instruction):
    op: ops.WriteStreams | ops.ReadStreams
    inputs: list[Rows]
    out: Rows


@dataclass(frozen=True)
class HyperWeights(Instruction):
    op: ops.HyperWeights
    streams: Rows
    weights: list[Vector]
    out: Rows


@dataclass(frozen=True)
class Route(Instruction):
    layer: int
    step: Shared
    logits: Rows
    bias: Vector | None
    routes: Rows
    residency_indices: Rows
    given: Rows | None  # the experts, if a table names them


@dataclass(frozen=True)
class ScaleRoutes(Instruction):
    routes: Rows
    gains: Vector


@dataclass(frozen=True)
class StartExperts(Instruction):
    follows_streaming = True

    layer: int
    x: Rows
    routes: Rows
    residency_indices: Rows
    lists: Rows
    hidden: Rows
    products: Rows
    apart: list[Rows | Vector | None] | None
    # The residual stream, and the next layer's norm, its epsilon, the stack that holds its router,
    # the router's first row there, and the biases of its logits and of its choice.
    next_router: list[object] | None


@dataclass(frozen=True)
class FinishExperts(Instruction):
    follows_streaming = True

    layer: int
    routes: Rows
    residency_indices: Rows
    products: Rows
    bias: Vector | None
    out: Rows
    then: list[object] | None = None  # a `NormedSum` that adds `out` to the residual

"""The ops that models are wired from. An op stands for its result: one row of floats per token.

Constructors check shapes, so a file whose tensors disagree is refused before any is read.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

from runtime.errors import ModelError
from runtime.graph.weight import Weight


def _expect_shape(weight: Weight, *shape: int) -> None:
    if weight.shape != shape:
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, expected {shape}")


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(f"the model's shapes disagree: {problem}")


@dataclass(frozen=True, eq=False, repr=False)
class LowRank:
    """What LoRA adds to a product: `up[a] · down[a] · x` for a row of adapter `a`."""

    down: Weight  # [adapters, rank, in]; beside an embedding, one table [vocabulary, rank]
    up: Weight  # [adapters, out, rank]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    @cached_property
    def width(self) -> int:
        """Floats in each row of the result."""
        return self.inputs[0].width

    @property
    def inputs(self) -> list[Op]:
        return [value for f in fields(self) if isinstance(value := getattr(self, f.name), Op)]

    @property
    def weights(self) -> list[Weight]:
        own = [value for f in fields(self) if isinstance(value := getattr(self, f.name), Weight)]
        return own + [weight for update in self.updates for weight in (update.down, update.up)]

    @property
    def updates(self) -> list[LowRank]:
        return [value for f in fields(self) if isinstance(value := getattr(self, f.name), LowRank)]

    def __add__(self, other: Op) -> Op:
        return Add(self, other)

    def __mul__(self, factor: float) -> Op:
        return self if factor == 1 else Scale(self, factor)


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    """Each row's token, or in its place the embedding that the batch gives."""

    table: Weight  # [vocabulary, width]
    update: LowRank | None = None

    def __post_init__(self) -> None:
        _expect_shape(self.table, self.table.rows, self.table.columns)

    @property
    def width(self) -> int:
        return self.table.columns


@dataclass(frozen=True, eq=False, repr=False)
class StageInput(Op):
    """Starts a later stage of a pipeline: the batch gives an embedding for every row."""

    columns: int

    @property
    def width(self) -> int:
        return self.columns


@dataclass(frozen=True, eq=False, repr=False)
class StageOutput(Op):
    """Ends an earlier stage of a pipeline: a step returns every row of `x`, and no logits."""

    x: Op
    vocab_size: int  # the whole model's


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    left: Op
    right: Op

    def __post_init__(self) -> None:
        _expect(self.left.width == self.right.width, "a branch is not as wide as the residual")


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Op):
    x: Op
    factor: float


@dataclass(frozen=True, eq=False, repr=False)
class SigmoidGate(Op):
    """Each row of `x` times the sigmoid of its one `logit`."""

    x: Op
    logit: Op

    def __post_init__(self) -> None:
        _expect(self.logit.width == 1, "a gate has more than one value for each token")


@dataclass(frozen=True, eq=False, repr=False)
class OutputRows(Op):
    """Keeps only the rows that need logits."""

    x: Op


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Op):
    """A weight narrower than `x` normalises each head on its own."""

    x: Op
    weight: Weight
    eps: float

    def __post_init__(self) -> None:
        if len(self.weight.shape) != 1 or self.x.width % self.weight.columns:
            _expect_shape(self.weight, self.x.width)


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    x: Op
    weight: Weight  # [out, in]
    bias: Weight | None = None
    update: LowRank | None = None

    def __post_init__(self) -> None:
        _expect_shape(self.weight, self.width, self.x.width)
        if self.bias:
            _expect_shape(self.bias, self.width)

    @property
    def width(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, eq=False, repr=False)
class GatedActivation(Op):
    """silu(gate · x) * (up · x), the first half of an MLP."""

    x: Op
    gate: Weight
    up: Weight
    gate_bias: Weight | None = None
    up_bias: Weight | None = None
    gate_update: LowRank | None = None
    up_update: LowRank | None = None

    def __post_init__(self) -> None:
        for weight, bias in ((self.gate, self.gate_bias), (self.up, self.up_bias)):
            _expect_shape(weight, self.width, self.x.width)
            if bias:
                _expect_shape(bias, self.width)

    @property
    def width(self) -> int:
        return self.gate.shape[0]


@dataclass(frozen=True)
class Rope:
    """Pair `i` turns by `position * frequencies[i]`; cosine and sine are scaled by `magnitude`."""

    frequencies: tuple[float, ...]
    pairing: Literal["adjacent", "half"]  # (2i, 2i + 1) or (i, i + width / 2)
    magnitude: float = 1.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """Causal grouped-query attention. `rope` turns the leading values of each query and key."""

    query: Op
    key: Op
    value: Op
    heads: int
    kv_heads: int
    scale: float
    rope: Rope | None
    window: int = 0  # if set, a query sees only this many keys, its own included
    sinks: Weight | None = None  # for each head, an unscaled score that has no value
    gate: Op | None = None  # the result is multiplied by its sigmoid

    def __post_init__(self) -> None:
        heads, kv_heads = self.heads, self.kv_heads
        _expect(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads}/{kv_heads} heads")
        _expect(self.query.width == heads * self.key_width, "queries and keys differ in width")
        _expect(self.key.width % kv_heads == 0, "the keys do not divide into heads")
        _expect(self.value.width % kv_heads == 0, "the values do not divide into heads")
        _expect(not self.rope or self.rope.width <= self.key_width, "RoPE is wider than a head")
        _expect(
            not self.gate or self.gate.width == self.width, "a gate is not as wide as its heads"
        )
        if self.sinks:
            _expect_shape(self.sinks, heads)

    @property
    def key_width(self) -> int:
        return self.key.width // self.kv_heads

    @property
    def value_width(self) -> int:
        return self.value.width // self.kv_heads

    @property
    def width(self) -> int:
        return self.heads * self.value_width


@dataclass(frozen=True, eq=False, repr=False)
class LatentAttention(Op):
    """Causal multi-head latent attention; the cache holds `latent` and the rotated key alone.

    Each query head is [plain, rotated]. The key up-projection comes in both orientations, since
    quantized blocks run along a matrix's input: one serves short chunks and the other long ones.
    """

    query: Op
    latent: Op  # already normalised
    rotary_key: Op  # shared by all heads, not yet rotated
    query_to_latent: Weight  # [heads, latent, plain]
    latent_to_key: Weight  # [heads, plain, latent]
    latent_to_value: Weight  # [heads, value, latent]
    scale: float
    rope: Rope

    def __post_init__(self) -> None:
        heads, plain, latent = self.heads, self.plain_width, self.latent.width
        _expect_shape(self.query_to_latent, heads, latent, plain)
        _expect_shape(self.latent_to_key, heads, plain, latent)
        _expect_shape(self.latent_to_value, heads, self.value_width, latent)
        _expect(self.rotary_key.width == self.rope.width, "the shared key is not as wide as RoPE")
        _expect(self.query.width == heads * (plain + self.rope.width), "queries and keys differ")

    @property
    def heads(self) -> int:
        return self.query_to_latent.shape[0]

    @property
    def plain_width(self) -> int:
        return self.query_to_latent.columns

    @property
    def value_width(self) -> int:
        return self.latent_to_value.rows // self.heads

    @property
    def width(self) -> int:
        return self.heads * self.value_width


@dataclass(frozen=True, eq=False, repr=False)
class DeltaNet(Op):
    """Gated delta-rule attention. In place of a cache, each value head keeps a matrix.

    Query, key and value pass through a causal convolution and SiLU, and the first two are scaled
    to unit length. For each token a head's matrix `m` then decays and learns:

        m *= exp(decay_scale * softplus(decay + decay_bias))
        m += key ⊗ (value - key · m) * sigmoid(rate)

    The result is norm(query · m / sqrt(key_width)) * silu(gate).
    """

    query: Op
    key: Op
    value: Op
    gate: Op
    rate: Op  # one logit for each value head
    decay: Op  # likewise
    convolution: Weight  # [query, key and value channels, taps], the oldest token's tap first
    decay_scale: Weight
    decay_bias: Weight
    norm: Weight
    eps: float
    key_heads: int
    tiled: bool  # value head `h` reads key head `h % key_heads`; otherwise neighbours share one

    def __post_init__(self) -> None:
        heads, key_heads = self.heads, self.key_heads
        _expect(0 < key_heads <= heads and heads % key_heads == 0, f"{heads}/{key_heads} heads")
        _expect(self.query.width == self.key.width, "queries and keys differ in width")
        _expect(self.key.width % key_heads == 0, "the keys do not divide into heads")
        _expect(self.value.width % heads == 0, "the values do not divide into heads")
        _expect(self.gate.width == self.width, "a gate is not as wide as its heads")
        _expect(self.decay.width == heads, "a head lacks its decay")
        _expect(self.taps <= 64, f"a convolution over {self.taps} tokens")
        _expect_shape(self.convolution, 2 * self.key.width + self.width, self.taps)
        _expect_shape(self.decay_scale, heads)
        _expect_shape(self.decay_bias, heads)
        _expect_shape(self.norm, self.value_width)

    @property
    def heads(self) -> int:
        return self.rate.width

    @property
    def key_width(self) -> int:
        return self.key.width // self.key_heads

    @property
    def value_width(self) -> int:
        return self.value.width // self.heads

    @property
    def taps(self) -> int:
        return self.convolution.columns

    @property
    def width(self) -> int:
        return self.value.width

    def key_head_of(self, head: int) -> int:
        return head % self.key_heads if self.tiled else head * self.key_heads // self.heads


@dataclass(frozen=True, eq=False, repr=False)
class Route(Op):
    """Picks `top_k` experts for each token. Only `Experts` reads the result.

    Selection is on score + bias, within the `groups_used` best of `groups` contiguous groups, a
    group being ranked by the sum of its `group_rank` best. Weights are the unbiased scores.
    """

    logits: Op
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    bias: Weight | None = None
    groups: int = 1
    groups_used: int = 1
    group_rank: Literal[1, 2] = 2

    def __post_init__(self) -> None:
        experts, groups = self.logits.width, self.groups
        _expect(0 < self.groups_used <= groups, f"{self.groups_used} of {groups} expert groups")
        _expect(experts % groups == 0, f"{experts} experts in {groups} groups")
        candidates = experts // groups * self.groups_used
        _expect(0 < self.top_k <= candidates, f"{self.top_k} experts used of {candidates}")
        if self.bias:
            _expect_shape(self.bias, experts)


@dataclass(frozen=True)
class Clamp:
    """With gate at most `limit` and up within it: gate * sigmoid(slope * gate) * (up + 1)."""

    slope: float
    limit: float


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Op):
    """The weighted sum of the gated MLPs that `route` picked."""

    x: Op
    route: Route
    gate: Weight  # [experts, inner, width]
    up: Weight
    down: Weight  # [experts, width, inner]
    gate_bias: Weight | None = None  # [experts, inner]
    up_bias: Weight | None = None
    down_bias: Weight | None = None  # [experts, width]
    clamp: Clamp | None = None  # in place of silu(gate) * up

    def __post_init__(self) -> None:
        experts, inner = self.route.logits.width, self.down.columns
        _expect_shape(self.gate, experts, inner, self.width)
        _expect_shape(self.up, experts, inner, self.width)
        _expect_shape(self.down, experts, self.width, inner)
        biases = ((self.gate_bias, inner), (self.up_bias, inner), (self.down_bias, self.width))
        for bias, length in biases:
            if bias:
                _expect_shape(bias, experts, length)

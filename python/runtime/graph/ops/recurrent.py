"""Layers that keep a state of fixed size for each sequence, in place of a cache."""

from dataclasses import dataclass
from typing import Literal

from runtime.graph.ops.basic import Op, expect, expect_shape
from runtime.graph.weight import Weight


@dataclass(frozen=True, eq=False, repr=False)
class DeltaNet(Op):
    """Gated delta-rule attention. In place of a cache, each value head keeps a matrix.

    Query, key and value pass through a causal convolution and SiLU, and the first two are scaled
    to unit length. For each token a head's matrix `m` then decays and learns:

        m *= exp(decay_scale * softplus(decay + decay_bias))
        m += key ⊗ (value - key · m) * sigmoid(rate)

    With a `decay_bound`, the exponent is bound * sigmoid(-decay_scale * (decay + decay_bias)).
    The result is norm(query · m / sqrt(key_width)) * gate_function(gate).
    """

    is_recurrent = True

    query: Op
    key: Op
    value: Op
    gate: Op
    rate: Op  # one logit for each value head
    decay: Op  # likewise, or one for each of its key's channels, which are the rows of `m`
    convolution: Weight  # [query, key and value channels, taps], the oldest token's tap first
    decay_scale: Weight
    decay_bias: Weight
    norm: Weight
    eps: float
    key_heads: int
    tiled: bool  # value head `h` reads key head `h % key_heads`; otherwise neighbours share one
    decay_bound: float = 0.0  # below 0, or 0 for none
    gate_function: Literal["silu", "sigmoid"] = "silu"

    def __post_init__(self) -> None:
        heads, key_heads = self.heads, self.key_heads
        expect(0 < key_heads <= heads and heads % key_heads == 0, f"{heads}/{key_heads} heads")
        expect(self.query.width == self.key.width, "queries and keys differ in width")
        expect(self.key.width % key_heads == 0, "the keys do not divide into heads")
        expect(self.value.width % heads == 0, "the values do not divide into heads")
        expect(self.gate.width == self.width, "a gate is not as wide as its heads")
        expect(self.decay.width in (heads, heads * self.key_width), "a head lacks its decay")
        expect(self.decay_bound <= 0, f"a decay's logarithm has the bound {self.decay_bound:g}")
        expect(self.taps <= 64, f"a convolution over {self.taps} tokens")
        expect_shape(self.convolution, 2 * self.key.width + self.width, self.taps)
        expect_shape(self.decay_scale, heads)
        expect_shape(self.decay_bias, self.decay.width)
        expect_shape(self.norm, self.value_width)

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

    def heads_that_read(self, keys: range) -> list[range]:
        """Runs of value heads."""
        if self.tiled and len(keys) < self.key_heads:
            tiles = range(0, self.heads, self.key_heads)
            return [range(first + keys.start, first + keys.stop) for first in tiles]
        group = self.heads // self.key_heads
        return [range(keys.start * group, keys.stop * group)]


@dataclass(frozen=True, eq=False, repr=False)
class StateSpace(Op):
    """Mamba-2's selective scan. For each token a head's matrix `m` decays and is written to:

        dt = softplus(step + step_bias)
        m = m * exp(decay_scale * dt) + key ⊗ value * dt

    The result is (query · m + skip * value) * silu(gate). The paper calls the query C, the key B,
    the value x, the gate z, the scale A and the skip D.
    """

    is_recurrent = True

    query: Op
    key: Op
    value: Op
    gate: Op
    step: Op  # one logit for each head
    decay_scale: Weight
    step_bias: Weight
    skip: Weight
    groups: int  # of neighbouring heads, which share a query and a key

    def __post_init__(self) -> None:
        heads, groups = self.heads, self.groups
        expect(0 < groups <= heads and heads % groups == 0, f"{heads} heads in {groups} groups")
        expect(self.query.width == self.key.width, "queries and keys differ in width")
        expect(self.key.width % groups == 0, "the keys do not divide into groups")
        expect(self.value.width % heads == 0, "the values do not divide into heads")
        expect(self.gate.width == self.width, "a gate is not as wide as its heads")
        for vector in self.weights:
            expect_shape(vector, heads)

    @property
    def heads(self) -> int:
        return self.step.width

    @property
    def key_width(self) -> int:
        return self.key.width // self.groups

    @property
    def value_width(self) -> int:
        return self.value.width // self.heads

    @property
    def width(self) -> int:
        return self.value.width


@dataclass(frozen=True, eq=False, repr=False)
class Convolve(Op):
    """SiLU of a causal convolution of each channel, over tokens that lie `dilation` apart."""

    is_recurrent = True

    x: Op
    weight: Weight  # [channels, taps], the oldest token's tap first
    dilation: int = 1
    bias: Weight | None = None

    def __post_init__(self) -> None:
        taps, dilation = self.weight.columns, self.dilation
        expect(1 < taps <= 64 and 0 < dilation <= 64, f"{taps} taps, {dilation} tokens apart")
        expect_shape(self.weight, self.width, taps)
        if self.bias:
            expect_shape(self.bias, self.width)

    @property
    def remembered(self) -> int:
        """Earlier tokens."""
        return (self.weight.columns - 1) * self.dilation

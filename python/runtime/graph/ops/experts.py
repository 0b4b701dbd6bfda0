"""Routed experts."""

from dataclasses import dataclass
from typing import Literal

from runtime.graph.ops.basic import Op, expect, expect_shape
from runtime.graph.weight import Weight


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
        expect(0 < self.groups_used <= groups, f"{self.groups_used} of {groups} expert groups")
        expect(experts % groups == 0, f"{experts} experts in {groups} groups")
        candidates = experts // groups * self.groups_used
        expect(0 < self.top_k <= candidates, f"{self.top_k} experts used of {candidates}")
        if self.bias:
            expect_shape(self.bias, experts)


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
        expect_shape(self.gate, experts, inner, self.width)
        expect_shape(self.up, experts, inner, self.width)
        expect_shape(self.down, experts, self.width, inner)
        biases = ((self.gate_bias, inner), (self.up_bias, inner), (self.down_bias, self.width))
        for bias, length in biases:
            if bias:
                expect_shape(bias, experts, length)

    @property
    def weight_shares(self) -> list[tuple[Weight, float]]:
        return [(weight, self.route.top_k / self.route.logits.width) for weight in self.weights]

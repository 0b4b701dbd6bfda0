"""The ops that take each token's row alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from runtime.errors import ModelError
from runtime.graph.weight import Weight


def expect_shape(weight: Weight, *shape: int) -> None:
    if weight.shape != shape:
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, expected {shape}")


def expect(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(f"the model's shapes disagree: {problem}")


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A field that is an op, or a tuple of ops, is an input."""

    is_recurrent: ClassVar[bool] = False

    @property
    def needs_tokens(self) -> bool:
        """Whether an embedding cannot stand in for a token."""
        return False

    @cached_property
    def width(self) -> int:
        """Floats in each row of the result."""
        return self.inputs[0].width

    @cached_property
    def inputs(self) -> list[Op]:
        groups = (v if isinstance(v, tuple) else (v,) for v in self._fields.values())
        return [value for group in groups for value in group if isinstance(value, Op)]

    @property
    def weights(self) -> list[Weight]:
        return [value for value in self._fields.values() if isinstance(value, Weight)]

    @property
    def weight_shares(self) -> list[tuple[Weight, float]]:
        """Each weight that a decoded token multiplies by, and the share of it that is read."""
        return [(weight, 1.0) for weight in self.weights]

    def with_inputs(self, change: Callable[[Op], Op], **others: Any) -> Self:
        """A copy, in which `others` replace fields and `change` replaces the other inputs."""

        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, Op) else value

        kept = {name: changed(v) for name, v in self._fields.items() if name not in others}
        return replace(self, **kept, **others)

    def __add__(self, other: Op) -> Op:
        return Add((self, other))

    def __mul__(self, factor: Op | float) -> Op:
        if isinstance(factor, Op):
            return Multiply(self, factor)
        return self if factor == 1 else Scale(self, factor)

    @property
    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False, repr=False)
class Input(Op):
    """The rows that the batch gives under this name."""

    name: str
    columns: int

    @property
    def width(self) -> int:
        return self.columns


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    """Each token's row of a table.

    Where the batch has an embedding in place of a token, that is the result, or zeros for a table
    that is not the model's `main` one.
    """

    table: Weight  # [vocabulary, width]
    main: bool = True

    def __post_init__(self) -> None:
        expect_shape(self.table, self.table.rows, self.table.columns)

    @property
    def width(self) -> int:
        return self.table.columns

    @property
    def weight_shares(self) -> list[tuple[Weight, float]]:
        return []


@dataclass(frozen=True, eq=False, repr=False)
class OutputRows(Op):
    """Keeps only the rows that need logits."""

    x: Op


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    """Adds in this order."""

    terms: tuple[Op, ...]

    def __post_init__(self) -> None:
        widths = {term.width for term in self.terms}
        expect(len(widths) == 1, "a branch is not as wide as the residual")


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Add):
    """The sum of every shard's partial result."""


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Op):
    x: Op
    factor: float


@dataclass(frozen=True, eq=False, repr=False)
class SoftCap(Op):
    """cap * tanh(x / cap). Only a graph's first output may be one."""

    x: Op
    cap: float


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(Op):
    """A narrower `by` has one value for each run of neighbours, such as a head or the whole row."""

    x: Op
    by: Op

    def __post_init__(self) -> None:
        expect(self.x.width % self.by.width == 0, "a gate does not fit what it multiplies")


@dataclass(frozen=True, eq=False, repr=False)
class Activation(Op):
    x: Op
    function: Literal["silu", "sigmoid", "softplus"]


def silu(x: Op) -> Op:
    return Activation(x, "silu")


def sigmoid(x: Op) -> Op:
    return Activation(x, "sigmoid")


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Op):
    x: Op
    columns: range

    def __post_init__(self) -> None:
        start, stop = self.columns.start, self.columns.stop
        expect(0 <= start < stop <= self.x.width, f"no columns {start} to {stop} in {self.x.width}")

    @property
    def width(self) -> int:
        return len(self.columns)


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Op):
    parts: tuple[Op, ...]

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts)


@dataclass(frozen=True, eq=False, repr=False)
class RmsNorm(Op):
    """A weight narrower than `x` normalises each head on its own, by its own row if it has one."""

    x: Op
    weight: Weight
    eps: float

    def __post_init__(self) -> None:
        weight = self.weight
        if len(weight.shape) == 2:
            expect_shape(weight, self.x.width // weight.columns, weight.columns)
        if len(weight.shape) > 2 or self.x.width % weight.columns:
            expect_shape(weight, self.x.width)


@dataclass(frozen=True, eq=False, repr=False)
class LayerNorm(Op):
    x: Op
    weight: Weight
    bias: Weight
    eps: float

    def __post_init__(self) -> None:
        expect_shape(self.weight, self.width)
        expect_shape(self.bias, self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    x: Op
    weight: Weight  # [out, in]
    bias: Weight | None = None

    def __post_init__(self) -> None:
        expect_shape(self.weight, self.width, self.x.width)
        if self.bias:
            expect_shape(self.bias, self.width)

    @property
    def width(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, eq=False, repr=False)
class GroupedLinear(Op):
    """Each equal run of `x` by its own matrix."""

    x: Op
    stack: Weight  # [groups, out, in]

    def __post_init__(self) -> None:
        groups = self.stack.shape[0]
        expect(self.x.width % groups == 0, f"{self.x.width} values in {groups} groups")
        expect_shape(self.stack, groups, self.group_width, self.x.width // groups)

    @property
    def group_width(self) -> int:
        return self.stack.rows // self.stack.shape[0]

    @property
    def width(self) -> int:
        return self.stack.rows


@dataclass(frozen=True, eq=False, repr=False)
class AdapterLinear(Op):
    """`base`, plus each row times its own adapter's matrix. A row without one adds nothing.

    Nothing else may read `base`, since back ends add to it in place. Without a base, only another
    of these may read the result: rows without an adapter are left unwritten.
    """

    x: Op
    stack: Weight  # [adapters, out, in]
    base: Op | None = None

    def __post_init__(self) -> None:
        width = self.base.width if self.base else self.width
        expect_shape(self.stack, self.stack.shape[0], width, self.x.width)

    @property
    def width(self) -> int:
        return self.stack.shape[1]

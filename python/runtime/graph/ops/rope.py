"""Rotary position embeddings."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from runtime.graph.ops.basic import Op, expect


@dataclass(frozen=True)
class Rope:
    """Pair `i` turns by `position * frequencies[i]`; cosine and sine are scaled by `magnitude`."""

    frequencies: tuple[float, ...]
    pairing: Literal["adjacent", "half"]  # (2i, 2i + 1) or (i, i + width / 2)
    magnitude: float = 1.0
    lag: int = 0  # taken from the position, for a row that stands for an earlier token

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def backwards(self) -> Self:
        return replace(self, frequencies=tuple(-frequency for frequency in self.frequencies))


@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Op):
    """RoPE on each head's values from `start`, for a query, a key or the result of attention."""

    x: Op
    heads: int
    rope: Rope
    start: int = 0

    def __post_init__(self) -> None:
        expect(self.width % self.heads == 0, f"{self.width} values do not fill {self.heads} heads")
        expect(self.start + self.rope.width <= self.head_width, "RoPE is wider than a head")

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def unrotated(op: Op, heads: int, columns: range) -> tuple[Op, Rope | None, int]:
    """Where to read these columns of each head, the RoPE to apply, and from which of them."""
    if not isinstance(op, Rotate):
        return op, None, 0
    turned = range(op.start, op.start + op.rope.width)
    within = columns.start <= turned.start and turned.stop <= columns.stop
    apart = turned.stop <= columns.start or columns.stop <= turned.start
    if op.heads != heads or not (within or apart):
        raise ValueError("RoPE must turn values of one part that attention reads")
    return (op.x, op.rope, turned.start - columns.start) if within else (op.x, None, 0)

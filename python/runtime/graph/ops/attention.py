"""Caches, and the ops that attend to them."""

from dataclasses import dataclass
from typing import Literal

from runtime.graph.ops.basic import Op, expect, expect_shape
from runtime.graph.weight import Weight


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
class Rotate(Op):
    """RoPE on each head's values from `start`. Back ends apply it as a query or a key is read."""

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


def unrotated(op: Op, heads: int, columns: range) -> tuple[Op, Rope | None]:
    """Where to read these columns of each head, and the RoPE to apply to the leading ones."""
    if not isinstance(op, Rotate):
        return op, None
    turned = range(op.start, op.start + op.rope.width)
    leads = turned.start == columns.start and turned.stop <= columns.stop
    apart = turned.stop <= columns.start or columns.stop <= turned.start
    if op.heads != heads or not (leads or apart):
        raise ValueError("RoPE must turn the leading values of a part that attention reads")
    return op.x, op.rope if leads else None


@dataclass(frozen=True, eq=False, repr=False)
class Cache(Op):
    """Stores each token's rows, and stands for those of the whole sequence so far.

    Only the ops that attend read it, and any number of them may, from any later layer.
    """

    parts: tuple[Op, Op]  # key and value, or latent and rotated key
    heads: int
    window: int = 0  # if set, a query sees only this many tokens, its own included

    def __post_init__(self) -> None:
        divide = all(part.width % self.heads == 0 for part in self.parts)
        expect(divide, "the keys or the values do not divide into heads")

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def head_widths(self) -> tuple[int, int]:
        first, second = self.parts
        return first.width // self.heads, second.width // self.heads


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Op):
    """Causal grouped-query attention to a cache of keys and values."""

    query: Op
    cache: Cache
    heads: int
    scale: float
    sinks: Weight | None = None  # for each head, an unscaled score that has no value

    def __post_init__(self) -> None:
        heads, kv_heads = self.heads, self.cache.heads
        expect(kv_heads <= heads and heads % kv_heads == 0, f"{heads}/{kv_heads} heads")
        expect(self.query.width == heads * self.key_width, "queries and keys differ in width")
        if self.sinks:
            expect_shape(self.sinks, heads)

    @property
    def key_width(self) -> int:
        return self.cache.head_widths[0]

    @property
    def value_width(self) -> int:
        return self.cache.head_widths[1]

    @property
    def width(self) -> int:
        return self.heads * self.value_width


@dataclass(frozen=True, eq=False, repr=False)
class AttendLatent(Op):
    """Causal multi-head latent attention to a cache of one head: a latent and a rotated key.

    Each query head is [plain, rotated]. The key up-projection comes in both orientations, since
    quantized blocks run along a matrix's input: one serves short chunks and the other long ones.
    """

    query: Op
    cache: Cache
    query_to_latent: Weight  # [heads, latent, plain]
    latent_to_key: Weight  # [heads, plain, latent]
    latent_to_value: Weight  # [heads, value, latent]
    scale: float

    def __post_init__(self) -> None:
        heads, plain, latent = self.heads, self.plain_width, self.latent_width
        expect(self.cache.heads == 1, "latents are shared by all heads")
        expect_shape(self.query_to_latent, heads, latent, plain)
        expect_shape(self.latent_to_key, heads, plain, latent)
        expect_shape(self.latent_to_value, heads, self.value_width, latent)
        expect(self.query.width == heads * self.key_width, "queries and keys differ in width")

    @property
    def heads(self) -> int:
        return self.query_to_latent.shape[0]

    @property
    def latent_width(self) -> int:
        return self.cache.head_widths[0]

    @property
    def plain_width(self) -> int:
        return self.query_to_latent.columns

    @property
    def key_width(self) -> int:
        return self.plain_width + self.cache.head_widths[1]

    @property
    def value_width(self) -> int:
        return self.latent_to_value.rows // self.heads

    @property
    def width(self) -> int:
        return self.heads * self.value_width

    @property
    def weight_shares(self) -> list[tuple[Weight, float]]:
        return [(self.query_to_latent, 1.0), (self.latent_to_value, 1.0)]

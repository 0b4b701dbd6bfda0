"""The ops that attend to caches."""

from dataclasses import dataclass

from runtime.graph.ops.basic import Op, expect, expect_shape
from runtime.graph.ops.caches import Cache, Select
from runtime.graph.weight import Weight


def _check_choice(choice: Select | None, cache: Cache) -> None:
    if choice:
        expect(choice.groups in (1, cache.heads), "a key head lacks its indexer")
        expect(choice.span % cache.period == 0, "an indexer's spans divide the cached rows")
        expect(not cache.window, "an indexer chooses within a window")


@dataclass(frozen=True, eq=False, repr=False)
class Temperature(Op):
    """A factor for each head's query: base + slope * log(1 + position // period)."""

    slopes: Weight
    bases: Weight
    period: int = 1

    def __post_init__(self) -> None:
        expect(self.period > 0, f"a temperature that steps every {self.period} tokens")
        expect_shape(self.slopes, self.width)
        expect_shape(self.bases, self.width)

    @property
    def width(self) -> int:
        return self.slopes.columns


@dataclass(frozen=True, eq=False, repr=False)
class Attend(Op):
    """Causal grouped-query attention to a cache of keys and values, or of rows that are both.

    The rows of `compressed` join the same softmax. `choice` thins those, or else the cache's own.

    With a `block`, a step has so many rows of each sequence. All see the cache's window before the
    first of them, and of `compressed` only each other.
    """

    query: Op
    cache: Cache
    heads: int
    scale: float
    sinks: Weight | None = None  # for each head, an unscaled score that has no value
    compressed: Cache | None = None
    choice: Select | None = None
    block: int = 0

    def __post_init__(self) -> None:
        heads, kv_heads = self.heads, self.cache.heads
        expect(kv_heads <= heads and heads % kv_heads == 0, f"{heads}/{kv_heads} heads")
        expect(self.query.width == heads * self.key_width, "queries and keys differ in width")
        if self.sinks:
            expect_shape(self.sinks, heads)
        last = self.compressed or self.cache
        alike = (last.heads, last.head_widths) == (kv_heads, self.cache.head_widths)
        expect(alike and self.cache.period == 1, "the compressed rows are unlike the others")
        _check_choice(self.choice, last)
        expect(not self.block or (last is not self.cache and not self.choice), "a block's cache")

    @property
    def key_width(self) -> int:
        return self.cache.head_widths[0]

    @property
    def value_width(self) -> int:
        return self.cache.head_widths[1] or self.key_width

    @property
    def width(self) -> int:
        return self.heads * self.value_width


@dataclass(frozen=True, eq=False, repr=False)
class AttendLatent(Op):
    """Causal multi-head latent attention to a cache of one head: a latent, and any rotated key.

    Each query head is [plain, rotated]. The key up-projection comes in both orientations, since
    quantized blocks run along a matrix's input: one serves short chunks and the other long ones.
    """

    query: Op
    cache: Cache
    query_to_latent: Weight  # [heads, latent, plain]
    latent_to_key: Weight  # [heads, plain, latent]
    latent_to_value: Weight  # [heads, value, latent]
    scale: float
    choice: Select | None = None
    sinks: Weight | None = None  # as in `Attend`

    def __post_init__(self) -> None:
        heads, plain, latent = self.heads, self.plain_width, self.latent_width
        expect(self.cache.heads == self.cache.period == 1, "each token has one latent")
        _check_choice(self.choice, self.cache)
        if self.sinks:
            expect_shape(self.sinks, heads)
        expect_shape(self.query_to_latent, heads, latent, plain)
        expect_shape(self.latent_to_key, heads, plain, latent)
        expect_shape(self.latent_to_value, heads, self.value_width, latent)
        expect(self.query.width == heads * self.key_width, "queries and keys differ in width")

    @property
    def heads(self) -> int:
        return self.query_to_latent.shape[0]

    @property
    def projections(self) -> tuple[Weight, Weight, Weight]:
        return self.query_to_latent, self.latent_to_key, self.latent_to_value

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

"""Caches, and the ops that compress them or choose among their rows."""

from dataclasses import dataclass

from runtime.graph.ops.basic import Op, expect, expect_shape
from runtime.graph.weight import Weight

_MAX_SPAN = 1 << 12
_MAX_CHOSEN = 1 << 20


@dataclass(frozen=True, eq=False, repr=False)
class Cache(Op):
    """Stores each token's rows, and stands for those of the whole sequence so far.

    Only the ops that attend, compress or select read it, and any number of them may, from any
    later layer. With a `period`, only the last token of each run of so many stores its rows.
    """

    parts: tuple[Op, ...]  # key and value, latent and rotated key, or one row that is all
    heads: int
    window: int = 0  # if set, a query sees only this many tokens, its own included
    period: int = 1

    def __post_init__(self) -> None:
        expect(1 <= len(self.parts) <= 2, "a cache has one part or two")
        divide = all(part.width % self.heads == 0 for part in self.parts)
        expect(divide, "the keys or the values do not divide into heads")
        expect(0 < self.period <= _MAX_SPAN, f"a cached row for every {self.period} tokens")
        expect(self.period == 1 or not self.window, "a compressed cache has no window")

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def head_widths(self) -> tuple[int, int]:
        """The second is 0 in a cache of one part."""
        first = self.parts[0].width
        return first // self.heads, (self.width - first) // self.heads


@dataclass(frozen=True, eq=False, repr=False)
class Compress(Op):
    """At the last token of every `period`, the mean of the values in `raw`'s window; else zeros.

    If `raw` has logits as a second part, each channel weighs its tokens by their softmax. A window
    of several periods overlaps its neighbours: each part then has a run of columns for each, and
    the oldest period gives the first run. Those before the text's start count for nothing.
    """

    raw: Cache
    period: int
    bias: Weight | None = None  # [period, columns of the logits], by a token's place in its period

    def __post_init__(self) -> None:
        window, (values, logits) = self.raw.window, self.raw.head_widths
        fits = 0 < self.period <= window <= _MAX_SPAN and window % self.period == 0
        expect(fits and self.raw.heads == 1, f"{window} tokens compressed every {self.period}")
        expect(logits in (0, values) and values % self.runs == 0, "a compressor's parts differ")
        if self.bias:
            expect_shape(self.bias, self.period, logits)

    @property
    def runs(self) -> int:
        return self.raw.window // self.period

    @property
    def width(self) -> int:
        return self.raw.head_widths[0] // self.runs


@dataclass(frozen=True, eq=False, repr=False)
class Select(Op):
    """An indexer's choice of the spans of tokens that attention sees. It has no rows of floats.

    A row of `keys` scores the sum over the heads of weight * relu(query · key). A span is `block`
    rows, of which the last span may have fewer, and scores as its best. The `top_k` best spans are
    chosen, the earliest of equals first, and the latest `local` are always among them. Tokens that
    no span covers yet, because their row of `keys` is unfinished, are seen too. With `within`,
    only the rows in that earlier indexer's spans may be chosen.
    """

    query: Op
    keys: Cache  # of one part and one head
    top_k: int
    head_weights: Op | None = None
    relu: bool = True
    block: int = 1
    local: int = 0
    groups: int = 1  # of neighbouring heads, each of which chooses for one key head
    within: "Select | None" = None

    def __post_init__(self) -> None:
        keys, weights = self.keys, self.head_weights
        expect(len(keys.parts) == keys.heads == 1 and not keys.window, "index keys are one row")
        expect(self.query.width % keys.width == 0, "index queries and keys differ in width")
        expect(self.groups > 0 and self.heads % self.groups == 0, f"{self.heads} index heads")
        expect(not weights or weights.width == self.heads, "an index head lacks a weight")
        expect(0 < self.span <= _MAX_SPAN, f"an indexer's blocks of {self.span} tokens")
        expect(0 < self.top_k * self.span <= _MAX_CHOSEN, f"an indexer's top {self.top_k}")
        expect(0 <= self.local <= self.top_k, f"{self.local} local blocks of {self.top_k}")
        if outer := self.within:
            alike = outer.keys.period == keys.period
            expect(alike and outer.groups == self.groups == self.block == 1, "unlike indexers")
            fewest = (outer.top_k - 1) * outer.block + 1
            expect(fewest >= self.top_k, f"an indexer's top {self.top_k} of {fewest} candidates")

    @property
    def heads(self) -> int:
        return self.query.width // self.keys.width

    @property
    def span(self) -> int:
        """Tokens."""
        return self.block * self.keys.period

    @property
    def dense_length(self) -> int:
        """The first tokens of a text, for which there is nothing to leave out."""
        return self.top_k * self.span + self.keys.period - 1

    @property
    def width(self) -> int:
        return self.groups * self.top_k

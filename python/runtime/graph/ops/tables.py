"""Rows of tables that stay in the model's file.

Such a table is far larger than what a step reads of it, and its rows follow from the tokens alone.
So it is never loaded: a back end looks the rows up, and takes them as an input.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runtime.graph.ops.basic import Input, expect, expect_shape
from runtime.graph.weight import Weight


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Input):
    """Each token's own row."""

    table: Weight

    def __post_init__(self) -> None:
        expect_shape(self.table, self.table.rows, self.columns)

    @property
    def order(self) -> int:
        """The tokens that decide a token's rows, itself included."""
        return 1

    @property
    def needs_tokens(self) -> bool:
        return True

    @property
    def weights(self) -> list[Weight]:
        return []

    def rows(self, text: NDArray[np.integer]) -> NDArray[np.int64]:
        """[tokens, rows that lie side by side]. Back ends refuse a token that is out of range."""
        return text.astype(np.int64).clip(0, self.table.rows - 1)[:, None]


@dataclass(frozen=True, eq=False, repr=False)
class NgramEmbed(Lookup):
    """A row for each head, by a hash of the n-gram that ends with the token.

    The heads are equal runs for n = 2, 3 and so on. The hash is the XOR of each token's id times
    the multiplier for its age. Tokens before the text count as `filler`. If that `separates`, so
    do all from its latest earlier occurrence back.
    """

    multipliers: tuple[int, ...]
    heads: tuple[range, ...]  # each one's rows of the table
    filler: int
    separates: bool = True
    ids: NDArray[np.int64] | None = None  # that the hash takes for each token, if not its own

    def __post_init__(self) -> None:
        heads, table = self.heads, self.table
        fits = 1 < self.order <= 64 and heads and len(heads) % (self.order - 1) == 0
        expect(bool(fits), f"{len(heads)} heads of {self.order}-grams")
        inside = all(0 <= rows.start < rows.stop <= table.rows for rows in heads)
        expect(inside, f"an n-gram head lies outside the {table.rows} rows of {table.name}")
        expect(all(0 <= m < 2**63 for m in self.multipliers), "a hash's multiplier is too large")
        expect(self.ids is None or self.filler < len(self.ids), f"no token {self.filler}")
        expect_shape(table, table.rows, self.columns // len(heads))

    @property
    def order(self) -> int:
        return len(self.multipliers)

    def rows(self, text: NDArray[np.integer]) -> NDArray[np.int64]:
        padded = np.concatenate([np.full(self.order - 1, self.filler), text], dtype=np.int64)
        by_age = padded[np.arange(self.order - 1, len(padded))[:, None] - np.arange(self.order)]
        if self.separates:
            earlier = by_age[:, 1:]
            earlier[np.logical_or.accumulate(earlier == self.filler, axis=1)] = self.filler
        if self.ids is not None:
            by_age = self.ids.take(by_age, mode="clip")
        hashes = np.bitwise_xor.accumulate(by_age * self.multipliers, axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.heads) // (self.order - 1), axis=1)
        starts, sizes = np.array([(rows.start, len(rows)) for rows in self.heads]).T
        return np.asarray(starts + by_head % sizes)

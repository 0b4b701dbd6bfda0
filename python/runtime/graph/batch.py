"""The input of one step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NO_ADAPTER = -1


@dataclass(frozen=True, slots=True)
class Batch:
    """New tokens of one or more sequences, laid end to end.

    Sequence `s` owns rows `offsets[s]:offsets[s + 1]` (at least one), at positions counted from
    `past[s]`. A pool caches position `p` in page `pages[pool, s, p // page_size]`. Entries past a
    sequence's last page are not read, and those behind a pool's window only have to be in range.
    Tables without the first axis serve every pool.

    Recurrent layers go on from the state in slot `states[s, 0]`, or from nothing if `past[s]` is
    0, and leave theirs in slot `states[s, 1]`, which no other sequence may name. Without `states`,
    both are slot `s`. A sequence's last `drafted[s]` rows are guesses: its next step may start at
    any of them, and so take back the rest.

    No logits before position `first_read[s]` are asked for, in this step or a later one. A back end
    may then skip the rows that do not reach the others, and leave them out of its windows' pages.
    """

    tokens: NDArray[np.int32]  # [rows]
    offsets: NDArray[np.int32]  # [sequences + 1]
    past: NDArray[np.int32]  # [sequences]
    pages: NDArray[np.int32]  # [pools, sequences, longest page table]
    outputs: NDArray[np.int32]  # rows that need logits; may be empty
    states: NDArray[np.int32] | None = None  # [sequences, 2]
    adapters: NDArray[np.int32] | None = None  # [sequences]; by default, all take the first
    embedded: NDArray[np.int32] | None = None  # rising rows whose tokens are only stand-ins
    embeddings: NDArray[np.float32] | None = None  # [embedded rows, width]
    inputs: Mapping[str, NDArray[np.float32]] | None = None  # [rows, width] for each `Input`
    drafted: NDArray[np.int32] | None = None  # [sequences]
    first_read: NDArray[np.int32] | None = None  # [sequences]; by default, any row may be read
    scopes: list[str] | None = None  # [sequences], for a head: whose text it may learn from

    def sequences_within(self, lookback: int) -> int:
        """Those that start no more than so many tokens before their first read position."""
        if self.first_read is None:
            return len(self.past)
        return int(np.count_nonzero(self.first_read - self.past <= lookback))

    def rows_within(self, lookback: int) -> int:
        """Of those sequences, if they come first."""
        return int(self.offsets[self.sequences_within(lookback)])

    def tables(self, pool: int) -> NDArray[np.int32]:
        return self.pages if self.pages.ndim < 3 else self.pages[pool]

    def row_adapters(self) -> NDArray[np.int32]:
        if self.adapters is None:
            return np.zeros(len(self.tokens), np.int32)
        return self.adapters.repeat(np.diff(self.offsets))

    def check_embeddings(self, width: int) -> None:
        """Raises ValueError unless there is one of this width for each embedded row."""
        rows = np.zeros(0, np.int32) if self.embedded is None else self.embedded
        if (np.diff(rows, prepend=-1, append=len(self.tokens)) <= 0).any():
            raise ValueError("an embedded row is out of range or of order")
        if self.embeddings is None or self.embeddings.shape != (len(rows), width):
            raise ValueError(f"the batch needs {len(rows)} embeddings of width {width}")

    def input(self, name: str, width: int) -> NDArray[np.float32]:
        """Raises ValueError unless it has a row of this width for each token."""
        rows = (self.inputs or {}).get(name)
        if rows is None or rows.shape != (len(self.tokens), width):
            raise ValueError(f"the batch needs {len(self.tokens)} rows of {name}, {width} wide")
        return rows

"""Decoded rows that an MTP head has yet to cache.

They go with the head's next guess, which reads the same weights, or else all at once at the end of
their page. So a head that is not asked costs next to nothing. They are always written before
anything else touches their pages, even if their sequence has given those up.
"""

from collections.abc import Container
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from runtime.engine.batching import SequenceChunk, build_batch
from runtime.engine.scheduler import Sequence
from runtime.graph import Batch
from runtime.graph.backend import HeadBackend
from runtime.graph.passes.seeds import SEED
from runtime.graph.weight import Floats

_MOST_WITH_A_GUESS = 8  # rows: those attend, which storing them does not


@dataclass
class Rows:
    """Of one sequence. Each token has the seed from the position before."""

    past: int
    pages: NDArray[np.int32]
    tokens: list[int] = field(default_factory=list)
    seeds: list[Floats] = field(default_factory=list)
    scope: str = ""


def batch_of(rows: list[Rows]) -> Batch:
    chunks = [SequenceChunk(each.tokens, each.past, each.pages, outputs=1) for each in rows]
    seeds = np.array([seed for each in rows for seed in each.seeds])
    return replace(build_batch(chunks), inputs={SEED: seeds}, scopes=[each.scope for each in rows])


class Backlog:
    def __init__(self, head: HeadBackend, page_size: int) -> None:
        self._head, self._page_size = head, page_size
        self._rows: dict[Sequence, Rows] = {}

    def add(self, sequence: Sequence, new: Rows) -> None:
        """They replace any from their position on, which were wrong guesses."""
        self._rows[sequence] = rows = self._joined(sequence, new)
        if (rows.past + len(rows.tokens)) // self._page_size > new.past // self._page_size:
            self._store(self._rows.pop(sequence))  # a full page is shared and saved as it is

    def take(self, last: dict[Sequence, Rows]) -> list[Rows]:
        """For a guess: each sequence's last row, after those that it has waiting."""
        taken, most = [], min(_MOST_WITH_A_GUESS, self._head.chunk // len(last))
        for sequence, row in last.items():
            rows = self._joined(sequence, row)
            if len(rows.tokens) > most:
                self._store(replace(rows, tokens=rows.tokens[:-1], seeds=rows.seeds[:-1]))
            taken.append(rows if 0 < len(rows.tokens) <= most else row)
            self._rows[sequence] = Rows(row.past + 1, row.pages, scope=row.scope)
        return taken

    def flush(self, but: Container[Sequence] = ()) -> None:
        for sequence in [sequence for sequence in self._rows if sequence not in but]:
            self._store(self._rows.pop(sequence))

    def _joined(self, sequence: Sequence, new: Rows) -> Rows:
        if not (old := self._rows.pop(sequence, None)):
            return new
        kept = new.past - old.past
        if kept == -1 and not old.tokens:  # a guess has cached the first
            return Rows(old.past, new.pages, new.tokens[1:], new.seeds[1:], new.scope)
        if not 0 <= kept <= len(old.tokens):
            self._store(old)
            return new
        tokens, seeds = old.tokens[:kept] + new.tokens, old.seeds[:kept] + new.seeds
        return Rows(old.past, new.pages, tokens, seeds, new.scope)

    def _store(self, rows: Rows) -> None:
        for start in range(0, len(rows.tokens), self._head.chunk):
            part = slice(start, start + self._head.chunk)
            tokens, seeds = rows.tokens[part], rows.seeds[part]
            piece = Rows(rows.past + start, rows.pages, tokens, seeds, rows.scope)
            self._head.store(batch_of([piece]))

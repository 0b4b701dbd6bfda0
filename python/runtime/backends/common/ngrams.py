"""Looks n-grams up before a step. Their tables stay in the file, and no back end holds them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from runtime._native import PAGE_TOKENS
from runtime.graph import Batch, ops


class NgramInputs:
    """Caches the tokens themselves in the first pool's pages, as a batch has only the new ones."""

    def __init__(self, inputs: Iterable[ops.Input], pages: int) -> None:
        self._ops = [op for op in inputs if isinstance(op, ops.Lookup)]
        self._tokens = np.zeros((pages if self._ops else 0, PAGE_TOKENS), np.int32)
        self.pages = [self._tokens.view(np.uint8)] if self._ops else []  # as `[page, byte]`

    @contextmanager
    def added_to(self, batch: Batch) -> Iterator[Batch]:
        """Surrounds a step. One that is refused leaves the pages as they were."""
        if not self._ops:
            yield batch
            return
        kept, texts, places = max(op.order for op in self._ops) - 1, [], []
        pieces = np.split(batch.tokens, batch.offsets[1:-1])
        for tokens, past, table in zip(pieces, batch.past.tolist(), batch.tables(0), strict=True):
            before = min(past, kept)
            slots, rows = np.divmod(np.arange(past - before, past + len(tokens)), PAGE_TOKENS)
            try:
                text = self._tokens[table[slots], rows]
            except IndexError:
                raise ValueError("a page is out of range") from None
            text[before:] = tokens
            texts.append((text, before))
            places.append((table[slots[before:]], rows[before:]))
        found = {
            op.name: op.embeddings(np.vstack([op.rows(text)[start:] for text, start in texts]))
            for op in self._ops
        }
        yield replace(batch, inputs={**(batch.inputs or {}), **found})
        for place, tokens in zip(places, pieces, strict=True):
            self._tokens[place] = tokens

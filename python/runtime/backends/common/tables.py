"""Looks up a step's rows of the tables that stay in the model's file, before its first layer."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime import _native
from runtime._native import PAGE_TOKENS
from runtime.backends.common.formats import FORMATS, codebook_of
from runtime.graph import Batch, Weight, ops
from runtime.graph.ggml_types import GGML_TYPES
from runtime.graph.weight import FLOAT_TYPES, Floats

Rows = NDArray[np.int64]

_VALUES_PER_PIECE = 1 << 18  # a thread's, whose reads are all in flight at once
_MAX_THREADS = 16


class TableInputs:
    """A batch has only the new tokens, so for n-grams the first pool's pages cache the earlier."""

    def __init__(self, inputs: Iterable[ops.Input], pages: int) -> None:
        self._ops = [op for op in inputs if isinstance(op, ops.Lookup)]
        self._kept = max((op.order - 1 for op in self._ops), default=0)
        self._tokens = np.zeros((pages if self._kept else 0, PAGE_TOKENS), np.int32)
        self.pages = [self._tokens.view(np.uint8)] if self._kept else []  # as `[page, byte]`
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)

    @contextmanager
    def added_to(self, batch: Batch) -> Iterator[Batch]:
        """Surrounds a step. One that is refused leaves the pages as they were."""
        if not (self._ops and len(batch.tokens)):
            yield batch
            return
        texts, places = self._texts(batch) if self._kept else ([(batch.tokens, 0)], [])
        wanted = [np.vstack([op.rows(text)[start:] for text, start in texts]) for op in self._ops]
        found = dict(zip((op.name for op in self._ops), self._read(wanted), strict=True))
        yield replace(batch, inputs={**(batch.inputs or {}), **found})
        for place, (text, start) in zip(places, texts, strict=False):
            self._tokens[place] = text[start:]

    def _texts(
        self, batch: Batch
    ) -> tuple[list[tuple[NDArray[np.int32], int]], list[tuple[Rows, Rows]]]:
        """Each sequence's tokens from a few before the new ones, and the places of the new."""
        texts, places, edges = [], [], batch.offsets.tolist()
        for index, (past, table) in enumerate(
            zip(batch.past.tolist(), batch.tables(0), strict=True)
        ):
            before, tokens = min(past, self._kept), batch.tokens[edges[index] : edges[index + 1]]
            slots, rows = np.divmod(np.arange(past - before, past + len(tokens)), PAGE_TOKENS)
            try:
                text = self._tokens[(pages := table[slots]), rows]
            except IndexError:
                raise ValueError("a page is out of range") from None
            text[before:] = tokens
            texts.append((text, before))
            places.append((pages[before:], rows[before:]))
        return texts, places

    def _read(self, wanted: list[Rows]) -> list[Floats]:
        """Few rows are all asked of the disk before any is awaited. Many go to threads."""
        results = [np.empty((len(wanted[0]), op.width), np.float32) for op in self._ops]
        pieces = []
        for op, rows, result in zip(self._ops, wanted, results, strict=True):
            step = max(1, _VALUES_PER_PIECE // op.width)
            for cut in (slice(first, first + step) for first in range(0, len(rows), step)):
                pieces.append((op.table, rows[cut].ravel(), result[cut]))
        if len(pieces) == len(results):
            _fill(pieces)
        else:
            with ThreadPoolExecutor(self._threads) as pool:
                list(pool.map(_fill, ([piece] for piece in pieces)))
        return results


def _fill(pieces: list[tuple[Weight, Rows, Floats]]) -> None:
    for table, rows, _ in pieces:
        table.announce(rows)
    for table, rows, target in pieces:
        data, kind = table.pick(rows), table.type
        if kind in FORMATS and kind in GGML_TYPES and kind not in FLOAT_TYPES:  # six times as fast
            values = _native.decode(FORMATS[kind], table.columns, codebook_of(kind), data)
        else:
            values = table.dequantized(data)
        target[:] = values.reshape(target.shape)

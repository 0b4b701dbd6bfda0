"""Looks up a step's rows of the tables that stay in the model's file, before its first layer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime import _native
from runtime._native import PAGE_TOKENS
from runtime.backends.common.formats import FORMATS, codebook_of
from runtime.backends.common.readers import Job, Readers
from runtime.errors import ModelError
from runtime.graph import Batch, Weight, ops
from runtime.graph.backend import PartlyFailedError, outcome_of
from runtime.graph.ggml_types import GGML_TYPES
from runtime.graph.weight import CACHING, FLOAT_TYPES, Floats

Rows = NDArray[np.int64]

_VALUES_PER_PIECE = 1 << 18  # a thread's, whose reads are all in flight at once


class _Piece(NamedTuple):
    team: int
    table: Weight
    rows: Rows
    target: Floats

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.table.row_bytes

    def load(self, join: Callable[[int], None]) -> None:
        join(self.team)
        CACHING.set(_native.Caching.KEEP)  # no other copy of a table is kept
        _fill([self])


class TableInputs:
    """A batch has only the new tokens, so for n-grams the first pool's pages cache the earlier."""

    def __init__(self, inputs: Iterable[ops.Input], pages: int, readers: Readers) -> None:
        self._ops = [op for op in inputs if isinstance(op, ops.Lookup)]
        self._kept = max((op.order - 1 for op in self._ops), default=0)
        self._tokens = np.zeros((pages if self._kept else 0, PAGE_TOKENS), np.int32)
        self.pages = [self._tokens.view(np.uint8)] if self._kept else []  # as `[page, byte]`
        self._readers = readers

    def step(self, batch: Batch, compute: Callable[[Batch], Floats]) -> Floats:
        """`compute` gets the batch with its rows. If it refuses, the pages stay as they were.

        A sequence whose rows cannot be read is given zeros, and fails alone.
        """
        if not (self._ops and len(batch.tokens)):
            return compute(batch)
        texts, places = self._texts(batch) if self._kept else ([(batch.tokens, 0)], [])
        wanted = [np.vstack([op.rows(text)[start:] for text, start in texts]) for op in self._ops]
        found = [np.empty((len(wanted[0]), op.width), np.float32) for op in self._ops]
        errors: dict[int, BaseException] = {}
        if self._read(wanted, found, slice(None)):
            for sequence, edges in enumerate(pairwise(batch.offsets.tolist())):
                if error := self._read(wanted, found, slice(*edges)):
                    errors[sequence] = error
        inputs = dict(zip((op.name for op in self._ops), found, strict=True))
        results, others = outcome_of(
            compute, replace(batch, inputs={**(batch.inputs or {}), **inputs})
        )
        for place, (text, start) in zip(places, texts, strict=False):
            self._tokens[place] = text[start:]
        if errors := others | errors:
            raise PartlyFailedError(errors, results)
        return results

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

    def _read(self, wanted: list[Rows], found: list[Floats], part: slice) -> ModelError | None:
        """Few rows are all asked of the disk before any is awaited. Many go to the readers."""
        pieces: list[_Piece] = []
        for op, rows, target in zip(self._ops, wanted, found, strict=True):
            rows, target, step = rows[part], target[part], max(1, _VALUES_PER_PIECE // op.width)
            for cut in (slice(first, first + step) for first in range(0, len(rows), step)):
                team = len(pieces) % self._readers.team_count
                pieces.append(_Piece(team, op.table, rows[cut].ravel(), target[cut]))
        try:
            if len(pieces) > len(found):
                self._readers.run(Job(pieces))
            else:
                _fill(pieces)
        except ModelError as error:
            for target in found:
                target[part] = 0
            return error
        return None


def _fill(pieces: list[_Piece]) -> None:
    for piece in pieces:
        piece.table.announce(piece.rows)
    for _, table, rows, target in pieces:
        data, kind = table.pick(rows), table.type
        if kind in FORMATS and kind in GGML_TYPES and kind not in FLOAT_TYPES:  # six times as fast
            values = _native.decode(FORMATS[kind], table.columns, codebook_of(kind), data)
        else:
            values = table.dequantized(data)
        target[:] = values.reshape(target.shape)

"""A batch as the kernels read it: every array in one block, which is one copy to the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runtime import _native
from runtime.backends.gpu.spec import FEW_ROWS
from runtime.graph import Batch
from runtime.graph.backend import Pool

Integers = NDArray[np.int32]
Span = tuple[slice, int]  # a sequence's rows, and its length with them

LONGEST_DRAFT = 32  # rows, with the token before it
_COUNT = np.arange(FEW_ROWS, dtype=np.int32)


class Run(NamedTuple):
    """The rows that a recurrent layer takes in turn.

    They are one sequence's, or else each is a sequence of its own and has a copy of this.
    """

    source: int
    target: int
    right: int  # of the guesses that the source holds, or -1 at the start of the text
    first: int
    guesses: int  # the first row that the next step may take back, or else `stop`
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.first, self.stop)


@dataclass(frozen=True)
class Inputs:
    """`slots` and `pages` are those of one pool."""

    tokens: Tensor
    positions: Tensor
    owners: Tensor  # each row's sequence
    slots: Tensor  # each row's place in the cache, in tokens
    offsets: Tensor
    past: Tensor
    outputs: Tensor
    live: Tensor  # one number: the rows before any padding
    runs: Tensor  # each sequence's `Run`
    pages: Tensor
    longest: int  # most rows of one sequence
    spans: Sequence[Span] = ()  # of each sequence, unless the step is recorded

    @property
    def reach(self) -> int:
        """No sequence of the step is longer."""
        return self.pages.shape[1] * _native.PAGE_TOKENS

    def first(self, sequences: int) -> "Inputs":
        """Those sequences alone, with all the outputs."""
        spans = self.spans[:sequences]
        rows = slice(spans[-1][0].stop if spans else 0)
        return replace(
            self,
            tokens=self.tokens[rows],
            positions=self.positions[rows],
            owners=self.owners[rows],
            slots=self.slots[rows],
            offsets=self.offsets[: sequences + 1],
            past=self.past[:sequences],
            pages=self.pages[:sequences],
            longest=max((run.stop - run.start for run, _ in spans), default=0),
            spans=spans,
        )

    def of_sequences(self, first: int, stop: int) -> tuple["Inputs", slice]:
        """What attention reads of these sequences alone, and their rows."""
        runs = [rows for rows, _ in self.spans[first:stop]]
        part = replace(
            self,
            offsets=self.offsets[first : stop + 1] - runs[0].start,
            past=self.past[first:stop].clone(),  # which aligns it
            pages=self.pages[first:stop].clone(),
            longest=max(rows.stop - rows.start for rows in runs),
        )
        return part, slice(runs[0].start, runs[-1].stop)


class Layout:
    """Where each array of `Inputs` lies in the block."""

    def __init__(self, rows: int, sequences: int, outputs: int, table: int, pools: int) -> None:
        sizes = [
            rows,
            rows,
            rows,
            sequences + 1,
            sequences,
            outputs,
            1,
            len(Run._fields) * sequences,
        ]
        self._shared = len(sizes)
        sizes += [rows, sequences * table] * pools
        # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        *starts, self.size = 0, *accumulate(-(-size // 4) * 4 for size in sizes)
        self._parts = [slice(a, a + size) for a, size in zip(starts, sizes, strict=True)]
        self._pools = list(zip(*(self._parts[self._shared + i :: 2] for i in (0, 1)), strict=True))
        self._table = table

    def inputs(self, block: Tensor, longest: int, spans: Sequence[Span] = ()) -> list[Inputs]:
        """For each pool."""
        shared = (block[part] for part in self._parts[: self._shared])
        tokens, positions, owners, offsets, past, outputs, live, runs = shared
        return [
            Inputs(
                tokens,
                positions,
                owners,
                block[slots],
                offsets,
                past,
                outputs,
                live,
                runs,
                block[pages].view(-1, self._table),
                longest,
                spans,
            )
            for slots, pages in self._pools
        ]

    def write(self, batch: Batch, places: Integers, block: Integers) -> None:
        """A batch smaller than the layout leaves the rest of each array as it was."""
        rows, sequences = len(batch.tokens), len(batch.past)
        owners = _COUNT[:rows] if rows == sequences <= len(_COUNT) else _owners(batch)
        arrays = (batch.tokens, places[0], owners, batch.offsets, batch.past, batch.outputs, [rows])
        runs = () if batch.states is None else (batch.states.ravel(),)
        for part, array in zip(self._parts, (*arrays, *runs), strict=False):
            block[part.start : part.start + len(array)] = array
        for pool, (slots, pages) in enumerate(self._pools):
            tables = batch.tables(pool)[:, : self._table]
            block[slots.start : slots.start + rows] = places[1 + pool]
            block[pages].reshape(-1, self._table)[:sequences, : tables.shape[1]] = tables


def _owners(batch: Batch) -> Integers:
    return np.arange(len(batch.past), dtype=np.int32).repeat(np.diff(batch.offsets))


def locate(batch: Batch, vocabulary: int, pools: Sequence[Pool]) -> Integers:
    """The rows' positions, then their slots in each pool. Raises ValueError if out of range."""
    if batch.pages.ndim == 3 and len(batch.pages) != len(pools):
        raise ValueError("every pool needs page tables")
    rows = (batch.tokens, batch.offsets, batch.past)
    first, *others = (
        _native.locate_rows(*rows, batch.tables(number), batch.outputs, vocabulary, pool.pages)
        for number, pool in enumerate(pools)
    )
    return np.vstack([first, *(places[1] for places in others)]) if others else first


def spans_of(batch: Batch) -> list[Span]:
    edges = batch.offsets.tolist()
    runs = zip(edges, edges[1:], batch.past.tolist(), strict=False)
    return [(slice(start, stop), past + stop - start) for start, stop, past in runs]


def drafts_as_decodes(batch: Batch, places: Integers) -> Batch:
    """Makes each row of a few drafts a sequence of its own, so that a recorded step can run it.

    They share pages, and a step caches all its rows before any attends.
    """
    rows = len(batch.tokens)
    if not len(batch.past) < rows == len(batch.outputs) <= LONGEST_DRAFT or not batch.past.all():
        return batch
    lengths = np.diff(batch.offsets)
    return replace(
        batch,
        offsets=np.arange(rows + 1, dtype=np.int32),
        past=places[0],
        pages=batch.pages.repeat(lengths, axis=-2),
        states=None if batch.states is None else batch.states.repeat(lengths, axis=0),
        adapters=batch.row_adapters(),
    )


def padding_batch(rows: int, pages: Sequence[int], state: int = 0) -> Batch:
    """Sequences of one token each, all in one page of each pool and in one state."""
    zeros, steps = np.zeros(rows, np.int32), np.arange(rows + 1, dtype=np.int32)
    tables = np.array(pages, np.int32).repeat(rows).reshape(-1, rows, 1)
    runs = [Run(state, state, -1, row, row + 1, row + 1) for row in range(rows)]
    return Batch(zeros, steps, zeros, tables, steps[:-1], np.array(runs, np.int32))

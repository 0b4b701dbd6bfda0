"""A batch as the kernels read it: every array in one block, which is one copy to the device."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runtime import _native
from runtime.graph import Batch

Integers = NDArray[np.int32]

_LONGEST_DRAFT = 32  # rows, with the token before it


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # each row's place in the cache, in tokens
    offsets: Tensor
    past: Tensor
    outputs: Tensor
    live: Tensor  # one number: the rows before any padding
    states: Tensor  # each sequence's two slots
    pages: Tensor
    longest: int  # most rows of one sequence


class Layout:
    """Where each array of `Inputs` lies in the block."""

    def __init__(self, rows: int, sequences: int, outputs: int, table: int) -> None:
        self._sizes = [rows, rows, rows, sequences + 1, sequences, outputs, 1]
        self._sizes += [2 * sequences, sequences * table]
        # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        *self._starts, self.size = 0, *accumulate(-(-size // 4) * 4 for size in self._sizes)
        self._table = table

    def inputs(self, block: Tensor, longest: int) -> Inputs:
        *arrays, pages = (block[a : a + n] for a, n in zip(self._starts, self._sizes, strict=True))
        return Inputs(*arrays, pages.view(-1, self._table), longest)  # type: ignore[call-arg, arg-type]

    def write(self, batch: Batch, places: Integers, block: Integers) -> None:
        """A batch smaller than the layout leaves the rest of each array as it was."""
        live = np.array([len(batch.tokens)])
        arrays = (batch.tokens, *places, batch.offsets, batch.past, batch.outputs, live)
        states = () if batch.states is None else (batch.states.ravel(),)
        for start, array in zip(self._starts, (*arrays, *states), strict=False):
            block[start : start + len(array)] = array
        pages = block[self._starts[-1] :][: self._sizes[-1]].reshape(-1, self._table)
        pages[: len(batch.pages), : batch.pages.shape[1]] = batch.pages[:, : self._table]


def locate(batch: Batch, vocabulary: int, page_count: int) -> Integers:
    """`[2, rows]` positions and slots. Raises ValueError for a batch that is out of range."""
    arrays = (batch.tokens, batch.offsets, batch.past, batch.pages, batch.outputs)
    return _native.locate_rows(*arrays, vocabulary, page_count)


def drafts_as_decodes(batch: Batch, places: Integers) -> Batch:
    """Makes each row of a few drafts a sequence of its own, so that a recorded step can run it.

    They share pages, and a step caches all its rows before any attends.
    """
    rows = len(batch.tokens)
    if not len(batch.past) < rows == len(batch.outputs) <= _LONGEST_DRAFT or not batch.past.all():
        return batch
    return replace(
        batch,
        offsets=np.arange(rows + 1, dtype=np.int32),
        past=places[0],
        pages=batch.pages.repeat(np.diff(batch.offsets), axis=0),
        adapters=batch.row_adapters(),
    )


def with_states(batch: Batch, count: int) -> Batch:
    """The batch with its states spelled out. Raises ValueError for ones that it may not name."""
    sequences, states = len(batch.past), batch.states
    if states is None:
        states = np.arange(sequences, dtype=np.int32).repeat(2).reshape(-1, 2)
    if states.shape != (sequences, 2) or states.min() < 0 or states.max() >= count:
        raise ValueError("a state is out of range")
    if (states[:, None] == states[:, 1:]).any(axis=2).sum() > sequences:
        raise ValueError("a state that one sequence writes is used by another")
    return replace(batch, states=states)


def padding_batch(rows: int, page: int, state: int = 0) -> Batch:
    """Sequences of one token each, all in one page and one state."""
    zeros, steps = np.zeros(rows, np.int32), np.arange(rows + 1, dtype=np.int32)
    pages, states = np.full((rows, 1), page, np.int32), np.full((rows, 2), state, np.int32)
    return Batch(zeros, steps, zeros, pages, steps[:-1], states)

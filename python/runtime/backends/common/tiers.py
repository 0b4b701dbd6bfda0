"""Orders a batch's rows so that the ops of each lookback compute its first sequences alone.

A tier is the ops of one lookback (see `graph/passes/rows.py`). Rows are sorted by the first tier
that needs them, which cuts a prompt into runs, the latest first. Each run is a sequence of its own
on the same pages. That changes no result, since a step caches all its rows before any attends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from runtime.graph import Batch
from runtime.graph.weight import Floats


@dataclass(frozen=True, slots=True)
class Tiered:
    batch: Batch
    rows: NDArray[np.intp] | None = None  # where each was before, if they have moved

    def as_given(self, values: Floats, lookback: int) -> Floats:
        """A row for each token, in the first order, and zeros for those that were skipped."""
        if self.rows is None:
            return values
        result, count = np.zeros_like(values), self.batch.rows_within(lookback)
        result[self.rows[:count]] = values[:count]
        return result


def in_tiers(batch: Batch, lookbacks: Sequence[int]) -> Tiered:
    """`lookbacks` rise. With none, every row is computed."""
    if batch.first_read is None:
        return Tiered(batch)
    if not lookbacks:
        return Tiered(replace(batch, first_read=None))
    count = len(batch.tokens)
    owners = np.arange(len(batch.past)).repeat(np.diff(batch.offsets))
    if len(owners) != count or batch.first_read.shape != batch.past.shape:
        raise ValueError("every token needs a sequence, and every sequence its first read position")
    positions = np.arange(count) - batch.offsets[owners] + batch.past[owners]
    distances = batch.first_read[owners] - positions
    if not np.isin(batch.outputs, np.flatnonzero(distances <= 0)).all():
        raise ValueError("an output row is out of range, or before the first read position")

    if not (tiers := np.searchsorted(lookbacks, distances)).any():
        return Tiered(replace(batch, first_read=None))
    rows = np.argsort(tiers, kind="stable")
    places = np.argsort(rows).astype(np.int32)
    starts = np.flatnonzero(np.diff(tiers[rows], prepend=-1) | np.diff(owners[rows], prepend=-1))
    runs = owners[rows[starts]]
    moved = replace(
        batch,
        tokens=batch.tokens[rows],
        offsets=np.append(starts, count).astype(np.int32),
        past=positions[rows[starts]].astype(np.int32),
        pages=batch.pages.take(runs, axis=-2),
        outputs=places[batch.outputs],
        states=None,  # a stage of a model without any is sent them all the same
        drafted=None,
        adapters=None if batch.adapters is None else batch.adapters[runs],
        inputs={
            name: batch.input(name, x.shape[-1])[rows] for name, x in (batch.inputs or {}).items()
        },
        first_read=batch.first_read[runs],
    )
    if batch.embedded is not None and batch.embeddings is not None:
        batch.check_embeddings(batch.embeddings.shape[-1])
        order = np.argsort(embedded := places[batch.embedded])
        moved = replace(moved, embedded=embedded[order], embeddings=batch.embeddings[order])
    return Tiered(moved, rows)

"""Cuts a batch into pieces that follow each other."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from runtime.graph import Batch
from runtime.graph.backend import PartlyFailedError, outcome_of
from runtime.graph.weight import Floats


def in_pieces(batch: Batch, max_rows: int) -> Iterator[Batch]:
    """Runs of rows of about even length. Their outputs, joined, are the batch's if those rise.

    A recurrent layer takes back only its last step's guesses, so no cut goes between two.
    """
    rows, start = len(batch.tokens), 0
    if rows <= max_rows:
        yield batch
        return
    ends = batch.offsets[1:]
    guesses = ends if batch.drafted is None else ends - batch.drafted
    if (ends - guesses).max() > max_rows:
        raise ValueError("a draft is too long to take back")
    while start < rows:
        stop = start + (rows - start) // -(-(rows - start) // max_rows)
        for cut in np.flatnonzero((guesses < stop) & (stop < ends)):
            stop = int(guesses[cut] if guesses[cut] > start else ends[cut])
        yield _piece(batch, start, stop)
        start = stop


class PiecedSteps:
    """Takes a step in pieces, and keeps the graph's later outputs for the whole of it."""

    def __init__(self, later_outputs: Sequence[str]) -> None:
        self._names = later_outputs
        self.outputs: dict[str, Floats] = {}  # empty unless the latest step was cut

    def step(
        self,
        batch: Batch,
        max_rows: int,
        step: Callable[[Batch], Floats],
        output: Callable[[str, Batch], Floats],
    ) -> Floats:
        self.outputs = {}
        if len(batch.tokens) <= max_rows:
            return step(batch)
        parts, errors, start = [], dict[int, BaseException](), 0
        for piece in in_pieces(batch, max_rows):
            results, failed = outcome_of(step, piece)
            parts.append([results.copy(), *(output(name, piece) for name in self._names)])
            errors |= {sequence_at(batch, start) + at: error for at, error in failed.items()}
            start += len(piece.tokens)
        results, *later = map(np.concatenate, zip(*parts, strict=True))
        self.outputs = dict(zip(self._names, later, strict=True))
        if errors:
            raise PartlyFailedError(errors, results)
        return results


def sequence_at(batch: Batch, row: int) -> int:
    return int(batch.offsets.searchsorted(row, side="right")) - 1


def _piece(batch: Batch, start: int, stop: int) -> Batch:
    offsets = batch.offsets.clip(start, stop)
    present = np.flatnonzero(np.diff(offsets))
    done = offsets[present] - batch.offsets[present]  # each sequence's rows in earlier pieces
    # A sequence goes on from the state that its last piece left.
    states = (
        np.stack([present] * 2, 1, dtype=np.int32)
        if batch.states is None
        else batch.states[present]
    )
    states[done > 0, 0] = states[done > 0, 1]
    ends_here = batch.offsets[present + 1] <= stop
    embedded, embeddings = batch.embedded, batch.embeddings
    if embedded is not None and embeddings is not None:
        inside = (start <= embedded) & (embedded < stop)
        embedded, embeddings = embedded[inside] - start, embeddings[inside]
    return Batch(
        tokens=batch.tokens[start:stop],
        offsets=offsets[present[0] : present[-1] + 2] - start,
        past=batch.past[present] + done,
        pages=batch.pages[..., present, :],
        outputs=batch.outputs[(start <= batch.outputs) & (batch.outputs < stop)] - start,
        states=states,
        adapters=None if batch.adapters is None else batch.adapters[present],
        drafted=None if batch.drafted is None else batch.drafted[present] * ends_here,
        embedded=embedded,
        embeddings=embeddings,
        inputs=batch.inputs and {name: rows[start:stop] for name, rows in batch.inputs.items()},
        first_read=None if batch.first_read is None else batch.first_read[present],
    )

"""Looks n-grams up before a step. Their tables stay in the file, and no back end holds them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime.graph import Batch, ops


class NgramInputs:
    """Keeps the latest tokens of each state slot, since a batch has only the new ones."""

    def __init__(self, inputs: Iterable[ops.Input]) -> None:
        self._ops = [op for op in inputs if isinstance(op, ops.NgramEmbed)]
        self._latest: dict[int, NDArray[np.int32]] = {}

    @contextmanager
    def added_to(self, batch: Batch) -> Iterator[Batch]:
        """Surrounds a step. One that is refused leaves the slots as they were."""
        if not self._ops:
            yield batch
            return
        kept, count = max(op.order for op in self._ops) - 1, len(batch.past)
        slots = np.arange(count).repeat(2) if batch.states is None else batch.states
        pieces, nothing = np.split(batch.tokens, batch.offsets[1:-1]), batch.tokens[:0]
        latest, texts = {}, []
        sequences = zip(pieces, batch.past, slots.reshape(-1, 2).tolist(), strict=True)
        for tokens, past, (source, target) in sequences:
            before = self._latest.get(source, nothing) if past else nothing
            texts.append((text := np.concatenate([before, tokens]), len(before)))
            latest[target] = text[-kept:].copy()
        found = {
            op.name: op.embeddings(np.vstack([op.rows(text)[start:] for text, start in texts]))
            for op in self._ops
        }
        yield replace(batch, inputs={**(batch.inputs or {}), **found})
        self._latest |= latest

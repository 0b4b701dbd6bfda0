"""Takes wrong guesses back in recurrent layers, with no copy of a state for each.

A slot holds the state after its last known token, and the inputs of the guesses that followed.
The next step's `past` tells how many of those were right, and the kernels replay them. The host
does that arithmetic once for all layers, so one recording serves steps with and without guesses.
"""

from dataclasses import replace

import numpy as np

from runtime._native import MAX_DRAFTED
from runtime.backends.gpu.inputs import Run
from runtime.graph import Batch


class Journals:
    def __init__(self, count: int) -> None:
        self._lengths = np.zeros((count, 2), np.int32)  # the known tokens, and the guesses
        self.slots = self._lengths.view(np.uint8)  # as `[slot, byte]`

    def with_runs(self, batch: Batch) -> Batch:
        """Each sequence's `states` become a `Run`. Raises ValueError for ones it may not name."""
        sequences, states, drafted = len(batch.past), batch.states, batch.drafted
        if states is None:
            states = np.arange(sequences, dtype=np.int32).repeat(2).reshape(-1, 2)
        if states.shape != (sequences, 2) or states.min() < 0 or states.max() >= len(self.slots):
            raise ValueError("a state is out of range")
        if (states[:, None] == states[:, 1:]).any(axis=2).sum() > sequences:
            raise ValueError("a state that one sequence writes is used by another")
        guesses = [0] * sequences if drafted is None else drafted.tolist()
        if len(guesses) != sequences:
            raise ValueError("every sequence needs the length of its draft")
        edges, runs = batch.offsets.tolist(), []
        for (source, target), past, count, first, stop in zip(
            states.tolist(), batch.past.tolist(), guesses, edges, edges[1:], strict=False
        ):
            if not 0 <= count <= stop - first:
                raise ValueError("a draft's length is out of range")
            if count > MAX_DRAFTED:
                raise ValueError("a draft is too long to take back")
            known, held = self._lengths[source].tolist()
            right = max(0, min(past - known, held, MAX_DRAFTED)) if past else -1
            runs.append(Run(source, target, right, first, stop - count, stop))
        return replace(batch, states=np.array(runs, np.int32))

    def note(self, batch: Batch) -> None:
        """After the step of a batch from `with_runs`."""
        assert batch.states is not None
        for past, fields in zip(batch.past.tolist(), batch.states.tolist(), strict=True):
            run = Run(*fields)
            self._lengths[run.target] = past + run.guesses - run.first, run.stop - run.guesses

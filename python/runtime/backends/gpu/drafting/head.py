"""Runs an MTP head on the GPU. Neither a prompt's seeds nor any logits leave the device."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runtime.backends.common.pieces import in_pieces
from runtime.backends.common.store import WeightStore
from runtime.backends.gpu import instructions as do
from runtime.backends.gpu.backend import HybridBackend
from runtime.backends.gpu.device import Cuda, Device
from runtime.backends.gpu.drafting.plan import GpuHeadPlan
from runtime.backends.gpu.inputs import LONGEST_DRAFT, locate
from runtime.backends.gpu.interpreter import Interpreter
from runtime.backends.gpu.stages import StagedBackend
from runtime.graph import Batch
from runtime.graph.backend import Guessed
from runtime.graph.passes.seeds import SEED
from runtime.graph.weight import Floats
from runtime.progress import Progress


class _Guessing(Interpreter):
    """A row of its result is the likeliest token, that token's probability, and the seed."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._row_logits = logits = self.results
        self.results = logits.new_empty(len(logits), 2 + self._plan.spec.outputs[SEED].width)

    def run_head(self, first: int, count: int) -> None:
        super().run_head(first, count)
        logits, guesses = self._row_logits[:count], self.results[:count]
        best, guesses[:, 0] = logits.max(1)
        guesses[:, 1] = logits.sub_(best[:, None]).exp_().sum(1).reciprocal_()
        guesses[:, 2:] = self._real[self._plan.spec.outputs[SEED]][first : first + count]


class GpuHead(HybridBackend):
    """Implements `HeadBackend`. It has streams of its own, and every call waits for them."""

    def __init__(
        self, plan: GpuHeadPlan, model: HybridBackend | StagedBackend, progress: Progress | None
    ) -> None:
        self._model = last = model.stages[-1] if isinstance(model, StagedBackend) else model
        self._lent = {stack: last.interpreter.packed(stack) for stack in plan.borrowed}
        numbered = enumerate(plan.spec.body, 1)
        writes = (n for n, step in numbered if isinstance(step, do.PlaceHeads | do.WriteCache))
        self._storing = range(max(writes))
        theirs = last.device
        own = Cuda(theirs.place.index) if isinstance(theirs, Cuda) else Device(theirs.kernels)
        super().__init__(plan, own, progress)

    def seeds(self, batch: Batch, rows: list[int]) -> Floats:
        with self._on_device():
            return (
                self._model.output_rows(SEED, batch, np.array(rows, np.int32)).float().cpu().numpy()
            )

    def follow(self, batch: Batch, before: Floats) -> None:
        with self._on_device():
            start, plain = 0, replace(batch, inputs=None, drafted=None, first_read=None)
            for piece in in_pieces(plain, self.chunk):
                stop, firsts = start + len(piece.tokens), batch.offsets[:-1]
                rows = np.arange(start - 1, stop - 1, dtype=np.int32)
                shifted = self._model.output_rows(SEED, batch, rows)
                if (begins := (start <= firsts) & (firsts < stop)).any():
                    given = torch.from_numpy(before[begins]).to(shifted)
                    shifted[(firsts[begins] - start).tolist()] = given
                on_device: dict[str, Any] = {SEED: shifted}
                self.store(replace(piece, inputs=on_device))
                start = stop

    def store(self, batch: Batch) -> None:
        batch = replace(batch, outputs=batch.outputs[:0], states=None)
        with self._on_device():
            self.interpreter.lay_out(len(batch.tokens))
            steps = self._sent(batch, locate(batch, self.vocab_size, self.pools))
            self.interpreter.run_body(steps, None, self._storing)
            self.device.synchronize()

    def guess(self, batch: Batch) -> Guessed:
        if (rows := len(batch.tokens)) <= min(LONGEST_DRAFT, self.plan.logit_rows):
            # Only a step in which every row is an output has a recording.
            results = self.step(replace(batch, outputs=np.arange(rows, dtype=np.int32)))
            results = results[batch.outputs]
        else:
            results = self.step(batch)
        return Guessed(results[:, 0].astype(int).tolist(), results[:, 1].tolist(), results[:, 2:])

    def close(self) -> None:
        self._lent = {}
        super().close()

    def _interpret(
        self, store: WeightStore, progress: Progress | None, counts_file: Path | None
    ) -> Interpreter:
        return _Guessing(self.plan, self.device, store, progress, counts_file, self._lent)

    def _warm_up(self) -> None:
        """Compiles the kernels of a guess, and records it. Nothing is streamed, or so timed."""
        zero, seed = np.zeros(1, np.int32), self.plan.graph.inputs[SEED]
        inputs = {SEED: np.ones((1, seed.width), np.float32)}
        self.step(Batch(zero, np.arange(2, dtype=np.int32), zero, zero[None], zero, inputs=inputs))

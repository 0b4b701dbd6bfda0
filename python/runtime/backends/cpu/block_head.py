"""Runs a draft head that guesses a block of tokens in one step."""

from dataclasses import replace

import numpy as np

from runtime import _native
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.backend import CpuBackend
from runtime.backends.cpu.head import CpuHead, HeadPlan, tasks_for
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.cpu.spec import Buffer, CpuProgramSpec, Task
from runtime.errors import ModelError
from runtime.graph import Batch
from runtime.graph.passes.seeds import CONFIDENCE, SEED, BlockGraphs
from runtime.graph.weight import Floats
from runtime.progress import Progress


class BlockHeadPlan(HeadPlan):
    """A shift is for the whole vocabulary, so there is no shortlist."""

    def __init__(self, graphs: BlockGraphs, options: BackendOptions, model: MemoryPlan) -> None:
        if model.chunk < graphs.block:
            raise ModelError(f"the DSpark head needs a chunk (-ub) of {graphs.block} or more")
        super().__init__(graphs.head, options, model, shortlists=False)
        self.graphs, sequences = graphs, model.chunk // graphs.block
        rows = max(sequences, _native.PAGE_TOKENS)  # a chunk is cut to the context
        self.markov_options = replace(options, context=rows, chunk=sequences, machine=model.machine)
        for part in MemoryPlan(graphs.markov, self.markov_options).spec.slices:
            self._weights[part.team] += part.nbytes

    def lines(self) -> list[str]:
        return [f"DSpark head: {self.total()} more"]


class CpuBlockHead(CpuHead):
    """Implements `BlockHeadBackend`."""

    def __init__(
        self, plan: BlockHeadPlan, model: CpuBackend, progress: Progress | None = None
    ) -> None:
        super().__init__(plan, model, progress)
        graphs = plan.graphs
        self.block, self.filler, self.window = graphs.block, graphs.filler, graphs.lookbacks[SEED]
        shape = (plan.chunk, graphs.head.inputs[SEED].width)
        self._no_seeds = np.broadcast_to(np.float32(0), shape)
        self._markov = CpuBackend(graphs.markov, plan.markov_options)

    def note(self, batch: Batch) -> None:
        """The rows that no window will reach are left out."""
        seeds, starts = self._model.output(SEED, batch), batch.offsets[:-1]
        if batch.first_read is not None:
            skipped = (batch.first_read - self.window - batch.past).clip(0, np.diff(batch.offsets))
            counts = np.diff(batch.offsets) - skipped
            if not len(kept := np.flatnonzero(counts)):
                return
            rows = np.concatenate(list(map(np.arange, starts + skipped, batch.offsets[1:])))
            offsets = np.cumsum([0, *counts[kept]], dtype=np.int32)
            where = offsets, (batch.past + skipped)[kept], batch.pages.take(kept, axis=-2)
            batch, seeds = Batch(batch.tokens[rows], *where, batch.outputs), seeds[rows]
        self.store(replace(batch, inputs={SEED: seeds}))

    def blocks(self, batch: Batch) -> tuple[Floats, Floats]:
        count, unread = len(batch.past), self._no_seeds[: len(batch.tokens)]
        logits = self.logits(replace(batch, inputs={SEED: unread})).reshape(count, self.block, -1)
        odds = self._ports.read(CONFIDENCE, batch).reshape(count, self.block)
        steps, zeros = np.arange(count + 1, dtype=np.int32), np.zeros(count, np.int32)
        earlier = np.ascontiguousarray(batch.tokens[:: self.block])
        for place in range(self.block):
            rows = Batch(earlier, steps, zeros, zeros[:, None], steps[:-1])
            logits[:, place] += self._markov.step(rows)
            odds[:, place] += self._markov.output(CONFIDENCE, rows)[:, 0]
            earlier = logits[:, place].argmax(axis=1).astype(np.int32)
        return logits, (1 + np.tanh(odds / 2)) / 2

    def close(self) -> None:
        super().close()
        self._markov.close()

    @staticmethod
    def _steps(spec: CpuProgramSpec) -> tuple[list[list[Task]], list[list[Task]]]:
        """A block's rows read the caches that the seeds are stored in, and nothing else of them."""
        from_seed: set[Buffer] = set(spec.ports.inputs[SEED])
        storing: set[Task] = set()
        for task in (task for phase in spec.phases for task in phase):
            if from_seed.intersection(task.memory):
                from_seed.update(task.writes)
                storing.add(task)
        guessing = [[task for task in phase if task not in storing] for phase in spec.phases]
        return guessing, tasks_for(spec.phases, storing.__contains__)

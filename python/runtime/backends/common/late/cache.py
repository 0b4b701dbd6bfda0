"""Which experts are in memory, and the jobs that bring the others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from runtime import _native
from runtime.backends.common.late.lending import Lender
from runtime.backends.common.late.room import SlotClass, Stacks, expert_count
from runtime.backends.common.late.slots import Numbers, SlotTable
from runtime.backends.common.loading import Band, bands_of
from runtime.backends.common.mappings import Mappings
from runtime.backends.common.readers import Job
from runtime.backends.common.store import WeightStore
from runtime.graph.backend import LOADING_EXPERTS, LoadState
from runtime.graph.weight import Floats
from runtime.progress import Progress


@dataclass(eq=False)
class Layer:
    index: int
    first: int  # the number of its first expert among those of all layers
    stacks: Stacks
    matrices: list[_native.Matrix]
    share: float  # of its experts, that memory has room for
    is_own: NDArray[np.bool_]  # false for an expert that a device holds for good
    mappings: Mappings
    jobs: dict[int, Job] = field(default_factory=dict)  # by expert, while they run
    loaded: int = 0  # counts an expert each time that it comes

    @cached_property
    def count(self) -> int:
        return expert_count(self.stacks)

    @property
    def own(self) -> Numbers:
        return self.is_own.nonzero()[0]

    @property
    def quota(self) -> Numbers:
        """The experts that are loaded without being asked for."""
        return self.own[: int(self.share * self.count)]

    @cached_property
    def expert_bytes(self) -> int:
        return sum(part.nbytes for part in self.stacks) // self.count

    @cached_property
    def bands(self) -> list[Band]:
        return bands_of(zip(self.stacks, self.matrices, strict=True), self.mappings)

    @cached_property
    def lender(self) -> Lender:
        return Lender(self.mappings, self.stacks, self.matrices)

    @cached_property
    def depth(self) -> int:
        """The most experts in a job: neighbours share a read."""
        return min(band.depth for band in self.bands)


class ExpertCache:
    """Without `classes` every expert has a place of its own, and stays once it has come.

    An expert that was fetched stays at least until the turn changes.
    """

    def __init__(
        self, store: WeightStore, layers: Sequence[Stacks], classes: Sequence[SlotClass] = ()
    ) -> None:
        self.readers, self.mappings = store.readers, store.mappings()
        self._table = SlotTable(store, layers, classes) if classes else None
        shares = {layer: each.count / each.experts for each in classes for layer in each.layers}
        firsts = [0, *accumulate(map(expert_count, layers))]
        self.layers = []
        for index, stacks in enumerate(layers):
            share, is_own = shares.get(stacks, 1), np.ones(expert_count(stacks), np.bool_)
            matrices = list(map(store.matrix, stacks))
            layer = Layer(index, firsts[index], stacks, matrices, share, is_own, self.mappings)
            self.layers.append(layer)
        # The last entry of each stands for nobody.
        self._present, self._coming, self._pinned = np.zeros((3, firsts[-1] + 1), np.bool_)
        self._turn: object = None
        self._is_lending = False
        self._wanted = sum(len(layer.quota) for layer in self.layers)
        self._promised = sum(len(layer.quota) * layer.expert_bytes for layer in self.layers)
        self.readers.promised += self._promised
        self._problem: BaseException | None = None
        self._has_gaps = False  # which failed reads have left in the background's work

    def is_complete(self, layer: Layer) -> bool:
        return not self._table and layer.loaded == layer.count

    def state(self) -> LoadState:
        done = min(self._wanted, sum(layer.loaded for layer in self.layers))
        return LoadState(done, self._wanted, self._problem, self._table is not None)

    def leave_out(self, layer: Layer, experts: Numbers) -> None:
        """Those that no step will ask for."""
        layer.is_own[experts] = False
        self._wanted = sum(len(layer.quota) for layer in self.layers)

    def note_picks(self, layer: Layer, choices: Floats) -> None:
        """`choices` is [row][choice]."""
        if self._table:
            ours = choices[(choices >= 0) & (choices < layer.count)].astype(np.intp)
            picks = np.bincount(ours, minlength=layer.count)
            self._table.note_picks(layer.first, picks, len(choices))

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Surrounds a step, during which no mapping is closed."""
        with self.readers.lock:
            self._is_lending = True
        try:
            self.mappings.drop_unsound()
            yield
        finally:
            with self.readers.lock:
                self._is_lending = False
                self._unmap_if_whole()

    def lend(self, layer: Layer, experts: list[int], step: int) -> tuple[list[int], Numbers]:
        """Those that a step is to read from the page cache, and those that it must `fetch`."""
        with self.readers.lock:
            if not self._table:
                experts = [e for e in experts if not self._present[layer.first + e]]
            absent = [e for e in experts if not (e in layer.jobs or self._present[layer.first + e])]
            lent = layer.lender.lend(absent, step)
        return lent, np.array(sorted({*experts} - {*lent}), np.intp)

    def close(self) -> None:
        self.readers.close()
        self.mappings.close()

    def fetch(
        self, layer: Layer, experts: Numbers, turn: object, is_scan: bool = False
    ) -> dict[int, Job]:
        """Starts on those that are absent, and gives the job of each."""
        if not (len(experts) or self._table):
            return {}
        with self.readers.lock:
            numbers = layer.first + experts
            for expert in experts[self._coming[numbers]].tolist():
                self.readers.hurry(layer.jobs[expert])
            if turn != self._turn:
                self._turn, self._pinned[:] = turn, False
                self.readers.cancel_guesses()
            self._pinned[numbers] = True
            while True:
                # Anew after a wait, in which another team may have fetched them.
                absent = self._absent(layer, experts)
                for job in self._start(layer, absent, layer.index if is_scan else None):
                    self.readers.submit(job)
                if self._coming[layer.first + absent].all():
                    return {e: layer.jobs[e] for e in experts[self._coming[numbers]].tolist()}
                self.readers.cancel_guesses()  # they hold the slots
                self.readers.ended.wait(0.01)

    def fetch_ahead(self, layer: Layer, experts: Numbers, is_scan: bool) -> None:
        """Guesses, the likeliest first. The next turn drops those that have not begun."""
        with self.readers.lock:
            numbers = layer.first + experts
            absent = self._absent(layer, experts)
            absent = absent[[not layer.lender.can_lend(e) for e in absent.tolist()]]
            pinned = self._pinned[numbers]
            self._pinned[numbers] = True
            for job in self._start(layer, absent, layer.index - 1 if is_scan else None):
                self.readers.submit(job, urgent=False)
            self._pinned[numbers] = pinned

    def wait(
        self, layer: Layer, jobs: dict[int, Job], tick: Callable[[], None]
    ) -> dict[int, BaseException]:
        """Gives the experts that could not be read. None fails for a neighbour's sake."""
        self.readers.wait(list(jobs.values()), tick)
        failed = {}
        for expert in [expert for expert, job in jobs.items() if job.error]:
            again = self.fetch(layer, np.array([expert]), self._turn).values()
            self.readers.wait(again, tick)
            if error := next((job.error for job in again), None):
                failed[expert] = error
        return failed

    def bring(self, layer: Layer, experts: Numbers, tick: Callable[[], None]) -> None:
        """Between steps. Raises what a read raised."""
        for error in self.wait(layer, self.fetch(layer, experts, object()), tick).values():
            raise error

    def fill_in_background(self) -> None:
        self.readers.in_background(self._filling())

    def fill(self, progress: Progress | None) -> None:
        """Between steps, loads all that the background would."""

        def tick() -> None:
            if progress:
                progress(LOADING_EXPERTS, *self.state()[:2])

        for layer in self.layers:
            self.bring(layer, layer.quota, tick)

    def _absent(self, layer: Layer, experts: Numbers) -> Numbers:
        numbers = layer.first + experts
        return experts[~(self._present[numbers] | self._coming[numbers])]

    def _unmap_if_whole(self) -> None:
        """Or a file that is deleted would keep its space on the disk."""
        if not self._is_lending and all(map(self.is_complete, reversed(self.layers))):
            self.mappings.close()

    def _filling(self) -> Iterator[Job]:
        for layer in self.layers:
            quota = layer.quota
            for first in range(0, len(quota), layer.depth):
                experts = quota[first : first + layer.depth]
                while True:
                    absent = self._absent(layer, experts)
                    if self._table:
                        absent = absent[: self._table.free_count(layer.index)]
                    if not len(absent):
                        break
                    run = absent[absent - absent[0] == np.arange(len(absent))]
                    experts = experts[experts > run[-1]]
                    yield from self._start(layer, run, None)

    def _start(self, layer: Layer, experts: Numbers, scan_at: int | None) -> list[Job]:
        """Jobs for as many of the first experts as find a slot."""
        if self._table and len(experts):
            held = self._pinned | self._coming
            slots, leaving = self._table.take(layer.index, layer.first + experts, held, scan_at)
            self._present[leaving], experts = False, experts[: len(slots)]
            for expert, slot in zip(experts.tolist(), slots.tolist(), strict=True):
                _native.move_to_slot(layer.matrices, expert, slot)
        self._coming[layer.first + experts] = True
        runs: list[range] = []
        for expert in experts.tolist():
            if runs and runs[-1].stop == expert and len(runs[-1]) < layer.depth:
                runs[-1] = range(runs[-1].start, expert + 1)
            else:
                runs.append(range(expert, expert + 1))
        jobs = []
        for run in runs:
            pieces = (piece for band in layer.bands for piece in band.pieces(run))
            jobs.append(Job(pieces, partial(self._end, layer, run)))
            layer.jobs |= dict.fromkeys(run, jobs[-1])
        return jobs

    def _end(self, layer: Layer, run: range, job: Job) -> None:
        numbers = slice(layer.first + run.start, layer.first + run.stop)
        self._coming[numbers], self._present[numbers] = False, not job.error
        for expert in run:
            del layer.jobs[expert]
        if not job.error:
            layer.loaded += len(run)
            taken = min(self._promised, len(run) * layer.expert_bytes)
            self._promised -= taken
            self.readers.promised -= taken
            self._unmap_if_whole()
            if self._has_gaps and job.is_urgent:  # the file may be back
                self._has_gaps = False
                self.fill_in_background()
            return
        if self._table:
            self._table.release(layer.index, numbers)
        if not isinstance(job.error, InterruptedError):
            self._problem, self._has_gaps = self._problem or job.error, not self._table

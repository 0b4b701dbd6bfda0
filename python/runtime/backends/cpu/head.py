"""Runs an MTP head on the CPU, with a cache whose pages are numbered as its model's are."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from runtime import _native
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pools import check_head_windows
from runtime.backends.common.slices import padded
from runtime.backends.common.store import WeightStore
from runtime.backends.cpu.assembly import Assembly
from runtime.backends.cpu.backend import CpuBackend
from runtime.backends.cpu.channel_scales import Prober, set_channel_scales
from runtime.backends.cpu.page_image import PageImage
from runtime.backends.cpu.plan import MemoryPlan, Usage, size_text
from runtime.backends.cpu.ports import OpenPorts
from runtime.backends.cpu.routers import halve_routers
from runtime.backends.cpu.shortlist import Shortlist, with_shortlist
from runtime.backends.cpu.spec import Buffer, CachePages, CpuProgramSpec, Task
from runtime.errors import ModelError
from runtime.graph import Batch, Graph
from runtime.graph.backend import Guessed, Pool, likeliest
from runtime.graph.passes.seeds import SEED
from runtime.graph.weight import Bytes, Floats
from runtime.progress import Progress


class HeadPlan(MemoryPlan):
    """What a head adds to its model, which lends the matrices that both read."""

    def __init__(
        self, graph: Graph, options: BackendOptions, model: MemoryPlan, *, shortlists: bool = True
    ) -> None:
        self.model, self.output = model, graph.outputs["logits"]
        lent = {part.weight for part in model.spec.slices}
        self.graph = with_shortlist(graph, lent) if shortlists else graph
        capacity = model.pools[0].pages * _native.PAGE_TOKENS
        options = replace(options, context=capacity, chunk=model.chunk, machine=model.machine)
        super().__init__(self.graph, options)
        check_head_windows((cache.window for cache in self.spec.caches), model.pools)
        for part in self.spec.slices:
            if part in model.spec.slices:
                self._weights[part.team] -= part.nbytes

    @property
    def reserve(self) -> int:
        """Bytes that the model must keep its cache, or the slots of its experts, out of."""
        return self.total().total if self.model.slots else self.model.reserved

    @property
    def fits(self) -> bool:
        return all(usage.total <= room for _, usage, room in self._places(self.capacity))

    def check(self) -> None:
        for place, usage, available in self._places(self.capacity):
            if usage.total > available:
                raise ModelError(
                    f"the MTP head needs {usage} {place}, but the model leaves "
                    f"{size_text(max(0, available))}; a shorter context (-c) may make room"
                )

    def lines(self) -> list[str]:
        return [f"MTP head: {self.total()} more"]

    def _leave_experts_on_disk(self, options: BackendOptions, limit: int) -> None:
        """A head is held whole."""

    def _pools(self, capacity: int) -> list[Pool]:
        return list(self.model.pools)

    def _places(self, capacity: int) -> list[tuple[str, Usage, int]]:
        (place, usage, available), *nodes = super()._places(capacity)
        places = [(place, usage, available + self.model.reserved), *nodes]
        if self.model.slots:  # which give way
            return places
        taken = self.model._places(self.model.capacity)
        return [
            (place, usage, available - other[1].total)
            for (place, usage, available), other in zip(places, taken, strict=True)
        ]


class CpuHead:
    """Implements `HeadBackend`. Two programs share its weights, buffers and cache."""

    def __init__(self, plan: HeadPlan, model: CpuBackend, progress: Progress | None = None) -> None:
        plan.check()
        self.plan, self.chunk, self._model = plan, plan.chunk, model
        spec, lent = plan.spec, model.matrices
        store = WeightStore(plan.machine, plan.teams, (part.weight for part in spec.slices))
        matrices = {part: lent.get(part) or store.matrix(part) for part in spec.slices}
        built = Assembly(plan, store.arenas, matrices)
        meetings = spec.meetings(len(plan.teams))
        self._programs = [
            _native.Program(store.pool, store.arenas, list(map(built.phase, phases, meetings)))
            for phases in self._steps(spec)
        ]
        store.load([part for part in matrices if part not in lent], progress)
        halve_routers(plan.graph, matrices)
        prober = Prober(store.pool, plan.kernels, matrices, plan.graph.context_length)
        scales = set_channel_scales(prober, built.caches, built.expansions)
        self._ports = OpenPorts(spec.ports, built.real)
        self._images = [
            PageImage((pair for pair in built.caches.items() if pair[0].window == pool.window), ())
            for pool in plan.pools
        ]
        self.page_bytes: Sequence[int] = [image.nbytes for image in self._images]
        self.numerics = f"head {plan.kernels.name}, {plan.shards}, scales {scales}"
        self._shortlist = None
        if (logits := plan.graph.outputs["logits"]) is not plan.output:
            (whole,), (short,) = plan.output.weights, logits.weights
            self._shortlist = Shortlist(whole, short, {**lent, **matrices})

    def seeds(self, batch: Batch, rows: list[int]) -> Floats:
        return self._model.output(SEED, batch)[rows]

    def follow(self, batch: Batch, before: Floats) -> None:
        shifted = np.roll(self._model.output(SEED, batch), 1, axis=0)
        shifted[batch.offsets[:-1]] = before
        self.store(replace(batch, inputs={SEED: shifted}))

    def store(self, batch: Batch) -> None:
        rows = (batch.offsets, batch.past, batch.pages, batch.outputs[:0])
        self._programs[1].run(self._ports.write(batch), *rows, 0)
        self._admit(batch)

    def guess(self, batch: Batch) -> Guessed:
        scopes = self._admit(batch)
        if shortlist := self._shortlist:
            shortlist.prepare(scopes)
        logits = self.logits(batch)
        if shortlist:
            for scope, own in zip(scopes, logits, strict=True):
                shortlist.hide_others(scope, own)
        best = list(map(likeliest, logits))
        tokens = [shortlist.token(row) if shortlist else row for row, _ in best]
        return Guessed(tokens, [chance for _, chance in best], self._ports.read(SEED, batch))

    def logits(self, batch: Batch) -> Floats:
        """Of the shortlist's rows, if there is one."""
        ports, size = self._ports, self.plan.graph.vocab_size
        rows = (ports.write(batch), batch.offsets, batch.past, batch.pages, batch.outputs)
        logits = self._programs[0].run(*rows, padded(size) if ports.returns_logits else 0)
        return logits[:, :size] if ports.returns_logits else ports.read("logits", batch)

    def copy_page(self, source: int, target: int, pool: int) -> None:
        self._images[pool].copy(source, target)

    def read_page(self, page: int, out: Bytes, pool: int) -> None:
        self._images[pool].read(page, out)

    def write_page(self, page: int, data: Bytes, pool: int) -> None:
        self._images[pool].write(page, data)

    def close(self) -> None:
        self._programs, self._images, self._shortlist = [], [], None
        self._ports.close()

    def _admit(self, batch: Batch) -> Sequence[str]:
        """Gives each sequence's scope."""
        scopes = batch.scopes or [""] * len(batch.past)
        if self._shortlist:
            tokens, edges = batch.tokens.tolist(), batch.offsets.tolist()
            for index, scope in enumerate(scopes):
                self._shortlist.admit(scope, tokens[edges[index] : edges[index + 1]])
        return scopes

    @staticmethod
    def _steps(spec: CpuProgramSpec) -> tuple[list[list[Task]], list[list[Task]]]:
        """The phases that guess, and those that only store."""
        storing = tasks_for(spec.phases, lambda task: task.call.make is _native.CacheWrite)
        return spec.phases, storing


def tasks_for(phases: list[list[Task]], is_wanted: Callable[[Task], bool]) -> list[list[Task]]:
    """Those tasks, and all that they depend on. Each keeps its phase, as buffers are shared."""
    needed: set[Buffer | CachePages] = set()
    kept: list[list[Task]] = []
    for phase in reversed(phases):
        tasks = [task for task in phase if is_wanted(task) or needed.intersection(task.writes)]
        needed.update(memory for task in tasks for memory in task.memory)
        if tasks or kept:
            kept.insert(0, tasks)
    return kept

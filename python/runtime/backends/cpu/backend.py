"""The CPU back end."""

from collections import defaultdict
from collections.abc import Sequence

from runtime import _native
from runtime.backends.common.late.room import outlook
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pools import context_text
from runtime.backends.common.slices import padded
from runtime.backends.common.tables import TableInputs
from runtime.backends.common.tiers import Tiered, in_tiers
from runtime.backends.cpu.assembly import assemble
from runtime.backends.cpu.page_image import PageImage
from runtime.backends.cpu.plan import MemoryPlan, size_text
from runtime.errors import ModelError
from runtime.graph import Batch, Graph
from runtime.graph.backend import LoadState, Pool
from runtime.graph.weight import Bytes, Floats
from runtime.progress import Progress


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


class CpuBackend:
    """Implements `Backend`, `PortablePages`, `TakesBack` and `LoadsLate`."""

    max_drafted = _native.MAX_DRAFTED

    def __init__(
        self, graph: Graph, options: BackendOptions, *, progress: Progress | None = None
    ) -> None:
        self.on_loading: Progress | None = None
        self.plan = plan = MemoryPlan(graph, options)
        plan.check()
        self.vocab_size = graph.vocab_size
        self._result_width = next(iter(graph.outputs.values())).width
        self._tiers = plan.spec.tiers()
        self._latest: Tiered | None = None
        self.chunk = plan.chunk
        self.context = plan.context
        self.page_size = _native.PAGE_TOKENS
        self.pools: Sequence[Pool] = plan.pools
        self.state_count = plan.state_count
        self._program: _native.Program | None = None
        try:
            self._program, built, self._ports, self._late, readers, scales = assemble(
                plan, graph, progress, options.experts_late
            )
        except MemoryError:
            raise ModelError(f"the system refused to map {plan.total()}") from None
        self._tables = TableInputs(graph.inputs.values(), plan.pools[0].pages, readers)
        self._outlook = outlook(graph, plan.share_on_disk)
        self.matrices = built.matrices  # which an MTP head may borrow
        self._images = [
            PageImage(
                (pair for pair in built.caches.items() if pair[0].window == pool.window),
                () if pool.window else self._tables.pages,
            )
            for pool in self.pools
        ]
        if self.state_count:
            self._images.append(PageImage((), (op.slots() for op in built.recurrent)))
        self.page_bytes: Sequence[int] = [image.nbytes for image in self._images]
        self.numerics = (
            f"cpu {plan.kernels.name}, {plan.shards}, {plan.cache_type.name}, "
            f"deterministic {plan.spec.deterministic}, scales {scales}"
        )

    def step(self, batch: Batch) -> Floats:
        return self._tables.step(batch, self._checked_step)

    def load_state(self) -> LoadState:
        return late.cache.state() if (late := self._late) else LoadState()

    def _checked_step(self, batch: Batch) -> Floats:
        self._latest = in_tiers(batch, self._tiers)
        if not self._late or self._late.is_complete:
            return self._step(self._latest.batch)
        with self._late.step(self.on_loading):
            results = self._step(self._latest.batch)
        return self._late.checked(batch, results, self._latest.rows)

    def _step(self, batch: Batch) -> Floats:
        program, ports = self._running(), self._ports
        rows = (ports.write(batch), batch.offsets, batch.past, batch.pages, batch.outputs)
        width = padded(self._result_width) if ports.returns_logits else 0
        tiers = [] if batch.first_read is None else list(map(batch.sequences_within, self._tiers))
        logits = program.run(*rows, width, batch.states, batch.drafted, tiers)
        if ports.returns_logits:
            return logits[:, : self._result_width]
        return ports.read(ports.first_output, batch, self._latest)

    def output(self, name: str, batch: Batch) -> Floats:
        """One of the graph's later outputs, for the batch of the latest step."""
        self._running()
        return self._ports.read(name, batch, self._latest)

    def copy_page(self, source: int, target: int, pool: int = 0) -> None:
        self._running()
        self._images[pool].copy(source, target)

    def read_page(self, page: int, out: Bytes, pool: int = 0) -> None:
        self._running()
        self._images[pool].read(page, out)

    def write_page(self, page: int, data: Bytes, pool: int = 0) -> None:
        self._running()
        self._images[pool].write(page, data)

    def describe(self) -> str:
        plan, usage = self.plan, self.plan.total()
        facts = [
            plan.kernels.name,
            _counted(sum(len(team.workers) for team in plan.teams), "thread"),
            _counted(len(plan.teams), "node"),
            *[_counted(plan.shards.count, "shard")] * (plan.shards.count != len(plan.teams)),
            *["deterministic"] * plan.spec.deterministic,
            context_text(plan.context, plan.capacity),
            f"{size_text(usage.weights)} of weights, up to {size_text(usage.cache)} of cache",
        ]
        return ", ".join([*facts, *self._outlook])

    def take_profile(self) -> dict[str, float]:
        """Seconds spent on each kind of phase since the last call, the largest first."""
        seconds: dict[str, float] = defaultdict(float)
        phases = zip(self.plan.spec.labels(), self._running().take_phase_seconds(), strict=True)
        for label, spent in phases:
            seconds[label] += spent
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))

    def close(self) -> None:
        if self._late:
            self._late.close()
        self._late = None
        self._program, self._images, self.matrices = None, [], {}
        self._ports.close()

    def _running(self) -> _native.Program:
        if self._program is None:
            raise ValueError("the model is closed")
        return self._program

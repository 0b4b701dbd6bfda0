"""Several GPUs in one process. Each runs a stage of the layers, and all share the CPU's pool.

Every stage caches its own layers under the same page numbers. The stages run in turn, and hand
their results on through host memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime.backends.common.hardware import sharing_pools
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pools import pool_number, shared_pools
from runtime.backends.common.store import WeightStore
from runtime.backends.gpu.backend import HybridBackend
from runtime.backends.gpu.device import Device
from runtime.backends.gpu.plan import Card, HybridPlan
from runtime.graph import Batch, Graph
from runtime.graph.backend import LoadState, PartlyFailedError, outcome_of
from runtime.graph.passes.stages import RESIDUAL, cut_graph
from runtime.graph.weight import Bytes, Floats
from runtime.progress import Progress


class StagedPlan:
    """The layers are shared out in proportion to the cards' memory."""

    def __init__(
        self, graph: Graph, cards: list[Card], options: BackendOptions, resident_share: float = 1.0
    ) -> None:
        def plans(options: BackendOptions) -> list[HybridPlan]:
            return [
                HybridPlan(
                    stage, card, replace(options, machine=host), resident_share=resident_share
                )
                for stage, card, host in zip(graphs, cards, hosts, strict=True)
            ]

        rooms = [max(1, card.budget(options) - card.overhead) for card in cards]
        graphs = cut_graph(graph, rooms, "GPUs")
        self.graph, self.machine = graph, options.usable_machine()
        hosts = [self.machine] * len(cards)
        self.stages = plans(options)
        needs = [stage.wanted_host_bytes for stage in self.stages]
        if sum(needs) > (available := self.machine.available_memory):
            hosts = [
                replace(self.machine, available_memory=available * need // sum(needs))
                for need in needs
            ]
            self.stages = plans(options)
        # A stage's cache is of no use past the shortest one.
        if len(capacities := {stage.capacity for stage in self.stages}) > 1:
            self.stages = plans(replace(options, context=min(capacities)))

    @property
    def host_bytes_per_token(self) -> float:
        return sum(stage.host_bytes_per_token for stage in self.stages)

    @property
    def fits(self) -> bool:
        return all(stage.fits for stage in self.stages)

    @property
    def share_on_disk(self) -> float:
        counts = [(sum(stage.counts), stage.share_on_disk) for stage in self.stages]
        return sum(n * share for n, share in counts) / max(1, sum(n for n, _ in counts))

    def check_gpu(self) -> None:
        for stage in self.stages:
            stage.check_gpu()

    def check(self) -> None:
        for stage in self.stages:
            stage.check()

    def lines(self) -> list[str]:
        numbered = enumerate(self.stages, 1)
        return [f"stage {number}: {line}" for number, stage in numbered for line in stage.lines()]


class StagedBackend:
    """Implements `Backend` and `PortablePages`, and owns the devices."""

    max_drafted = HybridBackend.max_drafted

    def __init__(
        self,
        plan: StagedPlan,
        devices: list[Device],
        progress: Progress | None,
        counts_file: Callable[[Graph], Path | None],
    ) -> None:
        self.on_loading: Progress | None = None
        self.plan, self.stages = plan, list[HybridBackend]()
        with ExitStack() as cleanup, sharing_pools():
            for device in devices:
                cleanup.enter_context(closing(device))
            plan.check()
            store = WeightStore(plan.machine, plan.stages[0].host.teams, plan.graph.weights)
            for part, device in zip(plan.stages, devices, strict=True):
                stage = HybridBackend(part, device, progress, store, counts_file(part.graph))
                self.stages.append(cleanup.enter_context(closing(stage)))
            self._cleanup = cleanup.pop_all()
        stages = self.stages
        self.vocab_size, self.page_size = stages[-1].vocab_size, stages[-1].page_size
        self.chunk = min(stage.chunk for stage in stages)
        self.context = min(stage.context for stage in stages)
        # A stage with no recurrent layer has no states, and so sets no limit on them.
        self.state_count = min(filter(None, (stage.state_count for stage in stages)), default=0)
        self.pools = shared_pools(stage.pools for stage in stages)
        self._own_pools = [[pool_number(self.pools, p.window) for p in s.pools] for s in stages]
        self.page_bytes: Sequence[int] = [
            sum(stage.page_bytes[own] for stage, own in self._holders(pool))
            for pool in range(len(self.pools) + bool(self.state_count))
        ]
        self.numerics = "; ".join(f"{s.numerics}, {len(s.plan.graph.ops)} ops" for s in stages)

    def step(self, batch: Batch) -> Floats:
        if batch.pages.ndim == 3 and len(batch.pages) != len(self.pools):
            raise ValueError("every pool needs page tables")
        inputs = dict(batch.inputs or {})
        errors: dict[int, BaseException] = {}
        for stage, own in zip(self.stages, self._own_pools, strict=True):
            pages = batch.pages[own] if batch.pages.ndim == 3 else batch.pages
            stage.on_loading = self.on_loading
            own_batch = replace(batch, pages=pages, inputs=inputs)
            inputs[RESIDUAL], failed = outcome_of(stage.step, own_batch)
            errors = failed | errors
        if errors:
            raise PartlyFailedError(errors, inputs[RESIDUAL])
        return inputs[RESIDUAL]

    def load_state(self) -> LoadState:
        states = (stage.load_state() for stage in self.stages)
        done, total, problems, partial = zip(*states, strict=True)
        return LoadState(sum(done), sum(total), next(filter(None, problems), None), any(partial))

    def output(self, name: str, batch: Batch) -> Floats:
        return self.stages[-1].output(name, batch)

    def copy_page(self, source: int, target: int, pool: int = 0) -> None:
        for stage, own in self._holders(pool):
            stage.copy_page(source, target, own)

    def read_page(self, page: int, out: Bytes, pool: int = 0) -> None:
        for stage, own, part in self._parts(pool, out):
            stage.read_page(page, part, own)

    def write_page(self, page: int, data: Bytes, pool: int = 0) -> None:
        for stage, own, part in self._parts(pool, data):
            stage.write_page(page, part, own)

    def describe(self) -> str:
        return f"{len(self.stages)} stages ({'; '.join(s.describe() for s in self.stages)})"

    def close(self) -> None:
        self._cleanup.close()

    def _holders(self, pool: int) -> list[tuple[HybridBackend, int]]:
        """The stages that have a pool, each with its own number for it."""
        if pool == len(self.pools):
            return [(stage, len(stage.pools)) for stage in self.stages if stage.state_count]
        pairs = zip(self.stages, self._own_pools, strict=True)
        return [(stage, own.index(pool)) for stage, own in pairs if pool in own]

    def _parts(self, pool: int, image: Bytes) -> Iterator[tuple[HybridBackend, int, Bytes]]:
        holders = self._holders(pool)
        ends = np.cumsum([stage.page_bytes[own] for stage, own in holders])
        return (
            (*holder, part) for holder, part in zip(holders, np.split(image, ends), strict=False)
        )

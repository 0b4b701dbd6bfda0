"""Decides whether a model drafts with its MTP head, and opens the head beside it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.block_head import BlockHeadPlan, CpuBlockHead
from runtime.backends.cpu.head import CpuHead, HeadPlan
from runtime.backends.cpu.plan import MemoryPlan, size_text
from runtime.backends.devices import plan_backend, plan_on_gpus
from runtime.backends.pipeline.ranks import read_ranks
from runtime.checkpoint import Checkpoint
from runtime.checkpoint.head import is_head_alone, with_head_stored
from runtime.checkpoint.layer import Tensors
from runtime.conversion import quantized
from runtime.engine.speculation.block import BlockHead
from runtime.engine.speculation.head import Head
from runtime.errors import ModelError
from runtime.families.deepseek import dspark
from runtime.families.mtp import build_head
from runtime.graph import Graph
from runtime.graph.backend import Backend
from runtime.graph.passes.seeds import BlockGraphs, HeadGraphs
from runtime.progress import Progress

if TYPE_CHECKING:
    from runtime.backends.gpu.drafting.plan import GpuHeadPlan
    from runtime.backends.gpu.plan import HybridPlan
    from runtime.backends.gpu.stages import StagedPlan

_CONTEXT_BEFORE_HEAD = 32768  # a default context is cut no further: agents need as much


class Headed(NamedTuple):
    graphs: HeadGraphs | BlockGraphs
    plan: HeadPlan | GpuHeadPlan
    gpu_reserve: int = 0  # that the model is to be planned with


@dataclass(frozen=True)
class HeadChoice:
    """A head that is `forced` must work. Any other gives way, with a note."""

    options: BackendOptions
    forced: bool = False
    file: Checkpoint | None = None  # that holds the head, if the model's own does not
    quantize: str | None = None

    def wire(self, model: Checkpoint, graph: Graph) -> Headed | None:
        """From the headers alone."""
        if read_ranks() and not (self.forced or self.file):
            return None
        # A head that -md names must be this model's, and whole.
        named = self._graphs(model, graph) if self.file and not dspark.is_draft(self.file) else None
        with self._giving_way():
            if read_ranks():
                raise ModelError("a pipeline cannot draft with an MTP head")
            draft = self.file or dspark.own_draft(model)
            if draft and dspark.is_draft(draft):
                return self._checked(self._with_blocks(draft, model, graph))
            if not (graphs := named or self._graphs(model, graph)):
                return None
            if alone := plan_on_gpus(graphs.model, self.options):
                headed = self._on_gpus(graphs, alone)
            else:
                headed = self._on_cpu(graphs, partial(HeadPlan, graphs.head, self.options))
            return self._checked(headed)
        return None

    def open(
        self, graphs: HeadGraphs | BlockGraphs, model: Backend, progress: Progress | None = None
    ) -> Head | BlockHead | None:
        graph = graphs.head
        with self._giving_way():
            if isinstance(model, CpuBackend):
                return self._open_on_cpu(graphs, model, progress)
            from runtime.backends.gpu.backend import HybridBackend
            from runtime.backends.gpu.drafting.head import GpuHead
            from runtime.backends.gpu.drafting.plan import GpuHeadPlan
            from runtime.backends.gpu.stages import StagedBackend

            assert isinstance(model, HybridBackend | StagedBackend)
            head = GpuHead(GpuHeadPlan(graph, self.options, model.plan), model, progress)
            return Head(model, head, forced=self.forced)
        return None

    def _graphs(self, model: Checkpoint, graph: Graph) -> HeadGraphs | None:
        graphs = build_head(replace(model, head=partial(self._tensors, model)), graph)
        if not graphs and (self.forced or self.file):
            holder = self.file.path if self.file else "the model"
            raise ModelError(f"{holder} has no MTP head; -md names one in another file")
        return graphs

    def _open_on_cpu(
        self, graphs: HeadGraphs | BlockGraphs, model: CpuBackend, progress: Progress | None
    ) -> Head | BlockHead:
        try:
            if isinstance(graphs, BlockGraphs):
                plan = BlockHeadPlan(graphs, self.options, model.plan)
                return BlockHead(model, CpuBlockHead(plan, model, progress), forced=self.forced)
            head = CpuHead(HeadPlan(graphs.head, self.options, model.plan), model, progress)
            return Head(model, head, forced=self.forced)
        except MemoryError:
            raise ModelError("the system refused to map the memory for the head") from None

    def _with_blocks(self, draft: Checkpoint, model: Checkpoint, graph: Graph) -> Headed:
        draft = quantized(draft, self.quantize) if self.quantize else draft
        graphs = dspark.build_draft(draft, model, graph)
        if plan_on_gpus(graph, self.options):
            raise ModelError("a DSpark head drafts only with --device cpu")
        return self._on_cpu(graphs, partial(BlockHeadPlan, graphs, self.options))

    def _checked(self, headed: Headed) -> Headed:
        """The model must still run in the memory that the head leaves it."""
        headed.plan.check()
        if reserve := headed.plan.reserve:
            options = replace(self.options, reserve=reserve, gpu_reserve=headed.gpu_reserve)
            try:
                plan_backend(headed.graphs.model, options).check()
            except ModelError as problem:
                raise ModelError(f"the head takes {size_text(reserve)}, and {problem}") from None
        return headed

    def _on_cpu(
        self, graphs: HeadGraphs | BlockGraphs, beside: Callable[[MemoryPlan], HeadPlan]
    ) -> Headed:
        """A default context that would leave the head no room gives way to it."""
        alone = MemoryPlan(graphs.model, self.options)
        if not (plan := beside(alone)).fits:
            model = MemoryPlan(graphs.model, replace(self.options, reserve=plan.total().total))
            if not model.slots and model.context >= min(alone.context, _CONTEXT_BEFORE_HEAD):
                plan = beside(model)
        return Headed(graphs, plan)

    def _on_gpus(self, graphs: HeadGraphs, alone: HybridPlan | StagedPlan) -> Headed:
        """The head's cache is as long as the model's, which depends on what the head takes."""
        from runtime.backends.gpu.drafting.plan import GpuHeadPlan

        plan, reserve = GpuHeadPlan(graphs.head, self.options, alone), 0
        while plan.total > reserve:
            reserve = plan.total
            model = plan_on_gpus(graphs.model, replace(self.options, gpu_reserve=reserve))
            if not (model and model.fits):
                raise ModelError(
                    f"the MTP head needs {size_text(reserve)} on the GPU, which the model does not "
                    "leave; a shorter context (-c) may make room"
                )
            plan = GpuHeadPlan(graphs.head, self.options, model)
        is_asked_for = self.forced or self.file
        if plan.model.host_bytes_per_token and not (alone.host_bytes_per_token or is_asked_for):
            raise ModelError("beside it the model would no longer fit the GPU whole")
        return Headed(graphs, plan, reserve)

    def _tensors(self, model: Checkpoint) -> Tensors:
        if not (file := self.file):
            tensors = model.head()
        elif tensors := file.head():
            for key in ("general.architecture", f"{model.settings.prefix}block_count"):
                if (theirs := file.metadata.get(key)) != model.metadata[key]:
                    raise ModelError(f"{file.path} is another model's head: its {key} is {theirs}")
            ends = {n: w for n, w in file.tensors.items() if n.startswith("output_")}
            tensors = ends | tensors
        if self.quantize:
            return dict(quantized(replace(model, tensors=tensors), self.quantize).tensors)
        return tensors

    @contextmanager
    def _giving_way(self) -> Iterator[None]:
        try:
            yield
        except ModelError as problem:
            if self.forced:
                raise
            logging.getLogger("runtime").warning("note: drafting without the head: %s", problem)


def holds_head(file: Checkpoint) -> bool:
    """As opposed to a draft model."""
    return dspark.is_draft(file) or is_head_alone(file)


def with_head_kept(model: Checkpoint, graph: Graph, output: Path) -> list[tuple[Checkpoint, Path]]:
    """What to write where. A head with tensors outside its blocks needs a file of its own."""
    try:
        if draft := dspark.own_draft(model):
            dspark.build_draft(draft, model, graph)
            apart = output.with_name(f"dspark-{output.name}")
            logging.getLogger("runtime").warning("note: the DSpark head goes to %s, for -md", apart)
            return [(model, output), (draft, apart)]
        if not build_head(model, graph):
            return [(model, output)]
    except ModelError as problem:
        logging.getLogger("runtime").warning("note: leaving out the MTP head: %s", problem)
        return [(model, output)]
    if all(name.startswith("blk.") for name in model.head()):
        return [(with_head_stored(model), output)]
    ends = {name: w for name, w in model.tensors.items() if not name.startswith("blk.")}
    apart = output.with_name(f"mtp-{output.name}")
    logging.getLogger("runtime").warning("note: the MTP head goes to %s, for -md", apart)
    return [(model, output), (with_head_stored(replace(model, tensors=ends)), apart)]

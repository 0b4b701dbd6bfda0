"""What an MTP head adds to a model on the GPU."""

from dataclasses import replace

from runtime._native import PAGE_TOKENS
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pools import check_head_windows, shared_pools
from runtime.backends.cpu.plan import available_text, size_text
from runtime.backends.gpu.plan import Card, HybridPlan
from runtime.backends.gpu.spec import Stack
from runtime.backends.gpu.stages import StagedPlan
from runtime.errors import ModelError
from runtime.graph import Graph
from runtime.graph.backend import Pool
from runtime.graph.passes.seeds import SEED

_CHUNK = 512  # a longer step of the model is cached in pieces
_SCRATCH = 32 << 20  # the head attends for a few rows only, and unpacks no large matrix
_AMPLE = 1 << 50  # the head has no choices to make: the model is planned around it


class GpuHeadPlan(HybridPlan):
    """It lies on the model's last card, and borrows the matrices that both read there.

    Its experts are on the card if all the model's are, and otherwise on the host.
    """

    def __init__(
        self, graph: Graph, options: BackendOptions, model: HybridPlan | StagedPlan
    ) -> None:
        self.model = model
        self._stages = stages = model.stages if isinstance(model, StagedPlan) else [model]
        self._pools = list(shared_pools(stage.pools for stage in stages))
        options = replace(
            options,
            gpu_memory=None,
            context=self._pools[0].pages * PAGE_TOKENS,
            chunk=min(_CHUNK, *(stage.chunk for stage in stages)),
            machine=model.machine if isinstance(model, StagedPlan) else model.host.machine,
        )
        card, share = Card(stages[-1].card.name, _AMPLE, 0), all(s.is_whole for s in stages)
        super().__init__(graph, card, options, resident_share=share)
        check_head_windows(self._token_bytes, self._pools)
        self.borrowed = set(self.spec.every(Stack)) & set(stages[-1].spec.every(Stack))
        self._weights -= sum(stack.nbytes for stack in self.borrowed)
        seeds = 4 * (self.chunk + self.logit_rows) * graph.inputs[SEED].width
        self.temporary_bytes += seeds
        self._working += seeds

    @property
    def pools(self) -> list[Pool]:
        return self._pools

    @property
    def reserve(self) -> int:
        """Bytes that a model with experts on disk must keep its slots out of."""
        return self.host_bytes * any(stage.slots for stage in self._stages)

    def check(self) -> None:
        taken = sum(stage.host_bytes for stage in self._stages if not stage.slots)
        left = max(0, self.host.machine.available_memory - taken)
        if self.host_bytes > left:
            raise ModelError(
                f"the MTP head's experts need {size_text(self.host_bytes)} of host memory, "
                f"but {available_text(left, self.host.machine)} beside the model"
            )

    def lines(self) -> list[str]:
        on_host = f", {size_text(self.host_bytes)} of experts on the host" * (not self.is_whole)
        return [f"MTP head: {self._usage_text()} more on {self.card.name}{on_host}"]

    def _leave_on_disk(self) -> bool:
        return False

    def _scratch(self, room: int, longest: int) -> int:
        return super()._scratch(_SCRATCH, self.chunk)

    def _cache_bytes(self, capacity: int) -> int:
        return PAGE_TOKENS * sum((p.pages + 1) * self._token_bytes[p.window] for p in self._pools)

    def _place_experts(self, room: int, most_share: float) -> None:
        self.resident, self.ring_slots, self.group_size = [0] * len(self.counts), 2, 1

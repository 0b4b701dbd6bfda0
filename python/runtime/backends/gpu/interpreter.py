"""Gives a spec its memory, and runs its instructions."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.backends.common.pools import pool_number, rows_per_page
from runtime.backends.common.slices import BLOCK, padded
from runtime.backends.common.store import WeightStore
from runtime.backends.gpu import instructions as do
from runtime.backends.gpu.device import Device
from runtime.backends.gpu.dispatch import sparse
from runtime.backends.gpu.dispatch.latent import attend_latent
from runtime.backends.gpu.dispatch.products import Products
from runtime.backends.gpu.experts.layers import Experts
from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.loading import Packer
from runtime.backends.gpu.lowering.lookbacks import instruction_lookbacks
from runtime.backends.gpu.memory import Arena, Cache, Packed, States
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.ports import Ports
from runtime.backends.gpu.spec import (
    CachePages,
    HeadPart,
    Instruction,
    Rows,
    Shared,
    Stack,
    StateSlots,
    Store,
    Vector,
)
from runtime.backends.gpu.torch_ops import caches
from runtime.backends.gpu.torch_ops.gates import elementwise, scale_routes
from runtime.backends.gpu.torch_ops.streams import evaluate
from runtime.graph import Batch, Weight
from runtime.graph.graph import EVERY_ROW
from runtime.progress import Progress


class Interpreter:
    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        store: WeightStore,
        progress: Progress | None,
        counts_file: Path | None,
        lent: Mapping[Stack, Packed] | None = None,
    ) -> None:
        """What is `lent` lies on the device already."""
        self._plan, self._pools, spec = plan, plan.pools, plan.spec
        size = plan.total - plan.card.overhead - plan.temporary_bytes
        self._arena = arena = Arena(torch.empty(size, dtype=torch.uint8, device=device.place))
        self._workspace = arena.take(plan.working_bytes + plan.expert_room)
        scratch, packer = arena.take(plan.scratch), Packer(plan, store, progress)
        self._products = Products(device.kernels, scratch)
        self._real: dict[Any, Any] = {Shared.SCRATCH: scratch}
        self._real |= {s: packer.upload(s, arena, (lent or {}).get(s)) for s in spec.every(Stack)}
        self._real |= {vector: self._vector(vector) for vector in spec.every(Vector)}
        self._real |= {pages: self._cache(pages) for pages in spec.every(CachePages)}
        self._real |= {slots: self._states(slots) for slots in spec.every(StateSlots)}
        self._logits = arena.take(plan.logit_rows, 1, spec.head.width, dtype=torch.float32)
        self.results = self._logits[:, 0]  # where `run_head` leaves its rows
        self._layouts: dict[int, dict[Any, Any]] = {}  # `_real`, by the rows that it has room for
        self._fixed = self._real
        self.ports = Ports(spec)
        self.lay_out(1)

        self._operations: dict[type[Instruction], Callable[..., None]] = {
            do.Embed: device.kernels.embed,
            do.ReplaceEmbedded: self.ports.replace_embedded,
            do.Combine: device.kernels.combine,
            do.Elementwise: elementwise,
            do.Activate: device.kernels.activate,
            do.Linear: self._products.linear,
            do.AdapterLinear: self._products.picked,
            do.PlaceHeads: device.kernels.place_heads,
            do.Attend: device.kernels.attend,
            do.AttendLatent: partial(attend_latent, device.kernels, self._products),
            do.LayerNorm: caches.layer_norm,
            do.Rotate: device.kernels.rotate,
            do.WriteCache: device.kernels.write_cache,
            do.Compress: device.kernels.compress,
            do.Select: partial(sparse.select, device.kernels),
            do.AttendSparsely: partial(sparse.attend_sparsely, device.kernels),
            do.DeltaNet: device.kernels.delta_net,
            do.StateSpace: device.kernels.state_space,
            do.Temperature: caches.temperature,
            do.ScaleRoutes: scale_routes,
            do.Convolve: device.kernels.convolve,
            do.Evaluate: evaluate,
            do.MixStreams: device.kernels.mix_streams,
            do.HyperWeights: device.kernels.hyper_weights,
        }
        self.experts: Experts | None = None
        if spec.experts:
            room = Arena(self._workspace[plan.working_bytes :])
            experts = Experts(plan, device, arena, room, packer, self._products, counts_file)
            self.experts = experts
            self._operations[do.Route] = experts.route
            self._operations[do.StartExperts] = experts.start
            self._operations[do.FinishExperts] = experts.finish
        self._only_for_outputs = [
            any(isinstance(leaf, Rows) and leaf.buffer.on_outputs for leaf in instruction.leaves())
            for instruction in spec.body
        ]
        self._lookbacks = instruction_lookbacks(spec, plan.graph)
        self.tiers = sorted(set(self._lookbacks) - {EVERY_ROW})
        self._pool_numbers = list(map(self._pool_of, spec.body))

    def lay_out(self, rows: int) -> None:
        """Readies the working memory and the ports for a step of so many rows."""
        spec, rows = self._plan.spec, self._plan.rows_for(rows)
        if rows not in self._layouts:
            symbols = (*spec.every(Rows), *spec.inputs.values())
            self._layouts[rows] = self._fixed | {x: self._view(x, rows) for x in symbols}
        if self._real is not self._layouts[rows]:
            self._real = self._layouts[rows]
            self.ports.lay_out(self._real)

    def expert_rows(self, batch: Batch) -> list[int]:
        """For each layer of experts."""
        starts = zip(self._plan.spec.body, self._only_for_outputs, self._lookbacks, strict=True)
        return [
            len(batch.outputs) if late else batch.rows_within(lookback)
            for instruction, late, lookback in starts
            if isinstance(instruction, do.StartExperts)
        ]

    def run_tiers(self, steps: list[Inputs], batch: Batch) -> None:
        """Gives each instruction only the batch's first sequences, those that its tier needs."""
        start = 0
        for count, run in groupby(self._lookbacks, cache(batch.sequences_within)):
            piece = range(start, start := start + len(list(run)))
            if count:
                live = (int(batch.offsets[count]), len(batch.outputs))
                self.run_body([step.first(count) for step in steps], live, piece)

    def run_body(
        self, steps: list[Inputs], live: tuple[int, int] | None, piece: range | None = None
    ) -> None:
        """With `live`, the rows and outputs before any padding, the CPU works on the way."""
        counts = (len(steps[0].tokens), len(steps[0].outputs))
        self._real[Shared.WHOLE_STEP] = steps[0]
        for index in piece or range(len(self._plan.spec.body)):
            instruction, late = self._plan.spec.body[index], self._only_for_outputs[index]
            step = steps[self._pool_numbers[index]]
            if late and not counts[1]:
                continue
            if isinstance(instruction, do.FinishExperts) and self.experts and live:
                self.experts.answer(instruction.layer, live[late])
            self._operations[type(instruction)](*self._resolve(instruction.arguments, step, counts))

    def run_head(self, first: int, count: int) -> None:
        """For at most `plan.logit_rows` rows of the result."""
        head, rows, out = self._plan.spec.head, slice(first, first + count), self._logits[:count]
        x: Tensor = self._real[head.x][rows]
        if head.weight:
            self._products.linear(x, self._real[head.weight], self._real.get(head.bias), out)
        else:
            out[:, 0] = x
        if head.update:
            reduced, up, picks = (self._real[symbol] for symbol in head.update)
            self._products.picked(reduced[rows], up, out, Store.ADD, picks[rows])
        if self._plan.spec.result_scale != 1:
            out *= self._plan.spec.result_scale
        if cap := self._plan.spec.result_cap:
            out.div_(cap).tanh_().mul_(cap)

    def packed(self, stack: Stack) -> Packed:
        packed: Packed = self._fixed[stack]
        return packed

    def state_slots(self) -> list[Tensor]:
        """Every part of the recurrent layers' states, as `[slot, byte]`."""
        layers = (states for slots, states in self._fixed.items() if isinstance(slots, StateSlots))
        parts = (part for states in layers for part in states if part.numel())
        return [part.view(len(part), -1).view(torch.uint8) for part in parts]

    def cache_pages(self, pool: int) -> list[Tensor]:
        """Every part of a pool's layers, as `[page, byte]`."""
        window, count, _ = self._pools[pool]
        planned = (pages for pages in self._fixed if isinstance(pages, CachePages))
        layers = (self._fixed[pages] for pages in planned if pages.window == window)
        parts = (part for c in layers for part in (c.values, c.scales) if part is not None)
        return [part.view(count + 1, -1).view(torch.uint8) for part in parts]

    def _pool_of(self, instruction: Instruction) -> int:
        windows = (leaf.window for leaf in instruction.leaves() if isinstance(leaf, CachePages))
        return pool_number(self._pools, max(windows, default=0))

    def _resolve(self, argument: Any, step: Inputs, counts: tuple[int, int]) -> Any:
        kind = type(argument)
        if kind is Rows:
            return self._real[argument][: counts[argument.buffer.on_outputs]]
        if kind is list or kind is HeadPart:
            items = [self._resolve(item, step, counts) for item in argument]
            return items if kind is list else HeadPart(*items)
        if argument is Shared.STEP:
            return step
        is_memory = kind in (Stack, Vector, CachePages, StateSlots, Shared)
        return self._real[argument] if is_memory else argument

    def _vector(self, vector: Vector) -> Tensor:
        source = vector.source
        values = source.floats() if isinstance(source, Weight) else source.frequencies
        return self._arena.copy_of(torch.tensor(values, dtype=torch.float32))

    def _cache(self, pages: CachePages) -> Cache:
        pool = self._pools[pool_number(self._pools, pages.window)]
        heads = ((pool.pages + 1) * rows_per_page(pages.period), pages.heads)
        layout = (pages.widths, pages.period)

        def take(*shape: int, dtype: torch.dtype) -> Tensor:
            memory = self._arena.take(*shape, dtype=dtype)
            return memory.zero_() if pool.lookback else memory  # a skipped row must be finite

        if not (self._plan.quantized_cache and pages.can_quantize):
            return Cache(take(*heads, pages.width, dtype=torch.float16), None, *layout)
        scales = take(*heads, pages.width // BLOCK, dtype=torch.float16)
        return Cache(take(*heads, pages.width, dtype=torch.int8), scales, *layout)

    def _states(self, slots: StateSlots) -> States:
        count, take = self._plan.state_count + 1, self._arena.take
        return States(*(take(count, *shape, dtype=torch.float32).zero_() for shape in slots.shapes))

    def _view(self, rows: Rows, chunk: int) -> Tensor:
        buffer = rows.buffer
        start = chunk * self._plan.buffer_offsets[buffer]
        memory = self._workspace[start : start + chunk * buffer.row_bytes]
        values, stride = memory.view(getattr(torch, buffer.element)), padded(buffer.width)
        offset = values.storage_offset() + rows.start
        if not rows.heads:
            return values.as_strided((chunk, rows.width), (stride, 1), offset)
        shape = (chunk, rows.heads, rows.width)
        return values.as_strided(shape, (stride, rows.head_stride, 1), offset)

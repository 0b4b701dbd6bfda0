"""The instructions for routed experts, which the device and the CPU run side by side.

`indices` holds the residency index of each `[row, choice]`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter, truediv
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from runtime.backends.gpu.device import Device
from runtime.backends.gpu.dispatch.products import Products
from runtime.backends.gpu.experts.balance import PROBE_ROWS
from runtime.backends.gpu.experts.guessing import ExpertGuesser
from runtime.backends.gpu.experts.host import HostExperts
from runtime.backends.gpu.experts.residency import Residency
from runtime.backends.gpu.experts.streaming import Streamer
from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.loading import Packer
from runtime.backends.gpu.memory import Arena, ExpertRows, Fetch, Lists, NormedSum, Packed
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import FEW_ROWS, Store
from runtime.backends.gpu.torch_ops.gates import (
    add_expert_bias,
    expert_scores,
    write_routes,
)

_ROUNDS = 7
_LEAST_GAIN = 1.03  # that is not taken for noise


class Experts:
    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        arena: Arena,
        room: Arena,
        packer: Packer,
        products: Products,
        counts_file: Path | None,
    ) -> None:
        """`room` is for the resident and the streamed experts. A long step borrows its start."""
        self._plan, self._device, self._products = plan, device, products
        self._kernels = device.kernels
        self.host = host = None if plan.is_whole else HostExperts(plan, device, packer)
        self.residency = Residency(plan, device, arena, room, packer, host, counts_file)
        self._streamer = host and Streamer(plan, device, room, host, self.residency)
        self._guesser = host and ExpertGuesser(plan, device, products, self.residency, host.mailbox)
        self._lengths = arena.take(max(plan.counts), dtype=torch.int32)
        self._on_device = plan.resident  # in this step, the residency indices below these
        self.streamed_share: float | None = None  # overrules the balance
        # Of every `top_k` absent experts that a lone token picks, the device reads so many from
        # host memory itself. A recording keeps the number that it was made with.
        self.fetched = 0
        self._is_alone = False
        self._streamed_rows = 0

    def calibrate(self, prefill: Callable[[int], None], decode: Callable[[int], float]) -> None:
        """Measures the link and the CPU.

        `prefill` runs up to so many rows. `decode` replays the step of a token that the number
        stands for, and gives its seconds.
        """
        if self.host and not self.host.is_in_place:
            return
        prefill(PROBE_ROWS)
        if self.host and self.host.is_pinned and self._device.has_link:
            self._choose_fetched(decode)

    @contextmanager
    def step(self, rows: int, outputs: int, by_layer: list[int]) -> Iterator[None]:
        """Surrounds a step, up to the moment when the device has finished it.

        `by_layer` has each layer's rows, if the step has more than a few.
        """
        if not (self.host and self._streamer):
            yield
            return
        lent = self._plan.lent_bytes(max(rows, outputs))
        self.residency.lend(lent)
        self._on_device, self._is_alone = self.residency.present, rows == outputs == 1
        self._streamed_rows = rows if rows > FEW_ROWS and self.host.is_in_place else 0
        if max(rows, outputs) > FEW_ROWS and self.host.is_in_place:
            fits_the_cpu = max(rows, outputs) <= self._plan.short_chunk
            share = self.streamed_share if fits_the_cpu else 1
            self._on_device = self._streamer.begin(rows, by_layer, share, lent)
        with self.host.step():
            yield
        self.residency.note_rows(rows)

    def answer_all(self, live: tuple[int, int]) -> None:
        """The CPU's part of a replayed step of so many rows and outputs."""
        if not self.host:
            return
        layers, first = enumerate(self._plan.spec.experts_on_outputs), 0
        for rows, run in groupby(live[late] * self._needs_cpu(layer) for layer, late in layers):
            stop = first + len(list(run))
            if rows:
                self.host.answer(first, stop, rows)
            first = stop

    def route(
        self,
        layer: int,
        step: Inputs,
        logits: Tensor,
        bias: Tensor | None,
        routes: Tensor,
        indices: Tensor,
        given: Tensor | None,
    ) -> None:
        rule = self._plan.spec.experts[layer].route
        tables = (self.residency.indices[layer], self.residency.picks[layer])
        if given is None:
            self._kernels.route(logits, rule, bias, *tables, step.live, routes, indices)
        else:
            scores = expert_scores(logits, rule)
            write_routes(scores, given.long(), rule, *tables, step.live, routes, indices)

    def start(
        self,
        layer: int,
        x: Tensor,
        routes: Tensor,
        indices: Tensor,
        lists: Tensor,
        hidden: Tensor,
        products: Tensor,
        apart: list[Any] | None,
        next_router: list[Any] | None,
    ) -> None:
        """`apart` is room for the up products, and the two biases, if a kernel cannot gate."""
        on_device, resident = self._on_device[layer], self.residency.present[layer]
        top_k, fetch = indices.shape[1], None
        if self.host and self._needs_cpu(layer):
            if self._is_alone and self.fetched:
                fetch = Fetch(self.fetched, lists[:, :top_k])
            self._kernels.post(x, routes, indices, on_device, self.host.mailbox, layer + 1, fetch)
            if next_router and self._guesser and self.host.is_in_place:
                self._guesser.guess(layer + 1, next_router)
        if not (on_device or fetch):
            return
        x = x[:, None].expand(-1, top_k, -1)
        # Once experts are picked about once each, it is cheaper to read each for all its rows.
        count, listed = self._plan.counts[layer], None
        if len(x) > FEW_ROWS or (indices.numel() >= count and not fetch):
            self._kernels.list_choices(indices, lists[:, :on_device], self._lengths)
            listed = Lists(lists, self._lengths, -(-indices.numel() // count))

        def run(shard: int, weights: list[Packed], span: range, picks: Tensor = indices) -> None:
            multiply = partial(self._products.picked, picks=picks)
            if listed:
                multiply = partial(self._products.listed, lists=listed.part(span.start, span.stop))
            gate, up, down = weights[0], *weights[-2:]
            inner = hidden[:, :, : gate.rows]
            if apart:
                multiply(x, gate, inner, Store.SET)
                ups = inner if gate is up else apart[0][:, :, : up.rows]
                if gate is not up:
                    multiply(x, up, ups, Store.SET)
                first = self._plan.slices[layer][shard][0].rows.start
                biases = (apart[2 if gate is up else 1], apart[2])
                own = (None if bias is None else bias[:, first:] for bias in biases)
                glu = self._plan.spec.experts[layer].glu
                self._kernels.activate(
                    inner, ups, glu, inner, ExpertRows(routes, picks, span, *own)
                )
            else:
                multiply(x, up, inner, Store.SET, gate=gate)
            multiply(inner, down, products, Store.ADD if shard else Store.SET)

        for shard, weights in enumerate(self.residency.weights[layer] if resident else []):
            run(shard, weights, range(resident))
        if self._streamer and on_device > resident:
            for group, weights in self._streamer.arrivals(layer):
                run(group.shard, weights, group.indices)
        if fetch and self.host and self._streamer:
            for shard, sources in enumerate(self.host.weights[layer]):
                weights = self._streamer.places(layer, shard, fetch.share)
                targets = [weight.data for weight in weights]
                self._kernels.fetch_experts(sources, routes, fetch.places, targets)
                run(shard, weights, range(fetch.share), fetch.places)

    def answer(self, layer: int, rows: int) -> None:
        """The CPU's part of one layer."""
        if not (self.host and (streamer := self._streamer) and self._needs_cpu(layer)):
            return
        if not self._streamed_rows:
            self.host.answer(layer, layer + 1, rows)
            return
        nbytes = (self._plan.counts[layer] - self._on_device[layer]) * self._plan.expert_bytes[
            layer
        ]
        is_typical = rows == self._streamed_rows

        def note(busy: float) -> None:
            if is_typical:
                streamer.note_answer(layer, nbytes, busy)

        self.host.answer_aside(layer, rows, note)

    def finish(
        self,
        layer: int,
        routes: Tensor,
        indices: Tensor,
        products: Tensor,
        bias: Tensor | None,
        out: Tensor,
        then: list[Any] | None,
    ) -> None:
        mailbox = self.host.mailbox if self.host and self._needs_cpu(layer) else None
        on_device = self._on_device[layer]
        add_expert_bias(products, bias if on_device or self.fetched else None, routes)
        given = (products, routes, indices, on_device, mailbox, layer + 1, out)
        self._kernels.collect(*given, NormedSum(*then) if then else None)

    def _choose_fetched(self, decode: Callable[[int], float]) -> None:
        """The link adds to the CPU's reading, unless the host's memory is already the limit."""
        assert self.host
        assert self._streamer
        top_k = min(op.route.top_k for op in self._plan.spec.experts)
        self.fetched, busy = 0, []
        for token in range(_ROUNDS):
            decode(token)
            busy.append(self.host.take_busy_seconds())
        cpu, link = median(busy), self._plan.host_bytes_per_token / self._streamer.link_rate
        even = top_k * cpu / (cpu + link)  # at which both would finish together
        counts = {0, math.floor(even), math.ceil(even), math.ceil(even) - 2}
        seconds = {n: list[float]() for n in counts if 0 <= n <= self._plan.group_size}
        # In turns and on the same token: a shared host drifts, and tokens miss unequal numbers.
        for token in range(_ROUNDS):
            for self.fetched, times in seconds.items():
                times.append(decode(token))
        gains = {n: median(map(truediv, seconds[0], times)) for n, times in seconds.items()}
        self.fetched = max((gains | {0: _LEAST_GAIN}).items(), key=itemgetter(1))[0]

    def _needs_cpu(self, layer: int) -> bool:
        return self._on_device[layer] < self._plan.counts[layer]

"""The experts in host memory, and the queue through which the device has the CPU run them."""

import mmap
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime import _native
from runtime._native import Encoding, RowSet
from runtime.backends.common.experts import expert_extras
from runtime.backends.common.hardware import start_pool
from runtime.backends.common.late.supply import LateExperts
from runtime.backends.common.slices import Slice
from runtime.backends.common.tuning import tune
from runtime.backends.gpu.device import Copies, Device
from runtime.backends.gpu.loading import Packer, bytes_of
from runtime.backends.gpu.memory import Mailbox
from runtime.backends.gpu.plan import HybridPlan
from runtime.graph.passes.tensor_parallel import experts_part
from runtime.machine import Machine, Team

_PATIENCE = 0.25  # seconds between checks that the device is still at work
_EVERY_TICKET = 2**31 - 1
_MIN_SPARING_TEAM = 4  # workers


class HostExperts:
    """The device may read the experts only once `is_in_place`. Until then the CPU runs them all.

    With some on disk that never comes, and the device keeps the residents that it starts with.
    """

    def __init__(self, plan: HybridPlan, device: Device, packer: Packer) -> None:
        self._device, self._plan, self._packer, store = device, plan, packer, packer.store
        self.late: LateExperts | None = None
        if plan.experts_late or plan.slots:
            self.late = LateExperts(store, plan.graph, plan.expert_layers, plan.slots)
        ops, kernels = plan.spec.experts, plan.host.kernels
        width, top_k = max(op.width for op in ops), max(op.route.top_k for op in ops)
        posted, answered = (device.shared(n, dtype=torch.int32) for n in (plan.short_chunk, 1))
        inputs, choices, results = (
            device.shared(plan.short_chunk * n, dtype=torch.float32)
            for n in (width, 2 * top_k, width)
        )
        guesses = device.shared(len(ops), _native.MAX_GUESSES, dtype=torch.int32)
        self.mailbox = Mailbox(posted, answered, inputs, choices, results, guesses)
        self._posted, self._answered, *arrays = (tensor.numpy() for tensor in self.mailbox)
        self._guesses = guesses.numpy()

        @cache  # layers run in turn, so they share their rows
        def activations(
            role: tuple[str, int], team: int, capacity: int, width: int, *encodings: Encoding
        ) -> _native.Activations:
            if not encodings or Encoding.Q8_ROW in encodings:
                encodings += (Encoding.F32,)
            arena, wanted = packer.store.arenas[team], sorted(set(encodings))
            return _native.Activations(kernels, arena, capacity, width, RowSet.OUTPUTS, wanted)

        def shard(number: int, index: int, parts: tuple[Slice, ...]) -> _native.ExpertShard:
            layer, matrices = ops[number], list(map(store.matrix, parts))
            gate, up, down = (kernels.input_of(part.format) for part in (parts[0], *parts[-2:]))
            top_k, extras = layer.route.top_k, expert_extras(experts_part(layer, parts[0].rows))
            team, (_, inner, width, _) = parts[0].team, parts[0].shape
            encodings = (gate, up, Encoding.F32) if plan.slots else (gate, up)
            x = activations(("input", index), team, plan.short_chunk, width, *encodings)
            routes = activations(("routes", index), team, plan.short_chunk, 2 * top_k)
            hidden = activations(("hidden", index), team, plan.short_chunk * top_k, inner, down)
            output = activations(("output", index), team, plan.short_chunk, width)
            op = _native.Experts(
                x, routes, matrices[0], matrices[-2], matrices[-1], hidden, output, extras
            )
            on_outputs = plan.spec.experts_on_outputs[number]
            late = self.late.wrap(op, parts, number, on_outputs, routes, x) if self.late else None
            return _native.ExpertShard(team, op, late)

        tune(store.pool, plan.host.teams, plan.host_bytes)
        layers = []
        for number, shards in enumerate(plan.slices):
            if not self.late:
                packer.keep([part for parts in shards for part in parts])
            layers.append([shard(number, index, parts) for index, parts in enumerate(shards)])
        self.weights: list[list[list[Tensor]]] = []  # [layer][shard][gate, up, down]
        self.is_in_place = self.is_pinned = False
        if not self.late:
            self.settle()
        for arena in packer.store.arenas:  # so that a later stage pins no page of this one's
            _native.Activations(kernels, arena, 1, mmap.PAGESIZE, RowSet.OUTPUTS, [Encoding.F32])

        def queue(pool: _native.Pool) -> _native.ExpertQueue:
            flags = (self._posted, self._answered)
            return _native.ExpertQueue(pool, store.arenas, layers, *flags, *arrays)

        self._queue, fewer = queue(store.pool), _leaving_a_cpu(plan.host.machine, plan.host.teams)
        self._side_queue = queue(start_pool(plan.host.machine, fewer)) if fewer else self._queue
        self._thread = ThreadPoolExecutor(1, "runtime-experts")
        self._answers: list[Future[None]] = []  # of this step, on that thread

    @property
    def is_loading(self) -> bool:
        """Whether `settle` is yet to come."""
        return not (self.is_in_place or self._plan.slots)

    def settle(self) -> None:
        """Between steps, once all are loaded, lets the device read them."""
        self.weights = [
            [[bytes_of(self._packer.store.matrix(part)) for part in shard] for shard in layer]
            for layer in self._plan.slices
        ]
        self.is_pinned = self._device.pin(x for layer in self.weights for y in layer for x in y)
        self.is_in_place = True

    def hand_over(self, layer: int, experts: NDArray[np.intp], targets: list[list[Tensor]]) -> None:
        """Reads experts into each shard's places on the device, past the host's slots, for good."""
        assert self.late
        self.late.leave_out(self._plan.slices[layer][0], experts)
        for parts, places in zip(self._plan.slices[layer], targets, strict=True):
            for part, place in zip(parts, places, strict=True):
                for at, expert in enumerate(experts.tolist()):
                    alone = replace(part, matrices=part.matrices[expert : expert + 1])
                    place[at].copy_(bytes_of(self._packer.store.packed_once(alone))[0])
        if progress := self._packer.progress:
            progress("Loading the GPU's experts", layer + 1, len(self._plan.slices))

    def copies(
        self, layer: int, shard: int, experts: NDArray[np.intp], targets: list[Tensor]
    ) -> Copies:
        """That fill a gate, up and down with these experts. Consecutive ones are one copy."""
        edges = [0, *(np.flatnonzero(np.diff(experts) != 1) + 1).tolist(), len(experts)]
        runs = [(a, int(experts[a]), b - a) for a, b in pairwise(edges) if b > a]
        return [
            (target[at : at + count], source[first : first + count])
            for target, source in zip(targets, self.weights[layer][shard], strict=True)
            for at, first, count in runs
        ]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Tickets start again. A step that fails leaves no kernel waiting for one."""
        self._posted[:] = self._answered[:] = self._guesses[:] = 0
        try:
            yield
        except BaseException:
            self._release()
            raise
        if answers := self._answers:
            self._release()
            for answer in answers:
                answer.result()

    def answer(self, first: int, stop: int, rows: int) -> None:
        """Runs these layers as the device posts them."""
        self._serve(self._queue, first, stop, rows)

    def answer_aside(self, layer: int, rows: int, then: Callable[[float], None]) -> None:
        """Queues a layer for another thread, which gives `then` its seconds of arithmetic.

        Returns when the layer before it is done, so the caller launches a layer ahead of the CPU.
        """
        before = self._answers[-1:]

        def work() -> None:
            try:
                for answer in before:
                    answer.result()
                self._side_queue.take_busy_seconds()
                self._serve(self._side_queue, layer, layer + 1, rows)
                then(self._side_queue.take_busy_seconds())
            except BaseException:
                self._answered[:] = _EVERY_TICKET  # the caller may be waiting for the device
                raise

        self._answers.append(self._thread.submit(work))
        for answer in before:
            answer.result()

    def take_busy_seconds(self) -> float:
        """Of `answer`."""
        return self._queue.take_busy_seconds()

    def _release(self) -> None:
        try:
            wait(self._answers)
        finally:
            self._answers, self._answered[:] = [], _EVERY_TICKET
            self._device.synchronize()

    def _serve(self, queue: _native.ExpertQueue, first: int, stop: int, rows: int) -> None:
        was_idle = False
        while (first := queue.serve(first, stop, rows, _PATIENCE)) < stop:
            if was_idle:
                self._device.synchronize()  # raises the device's own error, if it has one
                raise RuntimeError(f"the device stopped before layer {first} of the experts")
            was_idle = self._device.is_idle()


def _leaving_a_cpu(machine: Machine, teams: list[Team]) -> list[Team] | None:
    """If the teams take every CPU. A worker that shared one with Python would hold up its team."""
    cpus = sum(len(core) for node in machine.nodes for core in node.cores)
    *others, last = teams
    if sum(len(team.workers) for team in teams) < cpus or len(last.workers) < _MIN_SPARING_TEAM:
        return None
    return [*others, replace(last, workers=last.workers[:-1])]

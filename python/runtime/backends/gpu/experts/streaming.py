"""Copies absent experts to the device ahead of their layer, through a ring of slots."""

import math
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.gpu.device import Device, Upload, copy_all
from runtime.backends.gpu.experts.balance import Balance
from runtime.backends.gpu.experts.host import HostExperts
from runtime.backends.gpu.experts.residency import Residency
from runtime.backends.gpu.memory import Arena, Packed
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import FEW_ROWS

_SHORTEST_COPY = 4 << 20  # bytes; shorter ones leave gaps on the link, and a kernel does better


class Group(NamedTuple):
    """One shard of the experts at some consecutive residency indices."""

    layer: int
    shard: int
    indices: range


class Streamer:
    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        room: Arena,
        host: HostExperts,
        residency: Residency,
    ) -> None:
        self._plan, self._device, self._host, self._residency = plan, device, host, residency
        self._start = room.used
        self._slots = [room.take(plan.slot_bytes) for _ in range(plan.ring_slots)]
        self._balance = Balance()
        self._waiting: Iterator[Group] = iter(())
        self._coming: deque[tuple[Group, int, list[Packed], Upload]] = deque()
        self._awaited: deque[tuple[int, int, Upload]] = deque()  # by kernels; layer and bytes
        self._paused_at: float | None = None  # when the CPU last answered
        self._was_late = False  # whether that layer's copies were still under way then

    def begin(self, rows: int, by_layer: list[int], share: float | None, lent: int) -> list[int]:
        """Starts on this share of each layer's absent experts, or else on a balanced one.

        Returns the residency indices below which each layer will be on the device. An entry is
        final before its layer starts. The first `lent` bytes of the room are not to be used.
        """
        on_device = self._residency.present
        self._coming.clear()
        self._awaited.clear()
        self._paused_at, self._was_late = None, False
        self._balance.begin(rows)
        self._residency.rank(by_use=share != 1)
        self._waiting = self._groups(on_device, by_layer, share)
        first_slot = max(0, -((self._start - lent) // self._plan.slot_bytes))
        for slot in range(first_slot, len(self._slots)):
            self._fill(slot, None)
        return on_device

    def arrivals(self, layer: int) -> Iterator[tuple[Group, list[Packed]]]:
        """Each group is there for the kernels launched before the next is asked for."""
        while self._coming and self._coming[0][0].layer == layer:
            group, slot, weights, upload = self._coming.popleft()
            self._device.wait_for(upload)
            self._awaited.append((layer, sum(weight.data.numel() for weight in weights), upload))
            yield group, weights
            self._fill(slot, self._device.mark())

    def note_answer(self, layer: int, nbytes: int, busy: float) -> None:
        """Called by the thread that has just run so many bytes of experts, for `busy` seconds."""
        now, awaited = time.perf_counter(), self._awaited
        self._balance.note_answer(nbytes, busy)
        if self._paused_at:
            self._balance.note_pause(None if self._was_late else now - busy - self._paused_at)
        while awaited and (seconds := awaited[0][2].seconds()) is not None:
            self._balance.note_copy(awaited.popleft()[1], seconds)
        self._paused_at, self._was_late = now, bool(awaited) and awaited[0][0] <= layer

    @property
    def link_rate(self) -> float:
        """Bytes a second, as lately measured."""
        return self._balance.link_rate

    def places(self, layer: int, shard: int, count: int, slot: int = 0) -> list[Packed]:
        """For so many experts' gate, up and down. Between long steps, anyone may use them."""
        room, likes = Arena(self._slots[slot]), self._residency.weights[layer][shard]
        return [like.holding(room.take(count, like.data.shape[1])) for like in likes]

    def _groups(
        self, on_device: list[int], by_layer: list[int], share: float | None
    ) -> Iterator[Group]:
        """A layer's share is fixed only when its first group is wanted, on the latest times."""
        plan = self._plan
        for layer, rows in enumerate(by_layer):
            present = on_device[layer]
            absent = plan.counts[layer] - present
            if not absent or rows <= FEW_ROWS:
                continue
            nbytes = absent * plan.expert_bytes[layer]
            part = self._balance.share(nbytes) if share is None else share
            on_device[layer] = stop = present + math.ceil(part * absent)
            for shard in range(len(plan.slices[layer])):
                for first in range(present, stop, plan.group_size):
                    yield Group(layer, shard, range(first, min(stop, first + plan.group_size)))

    def _fill(self, slot: int, free: Any) -> None:
        if not (group := next(self._waiting, None)):
            return
        layer, shard, indices = group
        experts = self._residency.order[layer][indices.start : indices.stop]
        weights = self.places(layer, shard, len(experts), slot)
        targets, sources = [weight.data for weight in weights], self._host.weights[layer][shard]
        runs = 1 + np.count_nonzero(np.diff(experts) != 1)
        if self._host.is_pinned and runs > 1 and targets[0].numel() < runs * _SHORTEST_COPY:
            numbers = self._residency.experts[layer, indices.start : indices.stop]
            work = partial(self._device.kernels.gather_experts, sources, numbers, targets)
        else:
            work = partial(copy_all, self._host.copies(layer, shard, experts, targets))
        self._coming.append((group, slot, weights, self._device.upload(work, free)))

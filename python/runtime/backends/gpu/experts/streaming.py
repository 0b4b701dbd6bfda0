"""Copies absent experts to the device ahead of their layer, through a ring of slots."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.gpu.device import Copies, Device
from runtime.backends.gpu.experts.host import HostExperts
from runtime.backends.gpu.experts.residency import Residency
from runtime.backends.gpu.memory import Arena, Packed
from runtime.backends.gpu.plan import HybridPlan

_PROBE_BYTES = 256 << 20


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
        arena: Arena,
        host: HostExperts,
        residency: Residency,
    ) -> None:
        self._plan, self._device, self._host, self._residency = plan, device, host, residency
        self._slots = [arena.take(plan.slot_bytes) for _ in range(plan.ring_slots)]
        self._waiting: deque[Group] = deque()
        self._coming: deque[tuple[Group, int, list[Packed], Any]] = deque()

    def begin(self, on_device: list[int]) -> None:
        """Starts on the absent experts of each layer whose indices are below its entry."""
        size = self._plan.group_size
        self._coming.clear()
        self._waiting = deque(
            Group(layer, shard, range(first, min(stop, first + size)))
            for layer, stop in enumerate(on_device)
            for shard in range(len(self._plan.slices[layer]))
            for first in range(self._plan.resident[layer], stop, size)
        )
        for slot in range(len(self._slots)):
            self._fill(slot, None)

    def arrivals(self, layer: int) -> Iterator[tuple[Group, list[Packed]]]:
        """Each group is there for the kernels launched before the next is asked for."""
        while self._coming and self._coming[0][0].layer == layer:
            group, slot, weights, arrived = self._coming.popleft()
            self._device.wait_for(arrived)
            yield group, weights
            self._fill(slot, self._device.mark())

    def measure_rate(self) -> float:
        """Bytes a second."""
        source = self._host.weights[0][0][0].view(-1)[: self._plan.slot_bytes]
        copies = [(self._slots[0][: len(source)], source)] * min(8, -(-_PROBE_BYTES // len(source)))
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            self._device.upload(copies, None)
            self._device.synchronize()
            seconds.append(time.perf_counter() - start)
        return len(copies) * len(source) / min(seconds)

    def _fill(self, slot: int, free: Any) -> None:
        if not self._waiting:
            return
        group = layer, shard, indices = self._waiting.popleft()
        experts = self._residency.order[layer][indices.start : indices.stop]
        # Experts with consecutive numbers are one copy.
        edges = [0, *(np.flatnonzero(np.diff(experts) != 1) + 1).tolist(), len(experts)]
        runs = [(a, int(experts[a]), b - a) for a, b in pairwise(edges)]
        room, weights = Arena(self._slots[slot]), []
        copies: Copies = []
        sources = self._host.weights[layer][shard]
        for like, source in zip(self._residency.weights[layer][shard], sources, strict=True):
            target = room.take(len(experts), source.shape[1])
            weights.append(like.holding(target))
            copies += [(target[at : at + n], source[first : first + n]) for at, first, n in runs]
        self._coming.append((group, slot, weights, self._device.upload(copies, free)))

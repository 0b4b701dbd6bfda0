"""The experts' places on the device, and the copies that change who has them.

Each layer gives its experts a residency index. One below the layer's number of residents is a
place on the device; the absent experts follow, and the first of them are the ones that a long step
streams.
"""

import time
from bisect import bisect_left
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from runtime.backends.gpu.device import Copies, Device, copy_all
from runtime.backends.gpu.experts.host import HostExperts
from runtime.backends.gpu.experts.policy import Policy, read_counts, write_counts
from runtime.backends.gpu.loading import Packer
from runtime.backends.gpu.memory import Arena, Packed
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import NOWHERE, Stack

_MAX_BYTES_MOVED = 512 << 20  # in one review
_SECONDS_BETWEEN_SAVES = 300


class Residency:
    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        arena: Arena,
        room: Arena,
        packer: Packer,
        host: HostExperts | None,
        file: Path | None,
    ) -> None:
        """The places are taken from `room`, and `file` keeps the counts between runs."""
        self._plan, self._device, self._host, self._policy = plan, device, host, Policy()
        self._keeps_counts = host is not None and not plan.slots
        self._file, self._saved_at = file if self._keeps_counts else None, time.monotonic()
        shape = (len(plan.counts), -(-max(plan.counts) // 4) * 4)  # rows aligned to 16 bytes
        self.indices = arena.take(*shape, dtype=torch.int32)
        self.experts = arena.take(*shape, dtype=torch.int32)  # `order`, as of the last `rank`
        self.picks = arena.take(*shape, dtype=torch.int32).zero_()  # since the last review
        self._indices = np.full(shape, NOWHERE, np.int32)
        self._rows: int | None = None  # since the last review; None until the model is in use
        planes = (len(self._policy.half_lives), *shape)
        self._counts = read_counts(self._file, planes) if self._file else np.zeros(planes)
        self._is_saved = True
        self._ranked_by_use: bool | None = None  # None once the counts have changed

        self.order = []  # the expert at each index
        layers = zip(self._policy.scores(self._counts), plan.counts, plan.resident, strict=True)
        for scores, count, resident in layers:
            self.order.append(order := (-scores[:count]).argsort(kind="stable"))
            order[:resident].sort()

        self.weights: list[list[list[Packed]]] = []  # [layer][shard][gate, up, down]
        self._starts = []  # of each layer in `room`
        for shards, count in zip(plan.slices, plan.resident, strict=True):
            self._starts.append(room.used)
            self.weights.append(
                [
                    [
                        arena.packed(part, count, room)
                        if host
                        else packer.upload(Stack((part.weight,)), arena)
                        for part in shard
                    ]
                    for shard in shards
                ]
            )
        self._lent_layers = len(plan.counts) if host else 0
        self._write_indices(range(len(plan.counts)))
        if host and plan.slots:
            self._lent_layers = 0
            for layer, count in enumerate(plan.resident):
                places = [[weight.data for weight in shard] for shard in self.weights[layer]]
                host.hand_over(layer, self.order[layer][:count], places)
        self.lend(0)

    @property
    def present(self) -> list[int]:
        """The experts that each layer has on the device now."""
        return [0] * self._lent_layers + self._plan.resident[self._lent_layers :]

    def lend(self, nbytes: int) -> None:
        """Gives up the layers that lie in the first bytes of the room, and takes back the rest."""
        if self._host and self._host.is_loading:
            return
        layers = bisect_left(self._starts, nbytes)
        if returning := range(layers, self._lent_layers):
            residents = ((layer, range(self._plan.resident[layer])) for layer in returning)
            self._upload([copy for places in residents for copy in self._copies(*places)])
        self._lent_layers = layers

    def rank(self, *, by_use: bool) -> None:
        """Orders the absent experts by their numbers, or else with the most picked first.

        An expert costs the link the same whatever its rows, and the CPU more for each row.
        """
        if by_use == self._ranked_by_use:
            return
        keys = -self._counts[-1] * by_use  # of the longest half-life
        table = np.zeros_like(self._indices)
        for layer, (order, resident) in enumerate(
            zip(self.order, self._plan.resident, strict=True)
        ):
            absent = order[resident:]
            absent[:] = absent[np.lexsort((absent, keys[layer, absent]))]
            table[layer, : len(order)] = order
        self.experts.copy_(torch.from_numpy(table))
        self._write_indices(range(len(self.order)))
        self._ranked_by_use = by_use

    def start_counting(self) -> None:
        self.picks.zero_()
        self._rows = 0

    def note_rows(self, rows: int) -> None:
        """Called between steps."""
        if self._rows is None or not self._keeps_counts:
            return
        self._rows += rows
        if self._rows >= self._policy.interval:
            self._counts = self._policy.faded(self._counts, self.picks.cpu().numpy(), self._rows)
            self._is_saved, self._ranked_by_use = False, None
            self.start_counting()
            if any(self._plan.resident):
                self._review()
            if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
                self.save()

    def save(self) -> None:
        if self._file and not self._is_saved and not write_counts(self._file, self._counts):
            self._file = None
        self._is_saved, self._saved_at = True, time.monotonic()

    def _review(self) -> None:
        is_resident = self._indices < np.array(self._plan.resident)[:, None]
        copies: Copies = []
        moved, changed = 0, set()
        for layer, leaving, coming in self._policy.swaps(self._counts, is_resident):
            if moved >= _MAX_BYTES_MOVED:
                break
            place, absent = self._indices[layer, [leaving, coming]].tolist()
            self.order[layer][[place, absent]] = coming, leaving
            changed.add(layer)
            if layer >= self._lent_layers:
                moved += self._plan.expert_bytes[layer]
                copies += self._copies(layer, range(place, place + 1))
        if changed:
            self._upload(copies)
            self._write_indices(changed)

    def _copies(self, layer: int, places: range) -> Copies:
        assert self._host
        experts, copies = self.order[layer][places.start : places.stop], []
        for shard, weights in enumerate(self.weights[layer]):
            targets = [weight.data[places.start : places.stop] for weight in weights]
            copies += self._host.copies(layer, shard, experts, targets)
        return copies

    def _upload(self, copies: Copies) -> None:
        self._device.upload(partial(copy_all, copies), self._device.mark())
        self._device.synchronize()

    def _write_indices(self, layers: Iterable[int]) -> None:
        for layer in layers:
            order = self.order[layer]
            self._indices[layer, order] = np.arange(len(order))
        self.indices.copy_(torch.from_numpy(self._indices))

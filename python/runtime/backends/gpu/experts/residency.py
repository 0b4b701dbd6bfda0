"""Which experts live on the device: those that the routers have lately picked most.

Each layer gives its experts a residency index. One below the layer's number of residents is a
place on the device; the absent experts follow in the order of their numbers, and the first of them
are the ones that a long step streams.
"""

import numpy as np
import torch

from runtime.backends.gpu.device import Copies, Device
from runtime.backends.gpu.experts.host import HostExperts
from runtime.backends.gpu.loading import Packer
from runtime.backends.gpu.memory import Arena
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import Stack

_ROWS_BETWEEN_REVIEWS = 256
_MEMORY = 0.9  # the weight of earlier picks at each review
_MAX_BYTES_MOVED = 512 << 20  # in one review
# A newcomer needs this many times the picks of the expert it replaces, and a few more.
_LEAD_FACTOR, _LEAD_PICKS = 1.25, 8


class Residency:
    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        arena: Arena,
        packer: Packer,
        host: HostExperts | None,
    ) -> None:
        self._plan, self._device, self._host = plan, device, host
        shape = (len(plan.counts), -(-max(plan.counts) // 4) * 4)  # rows aligned to 16 bytes
        self.indices = arena.take(*shape, dtype=torch.int32)
        self.picks = arena.take(*shape, dtype=torch.int32).zero_()  # since the last review
        self.order = [np.arange(count) for count in plan.counts]  # the expert at each index
        self._history = np.zeros(shape)
        self._rows = 0
        # [layer][shard][gate, up, down]
        self.weights = [
            [
                [
                    arena.packed(part, count)
                    if host
                    else packer.upload(Stack((part.weight,)), arena)
                    for part in shard
                ]
                for shard in shards
            ]
            for shards, count in zip(plan.slices, plan.resident, strict=True)
        ]
        residents = enumerate(plan.resident if host else [])
        self._move([copy for layer, n in residents for copy in self._copies(layer, 0, 0, n)])

    def note_rows(self, rows: int) -> None:
        """Called between steps."""
        self._rows += rows
        if self._host and self._rows >= _ROWS_BETWEEN_REVIEWS and any(self._plan.resident):
            self._history = _MEMORY * self._history + self.picks.cpu().numpy()
            self.forget_picks()
            self._review()

    def forget_picks(self) -> None:
        self.picks.zero_()
        self._rows = 0

    def _review(self) -> None:
        swaps = []
        for layer, order in enumerate(self.order):
            picks, resident = self._history[layer, order], self._plan.resident[layer]
            coldest = np.argsort(picks[:resident])
            hottest = resident + np.argsort(-picks[resident:])
            for place, absent in zip(coldest, hottest, strict=False):
                if picks[absent] < _LEAD_FACTOR * picks[place] + _LEAD_PICKS:
                    break
                swaps.append((picks[absent] - picks[place], layer, int(place), int(absent)))

        copies: Copies = []
        moved = 0
        for _, layer, place, absent in sorted(swaps, reverse=True):
            if moved >= _MAX_BYTES_MOVED:
                break
            moved += self._plan.expert_bytes[layer]
            order = self.order[layer]
            order[[place, absent]] = order[[absent, place]]
            copies += self._copies(layer, place, int(order[place]), 1)
        if copies:
            self._move(copies)

    def _copies(self, layer: int, place: int, expert: int, count: int) -> Copies:
        assert self._host
        return [
            (target.data[place : place + count], source[expert : expert + count])
            for shard in zip(self.weights[layer], self._host.weights[layer], strict=True)
            for target, source in zip(*shard, strict=True)
        ]

    def _move(self, copies: Copies) -> None:
        self._device.upload(copies, self._device.mark())
        indices = np.zeros(self.indices.shape, np.int32)
        for layer, order in enumerate(self.order):
            order[self._plan.resident[layer] :].sort()
            indices[layer, order] = np.arange(len(order))
        self.indices.copy_(torch.from_numpy(indices))
        self._device.synchronize()

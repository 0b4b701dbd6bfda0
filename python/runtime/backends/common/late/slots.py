"""Which expert has which slot, and whose is taken next."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runtime.backends.common.late.room import SlotClass, Stacks, expert_count, slot_layout
from runtime.backends.common.store import WeightStore

Numbers = NDArray[np.intp]

_HALF_LIFE = 64  # tokens, after which a pick counts half
_MAX_ROWS = 32  # a longer step counts as so many tokens, or a prompt would erase all history
_FAR = 1e4  # more than any score


class SlotTable:
    """Experts are numbered through all layers. The one picked least of late leaves first.

    A step that picks most experts of each layer is a scan. It takes slots from the layers that it
    has passed, and else from the last ones, so it never drops what it is about to read.
    """

    def __init__(
        self, store: WeightStore, layers: Sequence[Stacks], classes: Sequence[SlotClass]
    ) -> None:
        counts = list(map(expert_count, layers))
        self._nobody = total = sum(counts)  # who owns the free slots
        self._scores = np.append(np.zeros(total), -np.inf)
        self._layer_of = np.repeat(np.arange(len(layers) + 1), [*counts, 1])
        self._slot_of = np.zeros(total, np.intp)
        owners: dict[Stacks, Numbers] = {}
        for each in classes:
            sizes = enumerate(each.sizes)
            memory = {team: store.slots(team, each.count, size) for team, size in sizes if size}
            owners |= dict.fromkeys(each.layers, np.full(each.count, total, np.intp))
            for layer in each.layers:
                for part, offset in zip(layer, slot_layout(layer, len(each.sizes))[0], strict=True):
                    store.share_slots(part, memory[part.team], offset)
        self._owners = [owners[layer] for layer in layers]  # of each slot of the layer's class

    def note_picks(self, first: int, picks: Numbers, rows: int) -> None:
        """`picks` has a count for each expert of the layer that begins at `first`."""
        tokens = min(rows, _MAX_ROWS)
        scores = self._scores[first : first + len(picks)]
        scores *= 0.5 ** (tokens / _HALF_LIFE)
        scores += picks * (tokens / rows)

    def free_count(self, layer: int) -> int:
        return int(np.count_nonzero(self._owners[layer] == self._nobody))

    def take(
        self, layer: int, experts: Numbers, held: NDArray[np.bool_], scan_at: int | None
    ) -> tuple[Numbers, Numbers]:
        """Slots for as many of the first experts as possible, and the experts that lose them.

        `held` has an entry for every expert and one more, and `scan_at` is the layer of a scan.
        """
        owners = self._owners[layer]
        ranks = self._scores[owners]
        if scan_at is not None:
            layers = self._layer_of[owners]
            ranks += _FAR * (layers >= scan_at) * (len(self._owners) - layers)
        ranks[held[owners]] = np.inf
        count = min(len(experts), len(ranks))
        slots = ranks.argpartition(count - 1)[:count]
        slots = slots[ranks[slots] < np.inf]
        leaving, coming = owners[slots], experts[: len(slots)]
        owners[slots], self._slot_of[coming] = coming, slots
        return slots, leaving

    def release(self, layer: int, experts: slice) -> None:
        self._owners[layer][self._slot_of[experts]] = self._nobody

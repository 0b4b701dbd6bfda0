"""Loads experts after the model has started: when a step picks them, and while no step runs.

Experts are nearly all of a large model, and a token reads few of them. A step pauses before each
layer that lacks some, so its logits are those of a model loaded whole.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from runtime import _native
from runtime._native import RowSet
from runtime.backends.common import loading
from runtime.backends.common.store import WeightStore
from runtime.backends.cpu.spec import Buffer, ExpertShard
from runtime.graph import Batch
from runtime.progress import Progress

_IDLE_SECONDS = 0.05  # longer than the gap between two steps of a reply
_FEW_LEFT = 1 / 4  # of a layer: loading those too gives long reads, and ends the layer's pauses


class _Layer:
    """The shards of one stack of experts. All have the same routes."""

    def __init__(
        self, shards: list[ExpertShard], routes: _native.Activations, store: WeightStore
    ) -> None:
        self.phase = min(shard.phase for shard in shards)
        self.stacks = [stack for shard in shards for stack in shard.stacks]
        self.count = len(self.stacks[0].matrices)
        self.expert_bytes = sum(stack.nbytes for stack in self.stacks) // self.count
        self._store = store
        self._row_set, self._lookback = shards[0].routes.row_set, shards[0].routes.lookback
        self._routes = _native.float_view(routes)[:, : shards[0].routes.width // 2]

    @property
    def missing(self) -> set[int]:
        return self._store.missing(self.stacks[0])  # the stacks are loaded together

    def wanted_by(self, batch: Batch) -> set[int]:
        on_outputs = self._row_set is RowSet.OUTPUTS
        rows = len(batch.outputs) if on_outputs else batch.rows_within(self._lookback)
        picked = self.missing & set(self._routes[:rows].astype(int).ravel().tolist())
        few_left = len(self.missing) - len(picked) <= _FEW_LEFT * self.count
        return set(self.missing) if picked and few_left else picked


class LateExperts:
    def __init__(
        self,
        store: WeightStore,
        shards: Iterable[ExpertShard],
        memory_of: Callable[[Buffer], _native.Activations],
    ) -> None:
        groups: dict[object, list[ExpertShard]] = defaultdict(list)
        for shard in shards:
            groups[shard.phase, shard.stacks[0].weight].append(shard)
        self._layers = [_Layer(g, memory_of(g[0].routes), store) for g in groups.values()]
        self._store = store
        self._total = self.missing_bytes = sum(a.count * a.expert_bytes for a in self._layers)
        self._turn = threading.Lock()  # held for a step, or for one idle load
        self._busy_until = time.monotonic() + _IDLE_SECONDS
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._load_when_idle, name="loader", daemon=True)
        self._thread.start()

    @contextmanager
    def during_step(
        self, batch: Batch, progress: Progress | None
    ) -> Iterator[dict[int, Callable[[], None]]]:
        """Gives the program's pauses, and keeps idle loading out."""
        self._busy_until = float("inf")
        try:
            with self._turn:
                by_phase = defaultdict(list)
                for layer in self._layers:
                    if layer.missing:
                        by_phase[layer.phase].append(layer)
                yield {
                    phase: partial(self._load_picked, layers, batch, progress)
                    for phase, layers in by_phase.items()
                }
        finally:
            self._busy_until = time.monotonic() + _IDLE_SECONDS

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _load_picked(self, layers: list[_Layer], batch: Batch, progress: Progress | None) -> None:
        for layer in layers:
            wanted = sorted(layer.wanted_by(batch))
            while wanted:
                wanted = self._load_some(layer, wanted)
                if progress:
                    progress("Loading", self._total - self.missing_bytes, self._total)

    def _load_when_idle(self) -> None:
        # A step that needs an unreadable expert meets the same error, and reports it.
        with suppress(Exception):
            for layer in self._layers:
                while layer.missing and not self._closed.is_set():
                    if time.monotonic() < self._busy_until:
                        self._closed.wait(_IDLE_SECONDS)
                        continue
                    with self._turn:
                        self._load_some(layer, sorted(layer.missing))

    def _load_some(self, layer: _Layer, experts: list[int]) -> list[int]:
        """Loads about a piece of each stack, and gives the experts that are left."""
        count = max(1, len(layer.stacks) * loading.PIECE_BYTES // layer.expert_bytes)
        now = experts[:count]
        self._store.load(layer.stacks, only=set(now))
        self.missing_bytes -= len(now) * layer.expert_bytes
        return experts[count:]

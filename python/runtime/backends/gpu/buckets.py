"""Steps that are padded to a few shapes, each of which is recorded once and then replayed."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from runtime.backends.common.pools import pages_for
from runtime.backends.gpu.device import Device
from runtime.backends.gpu.inputs import Integers, Layout, locate, padding_batch
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import FEW_ROWS, RECORDED_PROMPTS
from runtime.graph import Batch

_SHORTEST_REACH = 2048  # tokens; where tables cost by their width, each doubling is recorded anew
_SHALLOW = 4096  # elsewhere only what lies past this, since attention then takes more splits
_ALWAYS_LAUNCH_BOUND = 256  # rows, at any depth


class Shape(NamedTuple):
    """Each sequence has one output, and there is one sequence or else one for each row."""

    rows: int
    sequences: int
    table: int  # pages


def shape_for(batch: Batch, length: int, plan: HybridPlan) -> Shape | None:
    """Of the recording that can run a batch whose longest sequence will have this length."""
    rows, pages = len(batch.tokens), pages_for(plan.capacity)
    if rows == len(batch.past) <= plan.logit_rows and batch.outputs.tolist() == list(range(rows)):
        size = min(1 << (rows - 1).bit_length(), plan.logit_rows)
        if plan.spec.reads_whole_tables:
            reach = max(_SHORTEST_REACH, 1 << (length - 1).bit_length())
        else:
            reach = _SHALLOW if length <= _SHALLOW else plan.capacity
        return Shape(size, size, min(pages, pages_for(reach)))

    most = min(RECORDED_PROMPTS[-1], plan.short_chunk)  # a long step at depth gains nothing
    is_short = rows <= most and (rows <= _ALWAYS_LAUNCH_BOUND or length <= _SHALLOW // 2)
    if is_short and plan.spec.records_prompts and len(batch.past) == 1 >= len(batch.outputs):
        return Shape(min(most, next(size for size in RECORDED_PROMPTS if size >= rows)), 1, pages)
    return None


class Bucket:
    def __init__(self, shape: Shape, plan: HybridPlan, device: Device) -> None:
        (rows, sequences, table), pools = shape, plan.pools
        self.shape = shape
        self.replay: Callable[[], None] | None = None
        self.streams = rows > FEW_ROWS and not plan.is_whole
        self.pieces: dict[range, Callable[[], None]] = {}  # in place of `replay`, if it streams
        self._layout = Layout(rows, sequences, sequences, table, len(pools))
        self._staged = device.shared(self._layout.size, dtype=torch.int32)
        self._block = self._staged.to(device.place, copy=True)
        self._array = self._staged.numpy()
        self.steps = self._layout.inputs(self._block, rows // sequences)

        # Padding goes to the spare page of each pool, and to the spare state.
        spares = [pool.pages for pool in pools]
        with_spares = [pool._replace(pages=pool.pages + 1) for pool in pools]
        padding = padding_batch(rows, spares, plan.state_count)
        self._padding_places = locate(padding, 1, with_spares)
        self._padding = replace(
            padding_batch(sequences, spares, plan.state_count),
            tokens=padding.tokens,
            offsets=np.arange(0, rows + 1, rows // sequences, dtype=np.int32),
        )

    def stage(self, batch: Batch, places: Integers) -> None:
        if len(batch.tokens) < self.shape.rows:
            self._layout.write(self._padding, self._padding_places, self._array)
        self._layout.write(batch, places, self._array)

    def send(self) -> None:
        """Copies what was staged to the device."""
        self._block.copy_(self._staged, non_blocking=True)

"""Packs weights on the CPU's pool, for the host to keep or on their way to the device."""

import torch
from torch import Tensor

from runtime import _native
from runtime.backends.common.slices import Slice
from runtime.backends.common.store import WeightStore
from runtime.backends.gpu.memory import Arena, Packed
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import Stack
from runtime.progress import Progress


def bytes_of(matrix: _native.Matrix) -> Tensor:
    """`[matrices, bytes]`, in place."""
    return torch.from_numpy(_native.packed_view(matrix))


class Packer:
    def __init__(self, plan: HybridPlan, store: WeightStore, progress: Progress | None) -> None:
        self.store, self.progress = store, progress
        self._done = 0
        self._total = sum(stack.nbytes for stack in plan.spec.every(Stack))
        if plan.is_whole or not (plan.experts_late or plan.slots):
            self._total += sum(part.nbytes for layer in plan.slices for s in layer for part in s)

    def keep(self, parts: list[Slice]) -> None:
        """Each part in its team's memory."""
        self.store.load(parts)
        self._report(parts)

    def upload(self, stack: Stack, arena: Arena, lent: Packed | None = None) -> Packed:
        """The host holds a weight only until it is copied."""
        if lent:
            self._report(stack.slices)
            return lent
        count, _, columns, _ = stack.slices[0].shape
        data, name, start = arena.take(stack.nbytes), stack.weights[0].type, 0
        for part in stack.slices:
            matrix = self.store.packed_once(part)
            data[start : start + part.nbytes].copy_(bytes_of(matrix).view(-1))
            start += part.nbytes
            self._report([part])
        return Packed(data.view(count, -1), name, stack.rows, columns, 0, arena.codebook(name))

    def _report(self, parts: list[Slice]) -> None:
        self._done += sum(part.nbytes for part in parts)
        if self.progress:
            self.progress("Loading", self._done, self._total)

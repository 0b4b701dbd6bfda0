"""Packs weights on the CPU's pool, for the host to keep or on their way to the device."""

import torch
from torch import Tensor

from runtime import _native
from runtime.backends.common.formats import codebook_of
from runtime.backends.common.hardware import node_of, start_pool
from runtime.backends.common.loading import load_weights
from runtime.backends.common.slices import Slice
from runtime.backends.gpu.memory import Arena, Packed
from runtime.backends.gpu.plan import HybridPlan
from runtime.backends.gpu.spec import Stack
from runtime.progress import Progress


def bytes_of(matrix: _native.Matrix) -> Tensor:
    """`[matrices, bytes]`, in place."""
    return torch.from_numpy(_native.packed_view(matrix))


class Packer:
    def __init__(self, plan: HybridPlan, progress: Progress | None) -> None:
        self.pool = start_pool(plan.host.machine, plan.host.teams)
        self.arenas = [_native.Arena(node_of(team)) for team in plan.host.teams]
        self._progress = progress
        self._done = 0
        self._total = sum(stack.nbytes for stack in plan.spec.every(Stack))
        self._total += sum(part.nbytes for layer in plan.slices for s in layer for part in s)

    def keep(self, parts: list[Slice]) -> list[_native.Matrix]:
        """Each part in its team's memory."""
        return self._pack({part: self.arenas[part.team] for part in parts})

    def upload(self, stack: Stack, arena: Arena) -> Packed:
        """The host holds a weight only until it is copied."""
        count, _, columns, _ = stack.slices[0].shape
        data, name, start = arena.take(stack.nbytes), stack.weights[0].type, 0
        for part in stack.slices:
            (matrix,) = self._pack({part: _native.Arena(-1)})
            data[start : start + part.nbytes].copy_(bytes_of(matrix).view(-1))
            start += part.nbytes
        return Packed(data.view(count, -1), name, stack.rows, columns, 0, arena.codebook(name))

    def _pack(self, homes: dict[Slice, _native.Arena]) -> list[_native.Matrix]:
        matrices = {
            part: _native.Matrix(arena, part.format, *part.shape, codebook_of(part.weight.type))
            for part, arena in homes.items()
        }
        load_weights(self.pool, matrices, None)
        self._done += sum(part.nbytes for part in homes)
        if self._progress:
            self._progress("Loading", self._done, self._total)
        return list(matrices.values())

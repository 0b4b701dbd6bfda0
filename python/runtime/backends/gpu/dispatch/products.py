"""Chooses the kernels for a product with packed weights, by the rows that meet each matrix.

With a `gate`, the result is silu(x by gate) * (x by weight), and there is no bias or other store.
"""

import torch
from torch import Tensor

from runtime.backends.common.slices import PANEL
from runtime.backends.gpu.dispatch.kernel_set import KernelSet
from runtime.backends.gpu.memory import Lists, Packed, Partials
from runtime.backends.gpu.sizes import unpacked_bytes
from runtime.backends.gpu.spec import Store

_MAX_GEMV_ROWS = 2
_FEW_OUTPUTS = 2048  # gemv is faster for so few, however many rows they are
_MAX_PACKED_ROWS = 192  # for more, unpacking first is faster
# But it is a second launch, which takes the host longer than a small product takes the device.
_SMALL_ROWS, _SMALL_WEIGHTS = 512, 32 << 20
_MAX_SPLIT_TILES = 256  # a product with more fills any chip unsplit


class Products:
    def __init__(self, kernels: KernelSet, scratch: Tensor) -> None:
        self._kernels = kernels
        self._scratch = scratch
        arrivals = torch.zeros(_MAX_SPLIT_TILES, dtype=torch.int32, device=scratch.device)
        self._partials = Partials(scratch.view(torch.float32), arrivals)

    def linear(
        self,
        x: Tensor,
        weight: Packed,
        bias: Tensor | None,
        out: Tensor,
        store: Store = Store.SET,
        gate: Packed | None = None,
    ) -> None:
        """`[rows, matrices, columns]` by the stack, into `[rows, matrices, weight.rows]`."""
        rows, lines = x.shape[0], x.shape[1] * weight.rows
        is_gemv = rows <= _MAX_GEMV_ROWS or (rows <= PANEL and rows * lines <= _FEW_OUTPUTS)
        is_small = rows <= _SMALL_ROWS and lines * weight.columns <= _SMALL_WEIGHTS
        if gate and not (gate.type == weight.type and is_gemv):
            self.linear(x, gate, None, out)
            store, gate = Store.GATE, None
        if is_gemv:
            self._kernels.gemv(x, weight, out, store, bias, gate=gate)
        elif rows <= _MAX_PACKED_ROWS or is_small:
            self._kernels.packed_gemm(x, weight, out, store, bias, partials=self._partials)
        else:
            panel = len(weight.data) * unpacked_bytes(PANEL, weight.columns)
            most = len(self._scratch) // panel * PANEL
            for start in range(0, weight.rows, most):
                stop = min(weight.rows, start + most)
                unpacked = self._kernels.unpack(weight.row_range(start, stop), self._scratch)
                part = None if bias is None else bias[start:stop]
                self._kernels.gemm(x, unpacked, out[:, :, start:stop], store, part)

    def picked(
        self,
        x: Tensor,
        weight: Packed,
        out: Tensor,
        store: Store,
        picks: Tensor,
        gate: Packed | None = None,
    ) -> None:
        """Each `[row, choice]` by the matrix that `picks` names, if the stack has it."""
        if gate and gate.type != weight.type:
            self.picked(x, gate, out, Store.SET, picks)
            store, gate = Store.GATE, None
        self._kernels.gemv(x, weight, out, store, picks=picks, gate=gate)

    def listed(
        self,
        x: Tensor,
        weight: Packed,
        out: Tensor,
        store: Store,
        lists: Lists,
        gate: Packed | None = None,
    ) -> None:
        """Each matrix by the choices in its list."""
        is_packed = lists.mean <= _MAX_PACKED_ROWS
        if gate and not (gate.type == weight.type and is_packed):
            self.listed(x, gate, out, Store.SET, lists)
            store, gate = Store.GATE, None
        if is_packed:
            self._kernels.packed_gemm(x, weight, out, store, lists=lists, gate=gate)
            return
        most = len(self._scratch) // unpacked_bytes(weight.rows, weight.columns)
        for start in range(0, len(weight.data), most):
            part = weight.holding(weight.data[start : start + most])
            unpacked = self._kernels.unpack(part, self._scratch)
            self._kernels.gemm(x, unpacked, out, store, lists=lists.part(start, start + most))

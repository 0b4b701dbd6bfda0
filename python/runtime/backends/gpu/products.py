"""Products with packed weights: read in place for a few rows, unpacked first for more."""

from typing import Any

from torch import Tensor

from runtime.backends.gpu.memory import Packed
from runtime.backends.gpu.plan import unpacked_bytes
from runtime.backends.gpu.spec import PANEL, Store

_MAX_ROWS_IN_PLACE = 4


class Products:
    def __init__(self, kernels: Any, scratch: Tensor) -> None:
        self._kernels = kernels
        self._scratch = scratch

    def linear(
        self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor, store: Store = Store.SET
    ) -> None:
        """`[rows, matrices, columns]` by the stack, into `[rows, matrices, weight.rows]`."""
        if len(x) <= _MAX_ROWS_IN_PLACE:
            self._kernels.gemv(x, weight, out, store, bias=bias)
            return
        panel = len(weight.data) * unpacked_bytes(PANEL, weight.columns)
        most = len(self._scratch) // panel * PANEL
        for start in range(0, weight.rows, most):
            stop = min(weight.rows, start + most)
            unpacked = self._kernels.unpack(weight.row_range(start, stop), self._scratch)
            part = None if bias is None else bias[start:stop]
            self._kernels.gemm(x, unpacked, out[:, :, start:stop], store, bias=part)

    def picked(self, x: Tensor, weight: Packed, out: Tensor, store: Store, picks: Tensor) -> None:
        """Each `[row, choice]` by the matrix that `picks` names, if the stack has it."""
        self._kernels.gemv(x, weight, out, store, picks=picks)

    def listed(
        self, x: Tensor, weight: Packed, out: Tensor, store: Store, lists: Tensor, lengths: Tensor
    ) -> None:
        """Each matrix by the choices in its column of `lists`."""
        most = len(self._scratch) // unpacked_bytes(weight.rows, weight.columns)
        for start in range(0, len(weight.data), most):
            part = slice(start, start + most)
            unpacked = self._kernels.unpack(weight.holding(weight.data[part]), self._scratch)
            self._kernels.gemm(x, unpacked, out, store, lists=lists[:, part], lengths=lengths[part])

"""Lazy references to a checkpoint's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

FLOAT_TYPES = ("F32", "F16", "BF16")


def block_size(type_name: str) -> tuple[int, int]:
    """Values and bytes in one block of a storage type."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]


@dataclass(frozen=True, eq=False)
class Weight:
    """A row-major tensor of which nothing is read until `read` is called.

    A row runs along the last axis, in blocks of `type`; all other axes are flattened into rows.
    `read(start, stop)` gives those rows as a C-contiguous `[stop - start, row_bytes]` array and
    holds no memory once that array is dropped, so a huge tensor is loaded a piece at a time.
    Two uses of the same object share their memory in a back end.
    """

    name: str
    shape: tuple[int, ...]
    type: str  # ggml's name, such as "Q8_0"
    read: Callable[[int, int], Bytes]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        values, size = block_size(self.type)
        return self.columns // values * size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def read_floats(self, start: int, stop: int) -> Floats:
        """Rows `start:stop`, dequantized."""
        values = gguf.dequantize(self.read(start, stop), gguf.GGMLQuantizationType[self.type])
        return np.array(values, np.float32).reshape(stop - start, self.columns)

    def floats(self) -> Floats:
        """The whole tensor, dequantized: for norms, biases and other small weights."""
        return self.read_floats(0, self.rows).reshape(self.shape)

"""Lazy references to a checkpoint's tensors."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import gguf.quants
import numpy as np
from numpy.typing import NDArray

from runtime import _native
from runtime.graph.codebooks import FORMATS, codebook_of
from runtime.graph.ggml_types import GGML_TYPES
from runtime.graph.row_formats import ROW_FORMATS
from runtime.graph.row_formats import Bytes as Bytes
from runtime.graph.row_formats import Floats as Floats

BLOCK = 32  # columns in a quantized block; all cuts and padding are multiples of it
FLOAT_TYPES = ("F32", "F16", "BF16")
# safetensors' own types, which are only ever parts of a row format, and the size of a value.
PART_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "I32": 4, "I64": 8}
INTEGER_TYPES = {"I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}  # of tables and constants
# How `Weight.read` treats the page cache.
CACHING = ContextVar("caching", default=_native.Caching.KEEP)
# Set on threads that read side by side, so that a read starts no threads of its own.
ONE_OF_MANY = ContextVar("one_of_many", default=False)


def block_size(type_name: str) -> tuple[int, int]:
    """Values and bytes in one block of a storage type."""
    if type_name in ROW_FORMATS:
        return ROW_FORMATS[type_name].values, ROW_FORMATS[type_name].block_bytes
    if type_name in PART_BYTES:
        return 1, PART_BYTES[type_name]
    return GGML_TYPES[type_name].values, GGML_TYPES[type_name].block_bytes


def lead_bytes(type_name: str) -> int:
    """Those of the scale that some types put before each row's blocks."""
    return GGML_TYPES[type_name].lead_bytes if type_name in GGML_TYPES else 0


@runtime_checkable
class Gathers(Protocol):
    """A `read` that has a faster way to scattered rows than one call for each."""

    def gather(self, rows: NDArray[np.int64]) -> Bytes: ...
    def announce(self, rows: NDArray[np.int64]) -> None: ...


class Mappable(Protocol):
    size: int

    def map(self) -> _native.FileMapping | None: ...
    def reporting(self) -> AbstractContextManager[None]:
        """Turns a mapping's RuntimeError into a ModelError that names the file."""


class Place(NamedTuple):
    file: Mappable
    offset: int


class Placed(ABC):
    """A `read` whose rows may lie in a file as they are, one after the other."""

    @abstractmethod
    def place(self, start: int, stop: int) -> Place | None: ...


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
    type: str  # ggml's name, such as "Q8_0", or one of ROW_FORMATS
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
        return lead_bytes(self.type) + -(-self.columns // values) * size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def place(self, start: int, stop: int) -> Place | None:
        return self.read.place(start, stop) if isinstance(self.read, Placed) else None

    def read_floats(self, start: int, stop: int) -> Floats:
        """Rows `start:stop`, dequantized."""
        return self.dequantized(self.read(start, stop))

    def announce(self, rows: NDArray[np.int64]) -> None:
        """Has the disk start on all these rows at once, ahead of a `pick`."""
        if isinstance(self.read, Gathers):
            self.read.announce(rows)

    def pick(self, rows: NDArray[np.int64]) -> Bytes:
        """Rows from anywhere."""
        if isinstance(self.read, Gathers):
            return self.read.gather(rows)
        return np.vstack([self.read(row, row + 1) for row in rows.tolist()])

    def pick_floats(self, rows: NDArray[np.int64]) -> Floats:
        return self.dequantized(self.pick(rows))

    def dequantized(self, data: Bytes) -> Floats:
        if self.type in INTEGER_TYPES:
            return data.view(INTEGER_TYPES[self.type]).astype(np.float32)
        blocks = data.reshape(1, -1)  # as one long row: `gguf` pays a fixed price for every 16
        if self.type in ROW_FORMATS:
            values = ROW_FORMATS[self.type].dequantize(blocks)
        elif self.type in ("F32", "F16") or hasattr(gguf.quants, self.type):
            values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[self.type])
        else:
            return _native.decode(FORMATS[self.type], self.columns, codebook_of(self.type), data)
        padded = self.columns + -self.columns % block_size(self.type)[0]
        rows = values.reshape(len(data), padded)[:, : self.columns]
        return np.require(rows, np.float32, ["C", "W"])

    def floats(self) -> Floats:
        """The whole tensor, dequantized: for norms, biases and other small weights."""
        return self.read_floats(0, self.rows).reshape(self.shape)

"""Tensors that lie in a file, read a range of rows at a time."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime import _native
from runtime.checkpoint.checkpoint import blaming
from runtime.errors import ModelError
from runtime.graph.weight import CACHING, Bytes, Place, Placed, Weight, block_size

_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<!doctype": "a web page; download the raw file instead",
    b"<html": "a web page; download the raw file instead",
    b"<?xml": "a web page; download the raw file instead",
    b"pk\x03\x04": "a zip archive or a PyTorch pickle; only GGUF and safetensors are read",
}


class CutOffError(ModelError):
    pass


class WeightFile:
    """Keeps no descriptor open, as a model may have hundreds of shards."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError("not a regular file")
        self.size = status.st_size
        if not self.size:
            raise ModelError("the file is empty")
        with self.reporting():
            self._source = _native.SourceFile(os.fsencode(self.path), self.size, status.st_mtime_ns)
        start = self.read(0, min(self.size, 256)).tobytes()
        for mark, what in _IMPOSTORS.items():
            if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(mark):
                raise ModelError(f"the file is {what}")

    def read(self, offset: int, length: int) -> Bytes:
        """A read-only array. Raises ModelError if the file is no longer what it was."""
        with self.reporting():
            data = self._source.read(offset, length, CACHING.get())
        data.flags.writeable = False
        return data

    def announce(self, offsets: NDArray[np.int64], length: int) -> None:
        """Starts these reads, so that a disk works on many at once."""
        with self.reporting():
            self._source.announce(offsets, length)

    def read_each(self, offsets: NDArray[np.int64], length: int) -> Bytes:
        """[offset, byte]"""
        with self.reporting():
            return self._source.read_each(offsets, length)

    def map(self) -> _native.FileMapping | None:
        with suppress(RuntimeError):
            return _native.FileMapping(self._source)
        return None

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            with blaming(self.path):
                raise ModelError(str(error)) from None

    def expect_size(self, needed: int) -> None:
        if needed > self.size:
            raise CutOffError(
                f"the file is cut off: it has {self.size:,} bytes and needs at least {needed:,};"
                " download it again"
            )

    def weight(self, name: str, shape: tuple[int, ...], type_name: str, offset: int) -> Weight:
        """The tensor at `offset`. The caller checks that the file is long enough."""
        if not shape or min(shape) < 1 or shape[-1] % block_size(type_name)[0]:
            raise ModelError(f"tensor {name} has the impossible shape {shape} for {type_name}")
        layout = Weight(name, shape, type_name, self.read)
        return replace(layout, read=_StoredRows(self, layout, offset))


@dataclass(frozen=True)
class _StoredRows(Placed):
    file: WeightFile
    layout: Weight
    offset: int

    def __call__(self, start: int, stop: int) -> Bytes:
        self._check(start, stop)
        row_bytes = self.layout.row_bytes
        data = self.file.read(self.offset + start * row_bytes, (stop - start) * row_bytes)
        return data.reshape(stop - start, row_bytes)

    def place(self, start: int, stop: int) -> Place:
        self._check(start, stop)
        return Place(self.file, self.offset + start * self.layout.row_bytes)

    def gather(self, rows: NDArray[np.int64]) -> Bytes:
        return self.file.read_each(self._offsets(rows), self.layout.row_bytes)

    def announce(self, rows: NDArray[np.int64]) -> None:
        self.file.announce(self._offsets(rows), self.layout.row_bytes)

    def _offsets(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        self._check(int(rows.min()), int(rows.max()) + 1)
        return self.offset + rows * self.layout.row_bytes

    def _check(self, start: int, stop: int) -> None:
        name, rows = self.layout.name, self.layout.rows
        if not 0 <= start <= stop <= rows:
            raise IndexError(f"rows {start}:{stop} are outside {name}, which has {rows}")

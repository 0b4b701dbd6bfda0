"""The header of one GGUF file. Every count is checked before anything is allocated for it."""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from runtime.checkpoint.gguf.interleaved import deinterleaved
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.stored import CutOffError, WeightFile
from runtime.errors import ModelError
from runtime.graph import Weight
from runtime.graph.ggml_types import INTERLEAVED_TYPES, row_type, type_name, type_obstacle

_FIRST_READ = 1 << 20
MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_ARRAY_VALUES = 1 << 22  # in all arrays together; the largest vocabularies have 1.3 million
MAX_NESTING = 4
MAX_INNER_ARRAYS = 1 << 16
# These three are the specification's.
MAX_DIMENSIONS = 4
MAX_KEY_BYTES = 65535
MAX_NAME_BYTES = 64

_STRING, _ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
# Value type -> format letter, as numpy reads it.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_OLDER_FORMATS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT"}

_Entry = tuple[str, tuple[int, ...], int, int]  # a name, a shape, a type and an offset


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Weight]
    spare_bytes: int  # after the last tensor and its padding


def read_header(path: Path, refused: dict[str, int] | None = None) -> Header:
    """A tensor of a type that is not read is an error; or else it is entered in `refused` with its
    type's number, and its `Weight` is good only for its shape."""
    file = WeightFile(path)
    metadata, entries, alignment, data_start = _read_table(file)
    end = data_start
    tensors: dict[str, Weight] = {}
    for name, shape, number, offset in sorted(entries, key=lambda entry: entry[3]):
        if name in tensors:
            raise ModelError(f"tensor {name} appears twice")
        if offset % alignment or data_start + offset < end:
            raise ModelError(f"the header is damaged: tensor {name} is misaligned or overlaps")
        if obstacle := type_obstacle(number):
            if refused is None:
                raise ModelError(f"tensor {name} has {obstacle}")
            refused[name], tensors[name] = number, file.weight(name, shape, "F16", 0)
            continue
        tensors[name] = file.weight(name, shape, row_type(number), data_start + offset)
        if type_name(number) in INTERLEAVED_TYPES:
            tensors[name] = deinterleaved(tensors[name], type_name(number))
        end = data_start + offset + tensors[name].nbytes
    if tensors:
        file.expect_size(end)
    return Header(metadata, tensors, 0 if refused else max(0, file.size - end - -end % alignment))


def holds_header(path: Path) -> bool:
    """Whether the start of a file is enough for `read_header` to judge it."""
    try:
        _read_table(WeightFile(path))
    except ModelError as error:
        return not isinstance(error, CutOffError)
    return True


def small_floats(path: Path, most: int) -> list[tuple[int, int]]:
    """Where each F32 tensor of up to `most` values lies, and how many it has."""
    _, entries, _, data_start = _read_table(WeightFile(path))
    floats = ((at, prod(shape)) for _, shape, kind, at in entries if type_name(kind) == "F32")
    return [(data_start + offset, count) for offset, count in floats if count <= most]


def _read_table(file: WeightFile) -> tuple[dict[str, Any], list[_Entry], int, int]:
    """The keys, the tensors, their alignment, and where their data starts."""
    cursor = _Cursor(file)
    _check_signature(cursor)
    tensor_count = cursor.count("tensors", MAX_TENSORS)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("metadata keys", MAX_KEYS)):
        key = cursor.name("a key", MAX_KEY_BYTES)
        if not key.isascii():
            raise ModelError(f"the header is damaged: the key {key} is not ASCII")
        if key in metadata:
            raise ModelError(f"the key {key} appears twice")
        metadata[key] = cursor.value(cursor.value_type())
    entries = [_read_entry(cursor) for _ in range(tensor_count)]

    alignment = Settings(metadata).integer("general.alignment", 32, least=1)
    if alignment % 8:
        raise ModelError(f"the setting general.alignment is {alignment}, not a multiple of 8")
    return metadata, entries, alignment, cursor.position + -cursor.position % alignment


class _Cursor:
    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._data = memoryview(b"")  # the file's start
        self._array_values = self._inner_arrays = 0
        self.position = 0

    def take(self, length: int) -> memoryview:
        start, self.position = self.position, self.position + length
        if self.position > len(self._data):
            if self.position > MAX_HEADER_BYTES:
                raise ModelError(f"the header is damaged or over {MAX_HEADER_BYTES >> 20} MiB")
            self._file.expect_size(self.position)
            length = min(max(2 * self.position, _FIRST_READ), self._file.size, MAX_HEADER_BYTES)
            self._data = self._file.read(0, length).data
        return self._data[start : self.position]

    def scalar(self, letter: str) -> Any:
        return struct.unpack("<" + letter, self.take(struct.calcsize("<" + letter)))[0]

    def count(self, what: str, limit: int, letter: str = "Q") -> int:
        count: int = self.scalar(letter)
        if count > limit:
            raise ModelError(f"the header claims {count:,} {what}; the limit is {limit:,}")
        return count

    def string(self) -> str:
        return str(self.take(self.scalar("Q")), "utf-8", "replace")

    def name(self, what: str, limit: int) -> str:
        return str(self.take(self.count(f"bytes for {what}", limit)), "utf-8", "replace")

    def value_type(self) -> int:
        kind: int = self.scalar("I")
        if kind not in (_STRING, _ARRAY, *_SCALARS):
            raise ModelError(f"the header is damaged: unknown value type {kind}")
        return kind

    def _strings(self, count: int) -> list[str]:
        """`string`, inlined: a vocabulary has some 300,000, and start-up waits for them."""
        data, end, strings = self._data, self.position, []
        size, read_length = len(data), struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = end + 8
            if start > size or (end := start + read_length(data, end)[0]) > size:
                self.position = start - 8
                strings.append(self.string())
                data, end, size = self._data, self.position, len(self._data)
                continue
            strings.append(str(data[start:end], "utf-8", "replace"))
        self.take(end - self.position)
        return strings

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(depth + 1)
        return self._scalars(kind, 1)[0]

    def _array(self, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ModelError(f"the header nests arrays more than {MAX_NESTING} deep")
        kind = self.value_type()
        count = self.count("more array values", MAX_ARRAY_VALUES - self._array_values)
        self._array_values += count
        if kind == _STRING:
            return self._strings(count)
        if kind != _ARRAY:
            return self._scalars(kind, count)
        self._inner_arrays += count
        if self._inner_arrays > MAX_INNER_ARRAYS:
            raise ModelError(f"the header is past the limit of {MAX_INNER_ARRAYS:,} nested arrays")
        return [self._array(depth + 1) for _ in range(count)]

    def _scalars(self, kind: int, count: int) -> Any:
        dtype = np.dtype("<" + _SCALARS[kind])
        values = np.frombuffer(self.take(count * dtype.itemsize), dtype)
        if dtype.kind == "b" and (values.view(np.uint8) > 1).any():
            raise ModelError("the header is damaged: a boolean is neither 0 nor 1")
        return values.tolist()


def _check_signature(cursor: _Cursor) -> None:
    if older := _OLDER_FORMATS.get(magic := bytes(cursor.take(4))):
        raise ModelError(f"the file is in {older}, the format before GGUF; get the model as a GGUF")
    if magic != b"GGUF":
        raise ModelError(f"not a GGUF file: it starts with {magic!r}")
    version = cursor.scalar("I")
    if version and not version & 0xFFFF:
        raise ModelError("big-endian GGUF files are not supported")
    if version not in (2, 3):
        raise ModelError(f"GGUF version {version} is not supported, only 2 and 3")


def _read_entry(cursor: _Cursor) -> _Entry:
    name = cursor.name("a tensor's name", MAX_NAME_BYTES)
    rank = cursor.count(f"dimensions for tensor {name}", MAX_DIMENSIONS, "I")
    *dimensions, type_id, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    return name, tuple(reversed(dimensions)) or (1,), type_id, offset

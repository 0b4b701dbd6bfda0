"""AWQ, GPTQ and compressed-tensors matrices: 2- or 4-bit codes with a scale for each group.

The layouts differ in which way each tensor lies and along which axis its 32-bit words are packed.
Shapes below have N rows, K columns, G groups in a row and P codes in a word.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.checkpoint.layer import Tensors
from runtime.checkpoint.quantized.parts import VALUES_PER_JOIN, take
from runtime.checkpoint.views import computed
from runtime.errors import ModelError
from runtime.graph.row_formats import ROW_FORMATS, bit_fields
from runtime.graph.weight import FLOAT_TYPES, Bytes, Weight, block_size

Rows = Callable[[int, int], NDArray[Any]]  # one line for each of the matrix's rows `start:stop`
_WORDS = ("I32",)


@dataclass(frozen=True)
class Grouping:
    bits: int
    size: int | None  # None: as the number of scales in a row implies

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def count(self, columns: int) -> int:
        return -(-columns // (self.size or columns))


def awq_gemm(tensors: Tensors, module: str, grouping: Grouping) -> Weight:
    """qweight [K, N/P], qzeros [G, N/P], scales [G, N]. A word has its even rows, then its odd."""
    codes = take(tensors, f"{module}.qweight", _WORDS, None, None)
    per_word, groups = grouping.per_word, grouping.count(codes.rows)
    shape = (codes.columns * per_word, codes.rows)
    scales = take(tensors, f"{module}.scales", FLOAT_TYPES, groups, shape[0])
    slots = np.arange(per_word).reshape(2, -1).T.ravel()  # where each row lies in a word

    def read_codes(start: int, stop: int) -> NDArray[np.uint32]:
        words = _words_of_rows(codes, start, stop, per_word)
        squares = words.reshape(-1, per_word, words.shape[1]).transpose(1, 0, 2).copy()
        _transpose_fields(squares, grouping.bits)
        rows = squares[slots].transpose(2, 0, 1).reshape(-1, squares.shape[1])
        return rows[start % per_word :][: stop - start]

    zeros = None
    if f"{module}.qzeros" in tensors:
        stored = take(tensors, f"{module}.qzeros", _WORDS, groups, codes.columns)
        zeros = _fields_across(stored, grouping, slots)
    return _joined(module, shape, grouping, read_codes, _across(scales), scales.type, zeros)


def awq_gemv(tensors: Tensors, module: str, grouping: Grouping) -> Weight:
    """qweight [N, K/P], qzeros [N, Z], scales [N, Z·P], where Z·P is G with padding."""
    codes = take(tensors, f"{module}.qweight", _WORDS, None, None)
    shape = (codes.rows, codes.columns * grouping.per_word)
    stored = take(tensors, f"{module}.qzeros", _WORDS, codes.rows, None)
    groups = max(grouping.count(shape[1]), stored.columns * grouping.per_word)
    scales = take(tensors, f"{module}.scales", FLOAT_TYPES, codes.rows, groups)
    if groups > stored.columns * grouping.per_word:
        raise ModelError(f"tensor {stored.name} has too few zero points for {groups} groups")

    def zeros(start: int, stop: int) -> Bytes:
        return bit_fields(stored.read(start, stop), grouping.bits)

    return _joined(module, shape, grouping, codes.read, _along(scales), scales.type, zeros)


def gptq(tensors: Tensors, module: str, grouping: Grouping, zero_offset: int) -> Weight:
    """qweight [K/P, N], qzeros [G, N/P], scales [G, N]. Version 1 stores zero points less one."""
    codes = take(tensors, f"{module}.qweight", _WORDS, None, None)
    per_word = grouping.per_word
    shape = (codes.columns, codes.rows * per_word)
    groups = grouping.count(shape[1])
    scales = take(tensors, f"{module}.scales", FLOAT_TYPES, groups, shape[0])
    stored = take(tensors, f"{module}.qzeros", _WORDS, groups, -(-shape[0] // per_word))
    stored_zeros = _fields_across(stored, grouping, np.arange(per_word))

    def zeros(start: int, stop: int) -> NDArray[Any]:
        return np.asarray((stored_zeros(start, stop) + zero_offset) % (1 << grouping.bits))

    in_order = _in_order(tensors, f"{module}.g_idx", shape[1], grouping, _across(codes))
    return _joined(module, shape, grouping, in_order, _across(scales), scales.type, zeros)


def pack_quantized(tensors: Tensors, module: str, bits: int) -> Weight:
    """weight_packed [N, K/P], weight_scale [N, G], and perhaps weight_zero_point [N/P, G]."""
    codes = take(tensors, f"{module}.weight_packed", _WORDS, None, None)
    scales = take(tensors, f"{module}.weight_scale", FLOAT_TYPES, codes.rows, None)
    tensors.pop(f"{module}.weight_shape", None)  # the wiring checks shapes, and reads nothing
    per_word = 32 // bits
    shape = (codes.rows, codes.columns * per_word)
    if shape[1] % scales.columns:
        raise ModelError(f"the {shape[1]} columns of {module} are not {scales.columns} groups")
    grouping = Grouping(bits, shape[1] // scales.columns)

    zeros = None
    if (name := f"{module}.weight_zero_point") in tensors:
        stored = take(tensors, name, _WORDS, -(-codes.rows // per_word), scales.columns)

        def zeros(start: int, stop: int) -> Bytes:
            words = stored.read(start // per_word, -(-stop // per_word))
            fields = bit_fields(words, bits).reshape(len(words), -1, per_word).transpose(0, 2, 1)
            return fields.reshape(-1, stored.columns)[start % per_word :][: stop - start]

    in_order = _in_order(tensors, f"{module}.weight_g_idx", shape[1], grouping, codes.read)
    return _joined(module, shape, grouping, in_order, _along(scales), scales.type, zeros)


def _joined(
    module: str,
    shape: tuple[int, int],
    grouping: Grouping,
    codes: Rows,
    scales: Rows,
    scale_type: str,
    zeros: Rows | None,
) -> Weight:
    """Without zero points, the middle code is zero. A long group is several blocks."""
    columns, bits = shape[1], grouping.bits
    size = grouping.size or columns
    if (block := math.gcd(size, columns, 128)) < 32:
        raise ModelError(
            f"{module} has {columns} columns in groups of {size}; both must be multiples of 32"
        )
    kind = "S" if zeros is None and bits == 4 else "Z"
    type_name = f"{kind}{bits}_{block}_{'BF16' if scale_type == 'BF16' else 'F16'}"

    def join(start: int, stop: int) -> Bytes:
        groups = np.arange(0, columns, block) // size
        block_scales = scales(start, stop)[:, groups]
        if scale_type == "F32":
            block_scales = block_scales.view(np.float32).astype(np.float16)
        return ROW_FORMATS[type_name].join(
            np.ascontiguousarray(codes(start, stop)).view(np.uint8),
            block_scales,
            zeros(start, stop)[:, groups] if zeros else np.array(1 << bits - 1, np.uint8),
        )

    return computed(f"{module}.weight", shape, type_name, join, VALUES_PER_JOIN)


def _in_order(tensors: Tensors, name: str, columns: int, grouping: Grouping, codes: Rows) -> Rows:
    """`codes`, guarded against a stored group index that the configuration did not own up to."""
    if name not in tensors:
        return codes
    index = take(tensors, name, _WORDS, columns)

    def read(start: int, stop: int) -> NDArray[Any]:
        if (index.read(0, 1).view("<i4") != np.arange(columns) // (grouping.size or columns)).any():
            raise ModelError(f"tensor {name} reorders columns (act-order), which is not supported")
        return codes(start, stop)

    return read


def _along(part: Weight) -> Rows:
    """The bits of each value, from a tensor that lies as the matrix does."""
    return lambda start, stop: part.read(start, stop).view(f"<u{block_size(part.type)[1]}")


def _across(part: Weight) -> Rows:
    """The same from a tensor that has a column for each row."""
    return lambda start, stop: _along(part)(0, part.rows)[:, start:stop].copy().T


def _words_of_rows(part: Weight, start: int, stop: int, per_word: int) -> NDArray[np.uint32]:
    return _along(part)(0, part.rows)[:, start // per_word : -(-stop // per_word)]


def _fields_across(part: Weight, grouping: Grouping, slots: NDArray[Any]) -> Rows:
    """From a tensor that has a column of words for every P rows."""
    per_word = grouping.per_word

    def read(start: int, stop: int) -> Bytes:
        words = _words_of_rows(part, start, stop, per_word).copy()
        fields = bit_fields(words.view(np.uint8), grouping.bits).reshape(*words.shape, per_word)
        return fields[..., slots].reshape(len(words), -1).T[start % per_word :][: stop - start]

    return read


def _transpose_fields(words: NDArray[np.uint32], bits: int) -> None:
    """Field j of `words[i]` trades places with field i of `words[j]`, by ever smaller squares."""
    side = len(words) // 2
    while side:
        shift = side * bits
        low_halves = 0xFFFFFFFF // ((1 << shift) + 1)
        pairs = words.reshape(len(words) // (2 * side), 2, -1)
        difference = (pairs[:, 0] >> shift ^ pairs[:, 1]) & low_halves
        pairs[:, 1] ^= difference
        pairs[:, 0] ^= difference << shift
        side //= 2

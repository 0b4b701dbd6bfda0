"""Matrices of one byte a weight: int8 with a scale for each row, and FP8 with one for each tile."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from runtime.checkpoint.quantized.parts import VALUES_PER_JOIN, take
from runtime.checkpoint.views import computed
from runtime.errors import ModelError
from runtime.graph.row_formats import ROW_FORMATS
from runtime.graph.weight import BLOCK, FLOAT_TYPES, Bytes, Floats, Weight

# Of the W8A8 folders that we write. From version 2 all smoothing is folded into the weights.
SMOOTHING_VERSION = 2
# Version 1 has this after a down projection's name: the vector by which its input must be divided.
SMOOTHING = "_smoothing"

ROW_FORMAT_OF = {"I8": "W8A8", "F8_E4M3": "FP8_128"}
SCALE_TYPES = (*FLOAT_TYPES, "F8_E8M0", "U8")

_FP8 = ROW_FORMATS["FP8_128"]
_FP8_LEVELS = np.asarray(_FP8.levels)
_MAX_HALVINGS = 20  # which leave nothing of any code


def scaled_bytes(tensors: dict[str, Weight], name: str, tile: tuple[int, int] | None) -> Weight:
    """One matrix or a stack, with a scale for each matrix, each row or, in FP8, each `tile`."""
    codes = tensors.pop(name)
    # DeepSeek's scales multiply too, whatever their name says.
    suffix = "_scale_inv" if f"{name}_scale_inv" in tensors else "_scale"
    scales = take(tensors, name + suffix, SCALE_TYPES)
    if len(codes.shape) < 2 or codes.columns % 32:
        raise ModelError(f"tensor {name} has shape {codes.shape}; rows must be a multiple of 32")
    type_name, height = ROW_FORMAT_OF[codes.type], codes.shape[-2]
    row_format = ROW_FORMATS[type_name]
    tile_rows, tile_columns = _tile_of(codes, scales, tile if codes.type == "F8_E4M3" else None)
    bands, tiles_in_band = -(-height // tile_rows), -(-codes.columns // tile_columns)

    def join(start: int, stop: int) -> Bytes:
        matrix, row = np.divmod(np.arange(start, stop), height)
        band = matrix * bands + row // tile_rows
        if scales.columns == tiles_in_band:
            values = _scale_rows(scales, int(band[0]), int(band[-1]) + 1)[band - band[0]]
        else:  # a flat vector of them
            values = _scale_rows(scales, 0, 1).reshape(-1, 1)[band]
        if tiles_in_band > 1 and tile_columns % row_format.values:
            by_block = values[:, np.arange(0, codes.columns, BLOCK) // tile_columns]
            return row_format.join(*_under_fewer_scales(name, codes.read(start, stop), by_block))
        if tiles_in_band > 1:
            values = values[:, np.arange(0, codes.columns, row_format.values) // tile_columns]
        return row_format.join(codes.read(start, stop), values)

    return computed(name, codes.shape, type_name, join, VALUES_PER_JOIN)


def _under_fewer_scales(name: str, codes: Bytes, scales: Floats) -> tuple[Bytes, Floats]:
    """Every four blocks take the largest of their scales, and their codes are halved to match.

    Only a code that falls among the subnormals is rounded, by at most 2^-10 of that scale.
    """
    fractions, exponents = np.frexp(scales)
    if (fractions != 0.5).any():
        raise ModelError(f"a scale of tensor {name} is not a power of two")
    firsts = np.arange(0, scales.shape[1], _FP8.values // BLOCK)
    largest = np.maximum.reduceat(exponents, firsts, axis=1)
    shifts = largest[:, np.arange(scales.shape[1]) * BLOCK // _FP8.values] - exponents
    tables = (shifts.clip(max=_MAX_HALVINGS) << 8).astype(np.uint16)[..., None]
    halved = _halved_codes().take(tables | codes.reshape(len(codes), -1, BLOCK))
    return halved.reshape(codes.shape), np.ldexp(np.float32(0.5), largest)


@cache
def _halved_codes() -> Bytes:
    """[halvings, code]: the nearest code, and of two the even one."""
    sizes = _FP8_LEVELS[:127]
    wanted = sizes * 0.5 ** np.arange(_MAX_HALVINGS + 1)[:, None]
    nearest = (abs(wanted[..., None] - sizes) + np.arange(127) % 2 * 2.0**-40).argmin(axis=2)
    positive = np.pad(nearest, ((0, 0), (0, 1)), constant_values=127)  # NaN stays
    return np.hstack([positive, positive | 128]).astype(np.uint8)


def scaled_table(codes: Weight, scales: Weight) -> Weight:
    """A table that is only read by row, as floats. It has one scale, or some for each row."""
    return replace(codes, type="F32", read=_Scaled(codes, scales))


@dataclass(frozen=True)
class _Scaled:
    codes: Weight
    scales: Weight

    def __call__(self, start: int, stop: int) -> Bytes:
        return self._floats(lambda part: part.read(start, stop))

    def gather(self, rows: NDArray[np.int64]) -> Bytes:
        return self._floats(lambda part: part.pick(rows))

    def announce(self, rows: NDArray[np.int64]) -> None:
        self.codes.announce(rows)
        if self.scales.rows > 1:
            self.scales.announce(rows)

    @cached_property
    def _only_scale(self) -> Floats:
        return _scale_rows(self.scales, 0, 1)

    def _floats(self, read: Callable[[Weight], Bytes]) -> Bytes:
        codes, scales = self.codes, self.scales
        decode = _FP8_LEVELS.take if codes.type == "F8_E4M3" else codes.dequantized
        runs = decode(read(codes)).reshape(-1, scales.columns, codes.columns // scales.columns)
        factors = _as_scales(scales, read(scales)) if scales.rows > 1 else self._only_scale
        return np.asarray(runs * factors[..., None]).reshape(-1, codes.columns).view(np.uint8)


def _tile_of(codes: Weight, scales: Weight, tile: tuple[int, int] | None) -> tuple[int, int]:
    *stack, height, width = codes.shape
    for rows, columns in filter(None, [(height, width), (1, width), tile]):
        grid = (*stack, -(-height // rows), -(-width // columns))
        if scales.shape == grid or (grid[-1] == 1 and scales.shape == (math.prod(grid),)):
            return rows, columns
    raise ModelError(
        f"tensor {scales.name} has shape {scales.shape}, which is not one scale for each"
        f" matrix, row or declared block of {codes.shape}"
    )


def _scale_rows(scales: Weight, start: int, stop: int) -> Floats:
    return _as_scales(scales, scales.read(start, stop))


def _as_scales(scales: Weight, rows: Bytes) -> Floats:
    if scales.type in FLOAT_TYPES:
        return scales.dequantized(rows)
    return np.ldexp(np.float32(1), rows.astype(np.int32) - 127, dtype="f4")


def fold_smoothing(tensors: dict[str, Weight]) -> None:
    """A down projection's input is silu(gate) * up, so dividing up's rows divides that input."""
    for name in [name for name in tensors if name.endswith(SMOOTHING) and ".ffn_down" in name]:
        up_name = name.removesuffix(SMOOTHING).replace(".ffn_down", ".ffn_up")
        up = take(tensors, up_name, ("W8A8",))
        divisors = take(tensors, name, FLOAT_TYPES, *up.shape[:-1])
        tensors[up_name] = _rows_divided(up, divisors)
        if (bias_name := up_name.removesuffix("weight") + "bias") in tensors:
            bias = take(tensors, bias_name, ("F32",), *divisors.shape)
            tensors[bias_name] = _values_divided(bias, divisors)


def _rows_divided(weight: Weight, divisors: Weight) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        rows = np.require(weight.read(start, stop), requirements="W")
        first, skipped = divmod(start, divisors.columns)
        values = divisors.read_floats(first, -(-stop // divisors.columns)).reshape(-1, 1)
        ROW_FORMATS[weight.type].scales(rows)[:] /= values[skipped:][: stop - start]
        return rows

    return replace(weight, read=read)


def _values_divided(bias: Weight, divisors: Weight) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        return (bias.read_floats(start, stop) / divisors.read_floats(start, stop)).view(np.uint8)

    return replace(bias, read=read)

"""Storage types beyond ggml's, in which quantized safetensors reach a back end.

Such a checkpoint keeps codes, scales and zero points in separate tensors. Joined into blocks along
each row, they can be cut, stacked and reordered like any other weight.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_SCALES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class RowFormat:
    """A block is a scale, a zero point byte if there is one, and codes from the low bits up."""

    values: int
    bits: int
    scale_type: str
    levels: Floats | None  # what each code stands for; None where blocks have a zero point

    @property
    def block_bytes(self) -> int:
        return self._block.itemsize

    def join(self, codes: Bytes, scales: NDArray[Any], zeros: Bytes | None = None) -> Bytes:
        """Rows from their packed codes and each block's header. A short last block is padded."""
        rows, width = len(codes), self._block["codes"].itemsize
        if missing := -codes.shape[1] % width:
            codes = np.pad(codes, ((0, 0), (0, missing)))
        blocks = np.empty((rows, codes.shape[1] // width), self._block)
        blocks["codes"] = codes.reshape(*blocks.shape, width)
        blocks["scale"] = scales.view(self._block["scale"])
        if self.levels is None:
            blocks["zero"] = zeros
        return blocks.view(np.uint8)

    def scales(self, rows: Bytes) -> NDArray[Any]:
        """A view of each block's scale, as it is stored."""
        return rows.view(self._block)["scale"]

    def dequantize(self, rows: Bytes) -> Floats:
        blocks, scales = rows.view(self._block), self.scales(rows)
        if self.scale_type == "BF16":
            scales = (scales.astype(np.uint32) << 16).view(np.float32)
        codes = bit_fields(blocks["codes"], self.bits)
        if self.levels is None:
            values = codes.astype(np.float32) - blocks["zero"][..., None]
        else:
            values = self.levels[codes]
        return np.asarray(values * scales[..., None], np.float32)

    @cached_property
    def _block(self) -> np.dtype[np.void]:
        zero = [("zero", "u1")] if self.levels is None else []
        codes = ("codes", "u1", (self.values * self.bits // 8,))
        return np.dtype([("scale", _SCALES[self.scale_type]), *zero, codes])


def bit_fields(packed: Bytes, bits: int) -> Bytes:
    """Widens the last axis, so that each field of `bits` bits has a byte, lowest first."""
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


def _e4m3_levels() -> Floats:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


ROW_FORMATS = {
    "FP8_128": RowFormat(128, 8, "F32", _e4m3_levels()),
    # All blocks of a row repeat its one scale. Activations get one scale a token.
    "W8A8": RowFormat(32, 8, "F32", np.arange(256).astype(np.int8).astype(np.float32)),
} | {
    f"{name}_{group}_{scale}": RowFormat(group, bits, scale, levels)
    for name, bits, levels in (
        ("Z2", 2, None),
        ("Z4", 4, None),
        ("S4", 4, np.arange(-8, 8, dtype=np.float32)),
    )
    for group in (32, 64, 128)
    for scale in ("F16", "BF16")
}

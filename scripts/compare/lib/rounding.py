"""Rounds a matrix to the nearest values of a safetensors format, with no search."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.row_formats import ROW_FORMATS, Floats
from synthetic.make_folder import GROUP

# The tensors that a module stores: each one's last name, type and values.
Parts = dict[str, tuple[str, NDArray[Any]]]


def awq_gemm(matrix: Floats, bits: int) -> Parts:
    top, per_word = 2**bits - 1, 32 // bits
    groups = matrix.T.reshape(-1, GROUP, len(matrix))
    low, high = np.minimum(groups.min(axis=1), 0), np.maximum(groups.max(axis=1), 0)
    scales = np.maximum((high - low) / top, 1e-7).astype(np.float16)
    zeros = np.rint(-low / scales).clip(0, top)
    codes = (np.rint(groups / scales[:, None]) + zeros[:, None]).clip(0, top)

    def words(values: Floats) -> NDArray[np.uint32]:
        even_then_odd = np.r_[0:per_word:2, 1:per_word:2]
        fields = values.reshape(-1, len(matrix) // per_word, per_word)[..., even_then_odd]
        return np.asarray(fields @ 2.0 ** (bits * np.arange(per_word)), np.uint32)

    return {
        "qweight": ("I32", words(codes)),
        "qzeros": ("I32", words(zeros)),
        "scales": ("F16", scales),
    }


def block_fp8(matrix: Floats) -> Parts:
    levels = ROW_FORMATS["FP8_128"].levels
    assert levels is not None
    finite = levels[:127]
    rows, columns = (np.arange(size) for size in matrix.shape)
    peaks = np.maximum.reduceat(np.abs(matrix), rows[::GROUP], axis=0)
    scales = np.maximum(np.maximum.reduceat(peaks, columns[::GROUP], axis=1) / finite[-1], 1e-20)
    magnitudes = np.abs(matrix) / scales[np.ix_(rows // GROUP, columns // GROUP)]
    codes = np.searchsorted((finite[:-1] + finite[1:]) / 2, magnitudes) + 128 * (matrix < 0)
    return {"weight": ("F8_E4M3", codes.astype(np.uint8)), "weight_scale_inv": ("F32", scales)}


ROUNDERS: dict[str, Callable[[Floats], Parts]] = {
    "awq": partial(awq_gemm, bits=4),
    "awq2": partial(awq_gemm, bits=2),
    "fp8": block_fp8,
}

"""A stack of small matrices, each transposed as it is read."""

import numpy as np

from runtime.checkpoint.views import piecewise
from runtime.graph.weight import FLOAT_TYPES, Bytes, Floats, Weight, block_size

_Q8_0_VALUES, _Q8_0_BYTES = block_size("Q8_0")


def transposed(name: str, source: Weight) -> Weight:
    """Floats are moved exactly. Quantized blocks run along rows, so those are encoded anew."""
    count, height, width = source.shape
    if source.type in FLOAT_TYPES:
        type_name = source.type
    else:
        type_name = "F16" if height % _Q8_0_VALUES else "Q8_0"

    def read(matrix: int, start: int, stop: int) -> Bytes:
        rows = (matrix * height, (matrix + 1) * height)
        if source.type in FLOAT_TYPES:
            values = source.read(*rows).view(f"u{block_size(type_name)[1]}")[:, start:stop]
            return values.T.copy().view(np.uint8)
        columns = source.read_floats(*rows)[:, start:stop]
        if type_name == "F16":
            return columns.T.astype(np.float16, order="C").view(np.uint8)
        return _columns_as_q8_0(columns)

    return piecewise(Weight(name, (count, width, height), type_name, source.read), width, read)


def _columns_as_q8_0(matrix: Floats) -> Bytes:
    """Quantizes before transposing: the maxima then vectorise, and only bytes are moved."""
    blocks = matrix.reshape(-1, _Q8_0_VALUES, matrix.shape[1])  # [block, value, column]
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    scaled = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=scales > 1e-30)
    packed = np.empty((matrix.shape[1], len(blocks), _Q8_0_BYTES), np.uint8)
    packed[..., :2].view(np.float16)[:] = scales.transpose(2, 0, 1)
    packed[..., 2:].view(np.int8)[:] = np.rint(scaled, out=scaled).astype("i1").transpose(2, 0, 1)
    return packed.reshape(len(packed), -1)

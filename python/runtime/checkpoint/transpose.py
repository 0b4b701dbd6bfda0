"""A stack of small matrices, each transposed as it is read."""

import numpy as np

from runtime import _native
from runtime.checkpoint.views import piecewise
from runtime.graph.codebooks import FORMATS, codebook_of
from runtime.graph.ggml_types import GGML_TYPES
from runtime.graph.weight import BLOCK, FLOAT_TYPES, Bytes, Floats, Weight, block_size


def transposed(name: str, source: Weight) -> Weight:
    """Floats are moved exactly. Quantized blocks run along rows, so those are encoded anew."""
    count, height, width = source.shape
    encoded_as = "F16" if height % BLOCK else "Q8_0"
    type_name = source.type if source.type in FLOAT_TYPES else encoded_as

    def read(matrix: int, start: int, stop: int) -> Bytes:
        rows = (matrix * height, (matrix + 1) * height)
        if source.type in FLOAT_TYPES:
            values = source.read(*rows).view(f"u{block_size(type_name)[1]}")[:, start:stop]
            return values.T.copy().view(np.uint8)
        columns = _decoded(source, *rows)[:, start:stop]
        if type_name == "F16":
            return columns.T.astype(np.float16, order="C").view(np.uint8)
        return _native.columns_as_q8_0(columns)

    return piecewise(Weight(name, (count, width, height), type_name, source.read), width, read)


def _decoded(weight: Weight, start: int, stop: int) -> Floats:
    """Natively where possible: a large model has thousands of these, and start-up waits."""
    if weight.type not in GGML_TYPES or weight.type not in FORMATS:
        return weight.read_floats(start, stop)
    data = weight.read(start, stop)
    return _native.decode(FORMATS[weight.type], weight.columns, codebook_of(weight.type), data)

"""The storage types that have kernels, and their lookup tables, which come from `gguf`."""

from functools import cache
from typing import Any

import gguf.quants
import numpy as np

from runtime import _native
from runtime.errors import ModelError
from runtime.graph import Weight

FORMATS = {format.name: format for format in _native.all_formats()}


def format_of(weight: Weight) -> _native.Format:
    if weight.type not in FORMATS:
        raise ModelError(f"tensor {weight.name} is of type {weight.type}, which has no kernel")
    return FORMATS[weight.type]


@cache
def codebook_of(type_name: str) -> _native.Codebook | None:
    """The tables as cpp/quant/forms.h lays them out."""
    if not FORMATS[type_name].needs_codebook:
        return None
    tables: Any = getattr(gguf.quants, "IQ4_NL" if type_name == "IQ4_XS" else type_name)
    if hasattr(tables, "kvalues"):
        values, grid = np.array(tables.kvalues), np.zeros(0)
    else:
        tables.init_grid()
        levels = np.array(tables.grid_map)
        nibbles = np.searchsorted(levels, tables.grid.reshape(tables.grid_shape))
        column = np.arange(nibbles.shape[1])
        grid = (nibbles << (column % 4 * 8 + column // 4 * 4)).sum(axis=1)
        levels = np.resize(levels, 8)
        # IQ1's sign is that of an offset of one eighth, so its codes count eighths.
        signed = (8 * levels + 1, 8 * levels - 1) if hasattr(tables, "delta") else (levels, -levels)
        values = np.concatenate(signed)
    codes = values + FORMATS[type_name].zero
    return _native.Codebook(codes.astype(np.int32), grid.astype(np.int32))

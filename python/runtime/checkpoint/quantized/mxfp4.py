"""Experts whose MXFP4 codes and exponents a folder keeps apart, as ggml's blocks."""

from dataclasses import replace

import numpy as np

from runtime.checkpoint.quantized.parts import VALUES_PER_JOIN, take
from runtime.checkpoint.views import computed
from runtime.errors import ModelError
from runtime.graph.weight import Bytes, Weight

_CODE_BYTES = 16  # in a block of 32 values


def join_mxfp4(tensors: dict[str, Weight]) -> dict[str, Weight]:
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        if name in tensors:
            raise ModelError(f"tensor {name} is stored in two forms")
        codes = take(tensors, f"{name}_blocks", ("U8",), None, None, None, _CODE_BYTES)
        exponents = take(tensors, f"{name}_scales", ("U8", "F8_E8M0"), *codes.shape[:-1])
        tensors[name] = _joined(replace(codes, name=name), exponents)
    return tensors


def packed_mxfp4(codes: Weight, exponents: Weight) -> Weight:
    """From rows of codes, two in a byte, and rows with an exponent for every 32 of them."""
    if codes.shape != (*exponents.shape[:-1], _CODE_BYTES * exponents.columns):
        raise ModelError(f"tensor {exponents.name} has not one exponent for every 32 codes")

    def blocks(start: int, stop: int) -> Bytes:
        rows = codes.read(start // exponents.columns, stop // exponents.columns)
        return rows.reshape(-1, _CODE_BYTES)

    return _joined(replace(codes, read=blocks), exponents)


def _joined(codes: Weight, exponents: Weight) -> Weight:
    """A folder's byte `j` holds values 2j and 2j + 1; ggml's holds values j and j + 16."""
    per_row = exponents.columns

    def join(start: int, stop: int) -> Bytes:
        # Each byte widens to two, one for each of its values.
        wide = codes.read(start * per_row, stop * per_row).astype("<u2")
        values = ((wide | wide << 4) & 0x0F0F).view("<u8")  # [blocks, 4 words of 8 values]
        blocks = np.empty(len(values), [("exponent", "u1"), ("low", "<u8"), ("high", "<u8")])
        blocks["exponent"] = exponents.read(start, stop).ravel()
        blocks["low"] = values[:, 0] | values[:, 2] << 4
        blocks["high"] = values[:, 1] | values[:, 3] << 4
        return blocks.view(np.uint8).reshape(stop - start, -1)

    shape = (*exponents.shape[:-1], 2 * _CODE_BYTES * per_row)
    return computed(codes.name, shape, "MXFP4", join, VALUES_PER_JOIN)

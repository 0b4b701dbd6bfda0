"""Folds a GGUF's `.scale` tensors into their weights.

llama.cpp's converter writes them beside NVFP4 and F8_E4M3, and its quantizer keeps them beside
whatever it makes of those.
"""

import numpy as np

from runtime.checkpoint.layer import Tensors
from runtime.checkpoint.layout import HARMLESS_EXTRA, LOOKUP_TABLE
from runtime.checkpoint.quantized.eight_bit import scaled_table
from runtime.checkpoint.quantized.nvfp4 import scaled_nvfp4, scales_by_row
from runtime.checkpoint.quantized.parts import VALUES_PER_JOIN, take
from runtime.checkpoint.views import computed
from runtime.errors import ModelError
from runtime.graph.ops.basic import expect_shape
from runtime.graph.row_formats import ROW_FORMATS
from runtime.graph.weight import FLOAT_TYPES, Bytes, Weight, block_size

# Where the halves that scale a block begin, and how many there are.
_HALVES = {"Q2_K": (80, 2), "Q3_K": (108, 1), "Q6_K": (208, 1), "TQ1_0": (52, 1), "TQ2_0": (64, 1)}
_HALVES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))
_HALVES |= dict.fromkeys(("Q1_0", "Q2_0", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0, 1))
_HALVES |= dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (0, 1))
_ONE = Weight("one", (1,), "F32", lambda start, stop: np.ones((1, 1), "f4").view(np.uint8))


def with_scales_folded(stored: Tensors) -> Tensors:
    """Activations are scaled as they come, so any `.input_scale` is dropped."""
    tensors = dict(stored)
    for name, weight in stored.items():
        stem = name.removesuffix(".weight")
        if HARMLESS_EXTRA.fullmatch(name):
            continue
        if stem == name:
            if weight.type == "F8_E4M3":
                raise ModelError(f"tensor {name} is of type F8_E4M3, which only a weight may have")
            continue
        tensors.pop(f"{stem}.input_scale", None)
        if f"{stem}.scale" in stored and not _scale_is_the_routers(stem, stored):
            tensors[name] = _scaled(weight, take(tensors, f"{stem}.scale", FLOAT_TYPES))
        elif weight.type == "F8_E4M3":
            tensors[name] = _scaled(weight, _ONE)
    return tensors


def _scale_is_the_routers(stem: str, tensors: Tensors) -> bool:
    """Some routers scale their input, and each expert's output. The wiring reads those."""
    if stem.endswith(".ffn_down_exps") and tensors[f"{stem}.weight"].type not in (
        "NVFP4",
        "F8_E4M3",
    ):
        return stem.replace("_down_", "_up_") + ".scale" not in tensors
    return stem.endswith(".ffn_gate_inp")


def _scaled(weight: Weight, scale: Weight) -> Weight:
    if weight.type == "NVFP4":
        return scaled_nvfp4(weight, scale)
    if weight.name == LOOKUP_TABLE and (weight.type == "F8_E4M3" or scale.shape == (1,)):
        expect_shape(scale, 1)
        return scaled_table(weight, scale)
    scales = scales_by_row(weight, scale)

    def in_bytes(start: int, stop: int) -> Bytes:
        return ROW_FORMATS["FP8_128"].join(weight.read(start, stop), scales(start, stop))

    def in_floats(start: int, stop: int) -> Bytes:
        return (weight.read_floats(start, stop) * scales(start, stop)).view(np.uint8)

    def in_blocks(start: int, stop: int) -> Bytes:
        rows, (first, count) = np.array(weight.read(start, stop)), _HALVES[weight.type]
        blocks = rows.reshape(len(rows), -1, block_size(weight.type)[1])
        halves = blocks[..., first : first + 2 * count].view(np.float16)
        halves[:] = halves * scales(start, stop)[..., None]
        return rows

    if weight.type == "F8_E4M3":
        if weight.columns % 32:
            raise ModelError(
                f"tensor {weight.name} has shape {weight.shape}; rows must be a multiple of 32"
            )
        type_name, read = "FP8_128", in_bytes
    elif weight.type in FLOAT_TYPES:
        type_name, read = "F32", in_floats
    elif weight.type in _HALVES:
        type_name, read = weight.type, in_blocks
    else:
        raise ModelError(
            f"tensor {scale.name} cannot be folded into {weight.type}; get the model in another"
            " type, or in the FP8 that this was made from"
        )
    return computed(weight.name, weight.shape, type_name, read, VALUES_PER_JOIN)

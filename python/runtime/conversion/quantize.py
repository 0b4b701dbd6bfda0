"""Changing the storage type of tensors as they are read."""

import re
from dataclasses import dataclass, replace

import gguf
import numpy as np

from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.layout import LOOKUP_TABLE, stays_float32
from runtime.checkpoint.views import computed
from runtime.conversion.k_quants import K_QUANTS
from runtime.graph.weight import FLOAT_TYPES, Bytes, Weight, block_size

_VALUES_PER_TASK = 1 << 17  # keeps numpy's temporaries in the cache
_SENSITIVE = re.compile(r"blk\.(\d+)\.(attn_v|ffn_down(_exps|_shexp)?)\.weight")


@dataclass(frozen=True)
class Recipe:
    file_type: gguf.LlamaFileType
    usual: str
    head: str | None = None
    sensitive: str | None = None  # for the value and down projections of half the layers


RECIPES = {
    "q8_0": Recipe(gguf.LlamaFileType.MOSTLY_Q8_0, "Q8_0"),
    "q4_0": Recipe(gguf.LlamaFileType.MOSTLY_Q4_0, "Q4_0", head="Q8_0"),
    "q4_k_m": Recipe(gguf.LlamaFileType.MOSTLY_Q4_K_M, "Q4_K", head="Q6_K", sensitive="Q6_K"),
    "f16": Recipe(gguf.LlamaFileType.MOSTLY_F16, "F16"),
    "bf16": Recipe(gguf.LlamaFileType.MOSTLY_BF16, "BF16"),
    "f32": Recipe(gguf.LlamaFileType.ALL_F32, "F32"),
}
# What stands in for a type whose blocks do not divide a tensor's rows.
_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0", "Q8_0": "F16", "Q5_0": "F16", "Q4_0": "F16"}


def quantized(checkpoint: Checkpoint, type_name: str, *, tables: bool = True) -> Checkpoint:
    """The same model, with each tensor encoded by the named recipe whenever it is read.

    Lookup `tables` are never loaded, so only a file gains by encoding them.
    """
    if not (recipe := RECIPES.get(type_name.lower())):
        raise ValueError(f"cannot quantize to {type_name!r}; choose from {', '.join(RECIPES)}")
    tensors = {
        name: encoded(weight, _type_for(recipe, checkpoint, name))
        if tables or name != LOOKUP_TABLE
        else weight
        for name, weight in checkpoint.tensors.items()
    }
    labels = {
        "general.file_type": int(recipe.file_type),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    return replace(checkpoint, metadata={**checkpoint.metadata, **labels}, tensors=tensors)


def _is_sensitive(checkpoint: Checkpoint, name: str) -> bool:
    """The layers that a Q4_K_M file favours: the outer eighths, and every third between them."""
    if not (match := _SENSITIVE.fullmatch(name)):
        return False
    layer, layers = int(match[1]), checkpoint.settings.integer("block_count")
    return layer not in range(layers // 8, 7 * layers // 8) or (layer - layers // 8) % 3 == 2


def _type_for(recipe: Recipe, checkpoint: Checkpoint, name: str) -> str:
    weight = checkpoint.tensors[name]
    if name.endswith("tid2eid.weight"):
        return "I32"  # the numbers of experts, which llama.cpp takes in no other type
    if stays_float32(name, weight):
        return "F32"
    if weight.type == "MXFP4" and recipe.usual not in FLOAT_TYPES:
        return weight.type  # as trained: another quantization could only be larger or worse
    head = "output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight"
    chosen = recipe.usual
    if recipe.head and name == head:
        chosen = recipe.head
    elif recipe.sensitive and _is_sensitive(checkpoint, name):
        chosen = recipe.sensitive
    while weight.columns % block_size(chosen)[0]:
        chosen = _FALLBACKS[chosen]
    return chosen


def encoded(source: Weight, type_name: str) -> Weight:
    if source.type == type_name:
        return source

    def encode(start: int, stop: int) -> Bytes:
        # As one long row: `gguf` pays a fixed price for every 16.
        floats = source.read_floats(start, stop).reshape(1, -1)
        if type_name in K_QUANTS:
            blocks = K_QUANTS[type_name](floats)
        elif type_name == "I32":
            blocks = floats.astype(np.int32).view(np.uint8)
        else:
            blocks = gguf.quantize(floats, gguf.GGMLQuantizationType[type_name])
        return blocks.view(np.uint8).reshape(stop - start, -1)

    return computed(source.name, source.shape, type_name, encode, _VALUES_PER_TASK)

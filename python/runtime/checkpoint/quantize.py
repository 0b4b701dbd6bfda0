"""Changing the storage type of tensors as they are read."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import gguf
import numpy as np

from runtime.checkpoint.checkpoint import Checkpoint
from runtime.graph.weight import Bytes, Weight, block_size

_VALUES_PER_TASK = 1 << 17  # keeps numpy's temporaries in the cache
_MAX_THREADS = 8  # more only queue for the interpreter's lock


@dataclass(frozen=True)
class Recipe:
    file_type: gguf.LlamaFileType
    usual: str
    finer: dict[str, str] = field(default_factory=dict)  # pattern of tensor names -> type


RECIPES = {
    "q8_0": Recipe(gguf.LlamaFileType.MOSTLY_Q8_0, "Q8_0"),
    "q4_0": Recipe(gguf.LlamaFileType.MOSTLY_Q4_0, "Q4_0", {r"output\.weight": "Q8_0"}),
    "f16": Recipe(gguf.LlamaFileType.MOSTLY_F16, "F16"),
    "bf16": Recipe(gguf.LlamaFileType.MOSTLY_BF16, "BF16"),
    "f32": Recipe(gguf.LlamaFileType.ALL_F32, "F32"),
}
# What stands in for a type whose blocks do not divide a tensor's rows.
_FALLBACKS = {"Q8_0": "F16", "Q4_0": "F16"}


def quantized(checkpoint: Checkpoint, type_name: str) -> Checkpoint:
    """The same model, with each tensor encoded by the named recipe whenever it is read."""
    if not (recipe := RECIPES.get(type_name.lower())):
        raise ValueError(f"cannot quantize to {type_name!r}; choose from {', '.join(RECIPES)}")
    head = "output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight"
    tensors = {
        name: encoded(weight, _type_for(recipe, "output.weight" if name == head else name, weight))
        for name, weight in checkpoint.tensors.items()
    }
    labels = {
        "general.file_type": int(recipe.file_type),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    return replace(checkpoint, metadata={**checkpoint.metadata, **labels}, tensors=tensors)


def stays_float32(name: str, weight: Weight) -> bool:
    """Norms, biases and routers: small, and an error in them is costly."""
    return len(weight.shape) == 1 or name.endswith(".ffn_gate_inp.weight")


def _type_for(recipe: Recipe, name: str, weight: Weight) -> str:
    if stays_float32(name, weight):
        return "F32"
    matches = (kind for pattern, kind in recipe.finer.items() if re.fullmatch(pattern, name))
    chosen = next(matches, recipe.usual)
    while weight.columns % block_size(chosen)[0]:
        chosen = _FALLBACKS[chosen]
    return chosen


def encoded(source: Weight, type_name: str) -> Weight:
    if source.type == type_name:
        return source
    layout = replace(source, type=type_name)
    kind = gguf.GGMLQuantizationType[type_name]
    step = max(1, _VALUES_PER_TASK // source.columns)

    def read(start: int, stop: int) -> Bytes:
        rows = np.empty((stop - start, layout.row_bytes), np.uint8)

        def encode(first: int) -> None:
            floats = source.read_floats(start + first, min(start + first + step, stop))
            # As one long row: `gguf` pays a fixed price for every 16.
            blocks = gguf.quantize(floats.reshape(1, -1), kind)
            rows[first : first + step] = blocks.view(np.uint8).reshape(len(floats), -1)

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
            list(pool.map(encode, range(0, len(rows), step)))
        return rows

    return replace(layout, read=read)

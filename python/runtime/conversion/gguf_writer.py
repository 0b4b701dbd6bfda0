"""Streams a checkpoint into a GGUF file, a few megabytes at a time."""

import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.layout import as_stored
from runtime.checkpoint.views import pieces
from runtime.errors import ModelError
from runtime.graph.weight import FLOAT_TYPES, Weight
from runtime.partial import PartialFile
from runtime.progress import Progress

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_Type = gguf.GGUFValueType


def write_gguf(checkpoint: Checkpoint, output: PartialFile, progress: Progress | None) -> None:
    tensors = as_stored(checkpoint)
    total, done = sum(weight.nbytes for weight in tensors.values()), 0
    output.expect_room(total)
    _write_header(checkpoint, tensors, output)
    output.file.write(bytes(-output.size % _ALIGNMENT))
    for weight in tensors.values():
        for piece in pieces(weight):
            done += output.file.write(piece.data)
            if progress:
                progress("Converting", done, total)
        output.file.write(bytes(-weight.nbytes % _ALIGNMENT))
    output.finish()


def _write_header(model: Checkpoint, tensors: Mapping[str, Weight], output: PartialFile) -> None:
    writer = gguf.GGUFWriter(output.path, model.architecture)
    required = {"general.alignment": _ALIGNMENT}
    if any(weight.type not in FLOAT_TYPES for weight in tensors.values()):
        required["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    for key, value in {**model.metadata, **required}.items():
        if key != "general.architecture" and value != []:
            writer.add_key_value(key, value, *_value_types(key, value))
    for name, weight in tensors.items():
        kind = gguf.GGMLQuantizationType[weight.type]
        writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), weight.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _value_types(key: str, value: Any) -> tuple[_Type, _Type | None]:
    """llama.cpp insists on exact types: counts are unsigned, and arrays of integers signed."""
    items = value if isinstance(value, list) else [value]
    if isinstance(items[0], list):
        raise ModelError(f"the key {key} holds nested arrays, which llama.cpp does not read")
    kind = _Type.get_type(items[0])
    if key.endswith((".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes")):
        kind = _Type.UINT64
    elif kind == _Type.INT32 and not key.endswith(".candidate_source_layer"):
        low, high = min(items), max(items)
        fits_unsigned = low >= 0 and high < 2**32
        if fits_unsigned and (items is not value or high >= 2**31):
            kind = _Type.UINT32
        elif low < -(2**31) or high >= 2**31:
            kind = _Type.INT64 if low < 0 else _Type.UINT64
    elif kind == _Type.FLOAT32 and any(_LARGEST_FLOAT < abs(item) < math.inf for item in items):
        kind = _Type.FLOAT64
    return (_Type.ARRAY, kind) if items is value else (kind, None)

"""A model's multi-token-prediction (MTP) head, as a GGUF holds it: blocks after the model's own."""

from dataclasses import replace

import numpy as np

from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.layer import Layer, by_layer, layer_and_name
from runtime.graph.weight import Bytes, Weight

_OF_A_HEAD = {
    "attention.compress_ratios": 0,
    "attention.indexer.types": True,
    "attention.recurrent_layers": False,
    "attention.sliding_window_pattern": True,
}
_AS_IN_A_WINDOW = (  # or as in the last layer, if none has a window
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "swiglu_clamp_exp",
    "swiglu_clamp_shexp",
)


def with_head_keys(model: Checkpoint, blocks: int = 1) -> Keys:
    """The metadata, with each list of layers long enough for the head's blocks too."""
    metadata, prefix = dict(model.metadata), model.settings.prefix
    layers = model.settings.integer("block_count")
    slides = metadata.get(f"{prefix}attention.sliding_window_pattern")
    like = slides.index(True) if isinstance(slides, list) and True in slides else -1
    fixed = dict(_OF_A_HEAD)
    if f"{prefix}attention.recurrent_layers" in metadata:  # where 0 marks those, and not a window
        del fixed["attention.compress_ratios"]
    for key in (*_OF_A_HEAD, *_AS_IN_A_WINDOW):
        if isinstance(listed := metadata.get(prefix + key), list) and len(listed) == layers:
            own = listed[like]
            if not (own or key.startswith("swiglu")):  # that layer is of another kind
                own = next(filter(None, reversed(listed)), own)
            metadata[prefix + key] = listed + [fixed.get(key, own)] * blocks
    return metadata


def with_head_stored(model: Checkpoint) -> Checkpoint:
    """For writing: the head's blocks are among the tensors, and are counted."""
    head, prefix = by_layer(model.head(), model.settings, _join_projections), model.settings.prefix
    blocks = len({layer_and_name(name)[0] for name in head} - {None})
    if not blocks:
        return model
    metadata = with_head_keys(model, blocks) | {
        f"{prefix}block_count": model.settings.integer("block_count") + blocks,
        f"{prefix}nextn_predict_layers": blocks,
    }
    if (key := f"{prefix}attention.indexer.types") in metadata:
        metadata[key] = model.metadata[key]  # llama.cpp refuses this one list with the head in it
    return replace(model, metadata=metadata, tensors={**model.tensors, **head}, head=dict)


def is_head_alone(file: Checkpoint) -> bool:
    return not any(name.startswith("blk.") for name in file.tensors) and bool(file.head())


def _join_projections(layer: Layer) -> None:
    """DeepSeek V4's and Qwen4's folders have one for the embedding and one for the hidden state."""
    if "nextn.e_proj.weight" not in layer.tensors:
        return
    parts = [layer.tensors.pop(f"nextn.{part}_proj.weight") for part in "eh"]

    def read(start: int, stop: int) -> Bytes:
        return np.hstack([part.read_floats(start, stop) for part in parts]).view(np.uint8)

    name, shape = "nextn.eh_proj.weight", (parts[0].rows, sum(part.columns for part in parts))
    layer.add(name, Weight(layer.prefix + name, shape, "F32", read))

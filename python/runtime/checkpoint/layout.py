"""Undoes the ways in which files fuse, scatter and pad out tensors, so that wiring sees one form.

In that form attention's Q, K and V are separate, experts are stacked with gate and up apart, and
the second norm of a layer is `ffn_norm`. A family's `Conventions` add its own rules.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from runtime.checkpoint import views
from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.conventions import Conventions
from runtime.checkpoint.head import with_head_keys
from runtime.checkpoint.layer import Layer, Tensors, by_layer, layer_and_name
from runtime.checkpoint.quantized.eight_bit import fold_smoothing
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.spellings import respelled
from runtime.errors import ModelError
from runtime.graph import Weight

LOOKUP_TABLE = "per_layer_token_embd.weight"  # which is only ever read by row
_ONE_EXPERT = re.compile(r"(ffn_(?:gate|up|down))\.(\d{1,9})(\.weight\w*)")
_SMALL_MATRICES = re.compile(
    r".*(\.bias|ssm_[ad]|(ffn_gate_inp(_shexp)?|conv1d(_[qkv])?|hc_(\w+_)?fn|_ape|tid2eid)\.weight)"
    r"|conf_proj\.weight|.*\.(indexer\.proj|ssm_norm|engram_gate)\.weight"
)
# In either naming: vision, audio and drafting modules, rotary tables, scales for FP8 caches.
HARMLESS_EXTRA = re.compile(
    r"(model\.)?(v|a|mm|mtp|mtp_layers|visual|vision_tower|mm_projector|multi_modal_projector)\..*"
    r"|(model\.)?(vision_(model|embedder|encoder)|vit_large_projector|embed_(vision|audio))\..*"
    r"|(model\.)?(audio_(tower|encoder)|speech_embeddings)\..*"
    r"|(vision_(encoder|language_adapter)|pre_mm_projector_norm|patch_merger|mtp_\w+)\..*"
    r"|(vision|aligner|patch_merge_mlp)\..*|image_[\w.]+|output_extra\.weight"
    r"|.*\.(attn_rot_embd(\.weight)?|inv_freq|cos_cached|sin_cached|(k|v|kv)_scale)"
)


def stays_float32(name: str, weight: Weight) -> bool:
    """Norms, biases, routers, convolutions and the like: small, and an error in them is costly."""
    return len(weight.shape) == 1 or bool(_SMALL_MATRICES.fullmatch(name))


def normalized(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.tensors:
        return checkpoint
    checkpoint = respelled(checkpoint)
    metadata, family = dict(checkpoint.metadata), checkpoint.conventions
    settings = replace(checkpoint.settings, values=metadata)
    tensors, drafting = _without_extras(dict(checkpoint.tensors), settings, metadata)
    tensors = by_layer(tensors, settings, partial(_normalize, family))
    fold_smoothing(tensors)
    before = replace(checkpoint, metadata=dict(metadata))

    def head() -> Tensors:
        longer = replace(settings, values=with_head_keys(before))
        return by_layer(drafting or before.head(), longer, partial(_normalize, family))

    metadata |= {settings.prefix + k: v for k, v in family.arranged_keys(settings).items()}
    return replace(checkpoint, metadata=metadata, tensors=tensors, head=head)


def as_stored(model: Checkpoint) -> Tensors:
    """The tensors that a GGUF of the model holds, under its names."""

    def restore(layer: Layer) -> None:
        for name in model.conventions.derived:
            layer.tensors.pop(name, None)
        for name, stored in model.conventions.gguf_names.items():
            if name in layer.tensors:
                layer.add(stored, layer.tensors.pop(name))

    return by_layer(dict(model.tensors), model.settings, restore)


def unfused(model: Checkpoint, name: str, weight: Weight) -> Tensors:
    """Cuts a matrix between rows as the model's tensor of that name was, or would have been."""
    if name in model.tensors:
        return {name: weight}
    return by_layer({name: weight}, model.settings, partial(_normalize, model.conventions))


def _without_extras(
    tensors: Tensors, settings: Settings, metadata: dict[str, Any]
) -> tuple[Tensors, Tensors]:
    """The model's tensors, and those of the last `nextn_predict_layers` blocks, its MTP head.

    Early files of DeepSeek V4 have the key, but neither hold nor count those blocks. Their last
    blocks are the model's own, and so have no `nextn` tensors.
    """
    drafting = range(0)
    if extra := settings.integer("nextn_predict_layers", 0):
        blocks = settings.integer("block_count", least=extra + 1)
        drafting = range(blocks - extra, blocks)
        parts = map(layer_and_name, tensors)
        held = [name for layer, name in parts if layer is not None and layer in drafting]
        if held and not any(name.startswith("nextn.") for name in held):
            drafting = range(blocks, blocks)
        metadata[settings.prefix + "block_count"] = drafting.start
        del metadata[settings.prefix + "nextn_predict_layers"]

    own: Tensors = {}
    head: Tensors = {}
    for name, weight in tensors.items():
        layer, _ = layer_and_name(name)
        if not HARMLESS_EXTRA.fullmatch(name):
            (head if layer is not None and layer in drafting else own)[name] = weight
    return own, head


def _normalize(family: Conventions, layer: Layer) -> None:
    if not layer.prefix:
        return
    for name, stored in family.gguf_names.items():
        if stored in layer.tensors:
            layer.add(name, layer.tensors.pop(stored))
    _stack_experts(layer)
    family.arrange(layer)
    for kind in ("exps", "shexp"):
        if fused := layer.tensors.get(name := f"ffn_gate_up_{kind}.weight"):
            half = fused.shape[-2:][0] // 2
            layer.split(name, {f"ffn_{part}_{kind}.weight": half for part in ("gate", "up")})


def _stack_experts(layer: Layer) -> None:
    stacks: dict[tuple[str, str], dict[int, Weight]] = defaultdict(dict)
    for name in list(layer.tensors):
        if match := _ONE_EXPERT.fullmatch(name):
            stacks[match[1], match[3]][int(match[2])] = layer.tensors.pop(name)
    for (stem, suffix), experts in stacks.items():
        if missing := [index for index in range(len(experts)) if index not in experts]:
            raise ModelError(f"tensor {layer.prefix}{stem}.{missing[0]}{suffix} is missing")
        name, ordered = f"{stem}_exps{suffix}", [experts[i] for i in range(len(experts))]
        layer.add(name, views.stacked(layer.prefix + name, ordered))

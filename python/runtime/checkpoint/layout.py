"""Undoes the ways in which files fuse, scatter and pad out tensors, so that wiring sees one form.

In that form attention's Q, K and V are separate, experts are stacked with gate and up apart, latent
attention has llama.cpp's split layout plus `KEY_UP_BY_ROWS`, a delta net has `attn_qkv` and
`attn_gate`, and the second norm of a layer is `ffn_norm`.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.checkpoint import views
from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.quantized.eight_bit import fold_smoothing
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.transpose import transposed
from runtime.errors import ModelError
from runtime.graph import Weight

# `attn_k_b` with each head transposed, [heads, plain, latent]. No file has this name.
KEY_UP_BY_ROWS = "attn_k_b_t"

# Architectures whose attention has a gate, which follows each head's query in `attn_q`.
WITH_DELTA_NETS = ("qwen3next", "qwen35moe")
_WITH_POST_ATTENTION_NORM = ("glm4moe", "gpt-oss", *WITH_DELTA_NETS)

Tensors = dict[str, Weight]

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,9})(\.weight\w*)")
_SMALL_MATRICES = (".bias", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "ssm_conv1d.weight")
# In either naming: vision, audio and drafting modules, rotary tables, scales for FP8 caches.
HARMLESS_EXTRA = re.compile(
    r"(model\.)?(v|a|mm|mtp|visual|vision_tower|mm_projector|multi_modal_projector)\..*"
    r"|.*\.(attn_rot_embd(\.weight)?|inv_freq|cos_cached|sin_cached|(k|v|kv)_scale)"
)


def name_in_files(architecture: str, name: str) -> str:
    """What GGUF calls a tensor of the normal form."""
    if architecture in _WITH_POST_ATTENTION_NORM:
        return name.replace(".ffn_norm.", ".post_attention_norm.")
    return name


def stays_float32(name: str, weight: Weight) -> bool:
    """Norms, biases, routers and convolutions: small, and an error in them is costly."""
    return len(weight.shape) == 1 or name.endswith(_SMALL_MATRICES)


def normalized(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.tensors:
        return checkpoint
    metadata = dict(checkpoint.metadata)
    settings = replace(checkpoint.settings, values=metadata)
    tensors = _without_extras(dict(checkpoint.tensors), settings, metadata)
    _stack_experts(tensors)
    for name in list(tensors):
        plain = name.replace(".post_attention_norm.", ".ffn_norm.")
        if plain != name == name_in_files(checkpoint.architecture, plain):
            _add(tensors, {plain: tensors.pop(name)})
        if match := _IN_LAYER.fullmatch(name):
            _unfuse(tensors, match[2], f"blk.{match[1]}.", settings.at_layer(int(match[1])))
    fold_smoothing(tensors)
    if any(KEY_UP_BY_ROWS in name for name in tensors):
        metadata |= _split_latent_keys(settings)
    return replace(checkpoint, metadata=metadata, tensors=tensors)


def unfused(model: Checkpoint, name: str, weight: Weight) -> Tensors:
    """Cuts a matrix between rows as the model's tensor of that name was, or would have been."""
    tensors = {name: weight}
    if name not in model.tensors and (match := _IN_LAYER.fullmatch(name)):
        _unfuse(tensors, match[2], f"blk.{match[1]}.", model.settings.at_layer(int(match[1])))
    return tensors


def _without_extras(tensors: Tensors, settings: Settings, metadata: dict[str, Any]) -> Tensors:
    """The last `nextn_predict_layers` blocks only draft tokens, and may be absent."""
    drafting = range(0)
    if extra := settings.integer("nextn_predict_layers", 0):
        blocks = settings.integer("block_count", least=extra + 1)
        drafting = range(blocks - extra, blocks)
        metadata[settings.prefix + "block_count"] = drafting.start
        del metadata[settings.prefix + "nextn_predict_layers"]

    def is_extra(name: str) -> bool:
        match = _IN_LAYER.fullmatch(name)
        return bool(HARMLESS_EXTRA.fullmatch(name) or (match and int(match[1]) in drafting))

    return {name: weight for name, weight in tensors.items() if not is_extra(name)}


def _add(tensors: Tensors, new: Tensors) -> None:
    if repeated := tensors.keys() & new.keys():
        raise ModelError(f"tensor {min(repeated)} is stored in two forms")
    tensors |= new


def _stack_experts(tensors: Tensors) -> None:
    stacks: dict[tuple[str, str], dict[int, Weight]] = defaultdict(dict)
    for name in list(tensors):
        if match := _ONE_EXPERT.fullmatch(name):
            stacks[match[1], match[3]][int(match[2])] = tensors.pop(name)
    for (stem, suffix), experts in stacks.items():
        if missing := [index for index in range(len(experts)) if index not in experts]:
            raise ModelError(f"tensor {stem}.{missing[0]}{suffix} is missing")
        name = f"{stem}_exps{suffix}"
        _add(tensors, {name: views.stacked(name, [experts[i] for i in range(len(experts))])})


def _unfuse(tensors: Tensors, role: str, layer: str, settings: Settings) -> None:
    stem, _, suffix = role.partition(".")
    if role == "ssm_in.weight":
        return _add(tensors, _delta_net_inputs(tensors.pop(layer + role), layer, settings))
    is_attention = f"{layer}ssm_conv1d.weight" not in tensors
    if stem == "attn_qkv" and suffix in ("weight", "bias") and is_attention:
        sizes = _qkv_sizes(settings)
    elif role in ("ffn_gate_up_exps.weight", "ffn_gate_up_shexp.weight"):
        half = tensors[layer + role].shape[-2:][0] // 2
        sizes = {stem.replace("gate_up", part): half for part in ("gate", "up")}
    else:
        if role == "attn_kv_a_mqa.weight":
            _arrange_up_projections(tensors, layer, settings)
        return
    named = {f"{layer}{part}.{suffix}": size for part, size in sizes.items()}
    _add(tensors, views.split(tensors.pop(layer + role), named))


def _qkv_sizes(settings: Settings) -> dict[str, int]:
    heads = settings.integer("attention.head_count", least=1)
    kv_heads = settings.integer("attention.head_count_kv", heads)
    key = settings.integer("attention.key_length", settings.integer("embedding_length") // heads)
    value = settings.integer("attention.value_length", key)
    query = key + value if settings.prefix[:-1] in WITH_DELTA_NETS else key
    return {"attn_q": heads * query, "attn_k": kv_heads * key, "attn_v": kv_heads * value}


def _delta_net_inputs(fused: Weight, layer: str, settings: Settings) -> Tensors:
    """Folders and early files keep each key head's query, key, values and gates together."""
    groups, key = settings.integer("ssm.group_count", least=1), settings.integer("ssm.state_size")
    values = settings.integer("ssm.inner_size") // groups
    *convolved, gate = views.grouped_rows(fused, [key, key, values, values], groups)
    return {
        f"{layer}attn_qkv.weight": views.picked(fused, np.concatenate(convolved)),
        f"{layer}attn_gate.weight": views.picked(fused, gate),
    }


def _latent_head_widths(settings: Settings) -> tuple[int, int]:
    """A head's key and value widths, which the two layouts keep under different keys."""
    suffix = "_mla" if settings.integer("attention.key_length_mla", 0) else ""
    key = settings.integer(f"attention.key_length{suffix}")
    return key, settings.integer(f"attention.value_length{suffix}")


def _arrange_up_projections(tensors: Tensors, layer: str, settings: Settings) -> None:
    """Keeps each orientation that the file has, and derives the other. Some files have both."""
    fused, key_up, value_up, by_rows = (
        f"{layer}{role}.weight" for role in ("attn_kv_b", "attn_k_b", "attn_v_b", KEY_UP_BY_ROWS)
    )
    heads = settings.integer("attention.head_count", least=1)
    key, value = _latent_head_widths(settings)
    if key_up in tensors:
        latent = settings.integer("attention.kv_lora_rank")
        tensors[key_up] = views.reshaped(tensors[key_up], heads, latent)
    if fused in tensors:
        plain = key - settings.integer("rope.dimension_count")
        per_head = views.reshaped(tensors.pop(fused), heads, plain + value)
        tensors |= views.split(per_head, {by_rows: plain, value_up: value})
        tensors.setdefault(key_up, transposed(key_up, tensors[by_rows]))
    elif key_up in tensors:
        tensors[by_rows] = transposed(by_rows, tensors[key_up])


def _split_latent_keys(settings: Settings) -> dict[str, int]:
    key, value = _latent_head_widths(settings)
    latent = settings.integer("attention.kv_lora_rank")
    keys = {
        "head_count_kv": 1,
        "key_length": latent + settings.integer("rope.dimension_count"),
        "value_length": latent,
        "key_length_mla": key,
        "value_length_mla": value,
    }
    return {f"{settings.prefix}attention.{name}": size for name, size in keys.items()}

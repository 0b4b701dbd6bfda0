"""Qwen3.5, dense or with experts: Qwen3-Next with its delta net's value heads tiled.

A folder keeps a key head's value heads together, and GGUF deals them out in rounds. Quantized
blocks span heads in `ssm_out`, so GGUF's order cannot be undone, and the wiring follows it.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import expert_keys
from runtime.checkpoint.hf.rope import rope_settings, section_keys
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.qwen.qwen3next import DEFAULTS, delta_net_keys, qwen3next
from runtime.families.qwen.qwen3next import FAMILY as QWEN3NEXT
from runtime.graph import Weight

_MAX_HEADS = 1 << 12


def _keys(config: Settings) -> Keys:
    return delta_net_keys(config) | section_keys(rope_settings(config), [11, 11, 10])


def _from_folder(layer: Layer, config: Settings) -> None:
    QWEN3NEXT.from_folder(layer, config)
    settings = layer.settings
    key_heads, heads = settings.integer("ssm.group_count"), settings.integer("ssm.time_step_rank")
    keyed = 2 * key_heads * settings.integer("ssm.state_size")
    value = settings.integer("ssm.inner_size") // heads
    if heads % key_heads or heads > _MAX_HEADS:
        raise ModelError(f"the model's shapes disagree: {heads}/{key_heads} heads")
    order = np.arange(heads).reshape(key_heads, -1).T.ravel()

    def tiled(skipped: int, width: int, weight: Weight) -> Weight:
        height, expected = weight.shape[-2:][0], skipped + heads * width
        if height != expected:
            raise ModelError(f"tensor {weight.name} has {height} rows, expected {expected}")
        rows = skipped + order[:, None] * width + np.arange(width)
        return views.picked(weight, np.concatenate([np.arange(skipped), rows.ravel()]))

    for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        layer.change(name, partial(tiled, keyed, value))
    layer.change("attn_gate.weight", partial(tiled, 0, value))
    for name in ("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"):
        layer.change(name, partial(tiled, 0, 1))
    layer.change("ssm_out.weight", lambda weight: views.picked_columns(weight, order))


def _arrange(layer: Layer) -> None:
    """llama.cpp's converter joins the projections of a dense model's delta net in pairs."""
    QWEN3NEXT.arrange(layer)
    if fused := layer.tensors.get("attn_qkv_gate.weight"):
        gate = layer.settings.integer("ssm.inner_size")
        sizes = {"attn_qkv.weight": fused.rows - gate, "attn_gate.weight": gate}
        layer.split("attn_qkv_gate.weight", sizes)
    if "ssm_beta_alpha.weight" in layer.tensors:
        heads = layer.settings.integer("ssm.time_step_rank")
        layer.split("ssm_beta_alpha.weight", {"ssm_beta.weight": heads, "ssm_alpha.weight": heads})


_DENSE = ModelType("qwen35", _keys, DEFAULTS)
_MOE = ModelType("qwen35moe", lambda config: _keys(config) | expert_keys(config), DEFAULTS)

FAMILY = replace(
    QWEN3NEXT,
    wire=partial(qwen3next, tiled=True),
    model_types={
        "qwen3_5": _DENSE,
        "qwen3_5_text": _DENSE,
        "qwen3_5_moe": _MOE,
        "qwen3_5_moe_text": _MOE,
    },
    folder_names={
        **QWEN3NEXT.folder_names,
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
    },
    from_folder=_from_folder,
    columns_move=("ssm_out.weight",),
    arrange=_arrange,
)

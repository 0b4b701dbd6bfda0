"""The tensors that a folder holds in another form than GGUF does, beyond their names."""

import re

import numpy as np
from numpy.typing import NDArray

from runtime.checkpoint import views
from runtime.checkpoint.checkpoint import Checkpoint
from runtime.checkpoint.layout import WITH_DELTA_NETS, Tensors
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.transpose import transposed
from runtime.errors import ModelError
from runtime.graph.weight import FLOAT_TYPES, Weight

_LAYER = re.compile(r"^blk\.\d+\.")


def in_gguf_layout(model: Checkpoint, tensors: Tensors) -> Tensors:
    """Takes and gives GGUF's names."""
    converted: Tensors = {}
    for name, weight in tensors.items():
        role = _LAYER.sub("", name)
        if model.architecture == "gpt-oss" and "_exps." in role:
            converted |= _gpt_oss_experts(name, weight)
            continue
        if model.architecture in WITH_DELTA_NETS:
            weight = _with_constants_folded(role, weight)
        if model.architecture == "qwen35moe":
            weight = _with_tiled_heads(role, weight, model.settings)
        converted[name] = weight
    return converted


def _gpt_oss_experts(name: str, weight: Weight) -> Tensors:
    """Unquantized matrices are stored transposed, and gate and up rows alternate."""
    if weight.type in FLOAT_TYPES and len(weight.shape) == 3:
        weight = transposed(weight.name, weight)
    if "gate_up" not in name:
        return {name: weight}
    names = [name.replace("gate_up", part) for part in ("gate", "up")]
    if name.endswith(".weight"):
        return views.split(weight, dict.fromkeys(names, 1), max(1, weight.shape[-2:][0] // 2))
    half = weight.columns // 2
    return {
        names[0]: views.mapped(weight, lambda values: values[:, : 2 * half : 2], half),
        names[1]: views.mapped(weight, lambda values: values[:, 1::2], half),
    }


def _with_constants_folded(role: str, weight: Weight) -> Weight:
    if role == "ssm_a":
        return views.mapped(weight, lambda logarithms: -np.exp(logarithms))
    if role == "ssm_conv1d.weight":
        return views.reshaped(weight, weight.rows)
    if role.endswith("_norm.weight") and role != "ssm_norm.weight":
        return views.mapped(weight, lambda offsets: offsets + 1)
    return weight


def _with_tiled_heads(role: str, weight: Weight, settings: Settings) -> Weight:
    """A folder keeps a key head's value heads together. GGUF deals them out in rounds."""
    key_heads, heads = settings.integer("ssm.group_count"), settings.integer("ssm.time_step_rank")
    keyed = 2 * key_heads * settings.integer("ssm.state_size")
    value = settings.integer("ssm.inner_size") // heads
    if heads % key_heads or heads > 1 << 12:
        raise ModelError(f"the model's shapes disagree: {heads}/{key_heads} heads")
    order = np.arange(heads).reshape(key_heads, -1).T.ravel()

    def rows(skipped: int, width: int) -> Weight:
        height, expected = weight.shape[-2:][0], skipped + heads * width
        if height != expected:
            raise ModelError(f"tensor {weight.name} has {height} rows, expected {expected}")
        tiled: NDArray[np.intp] = skipped + order[:, None] * width + np.arange(width)
        return views.picked(weight, np.concatenate([np.arange(skipped), tiled.ravel()]))

    match role:
        case "attn_qkv.weight" | "ssm_conv1d.weight":
            return rows(keyed, value)
        case "attn_gate.weight":
            return rows(0, value)
        case "ssm_beta.weight" | "ssm_alpha.weight" | "ssm_a" | "ssm_dt.bias":
            return rows(0, 1)
        case "ssm_out.weight":
            return views.picked_columns(weight, order)
    return weight

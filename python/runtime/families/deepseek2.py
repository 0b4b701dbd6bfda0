"""DeepSeek V2 to R1, Kimi-K2 and GLM-4.7-Flash: latent attention and group-limited experts."""

import re
from functools import partial

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import grouped_expert_keys
from runtime.checkpoint.hf.rope import rope_settings, score_scaling_keys
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.transpose import transposed
from runtime.errors import ModelError
from runtime.families.common.blocks import decoder, mlp_or_experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope, yarn_score_factor
from runtime.families.common.routing import biased_route
from runtime.graph.ops import AttendLatent, Cache, Op, Rope, Rotate, Route

# `attn_k_b` with each head transposed, [heads, plain, latent]. No file has this name.
KEY_UP_BY_ROWS = "attn_k_b_t"
_LATENT_EPS = 1e-6  # fixed in the authors' code, whatever the other norms use
# Many V2 and V3 files predate the group keys: (scoring, experts) -> (groups, groups used).
_UNSTATED_GROUPS = {("softmax", 160): (8, 3), ("sigmoid", 256): (8, 4)}
# Kimi-K2's files predate the keys for YaRN's betas, and its own is not the usual 32.
_KIMI_EXPERTS, _KIMI_BETA_FAST = 384, 1.0
_KIMI_NAME = re.compile(r"k2(?:[._ -]?([5-9])(?![\da-z]))?", re.IGNORECASE)


def deepseek2(model: ModelReader) -> Op:
    beta_fast = _KIMI_BETA_FAST if _is_kimi_k2(model.settings) else 32.0
    rope = read_rope(model, "adjacent", beta_fast=beta_fast, scales_scores=True)
    return decoder(
        model, partial(_latent_attention, rope=rope), partial(mlp_or_experts, route=_route)
    )


def _is_kimi_k2(settings: Settings) -> bool:
    """K2.5 and its heirs have the same shapes, and like the later K2s a YaRN factor of 64.

    Their vocabulary has tokens for images, which no K2 has.
    """
    if settings.integer("expert_count", 0) != _KIMI_EXPERTS:
        return False
    tokens = settings.values.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and "<|media_begin|>" in tokens:
        return False
    if name := _KIMI_NAME.search(str(settings.values.get("general.name"))):
        return not name[1]
    is_kimi = isinstance(tokens, list) and "<|im_middle|>" in tokens
    return is_kimi or settings.number("rope.scaling.factor", 0.0) != 64


def _latent_attention(layer: ModelReader, x: Op, rope: Rope) -> Op:
    if "attn_q_a" in layer:
        query_latent = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x), _LATENT_EPS)
        query = layer.linear("attn_q_b", query_latent)
    else:
        query = layer.linear("attn_q", x)
    rank = layer.settings.integer("attention.kv_lora_rank")
    latent, rotary_key = layer.linears("attn_kv_a_mqa", x, rank)
    query_to_latent = layer.weight("attn_k_b")
    heads, plain = query_to_latent.shape[0], query_to_latent.columns
    if rotary_key.width != rope.width:
        raise ModelError("the model's shapes disagree: the shared key is not as wide as RoPE")
    latent = layer.norm("attn_kv_a_norm", latent, _LATENT_EPS)
    mixed = AttendLatent(
        Rotate(query, heads, rope, start=plain),
        Cache((latent, Rotate(rotary_key, 1, rope)), heads=1),
        query_to_latent=query_to_latent,
        latent_to_key=layer.weight(KEY_UP_BY_ROWS),
        latent_to_value=layer.weight("attn_v_b"),
        scale=yarn_score_factor(layer.settings) * (plain + rope.width) ** -0.5,
    )
    return layer.linear("attn_output", mixed)


def _route(layer: ModelReader, logits: Op) -> Route:
    return biased_route(layer, logits, unstated_groups=_UNSTATED_GROUPS)


def _keys(
    config: Settings, *, dense_layers: int, sigmoid: bool = True, grouped: bool = True
) -> Keys:
    rotated = config.integer("qk_rope_head_dim")
    routing = grouped_expert_keys(
        config, dense_layers=dense_layers, sigmoid=sigmoid, grouped=grouped
    )
    latent = {
        # The legacy layout's keys, as the folder has its fused up-projection.
        "attention.key_length": config.integer("qk_nope_head_dim") + rotated,
        "attention.value_length": config.integer("v_head_dim"),
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "attention.kv_lora_rank": config.integer("kv_lora_rank"),
        "rope.dimension_count": rotated,
    }
    return routing | latent | score_scaling_keys(rope_settings(config))


def _v2_keys(config: Settings) -> Keys:
    config.expect("topk_method", "greedy", "group_limited_greedy")
    grouped = config.text("topk_method", "greedy") != "greedy"
    return _keys(config, dense_layers=0, sigmoid=False, grouped=grouped)


def _from_folder(layer: Layer, config: Settings) -> None:
    """RoPE's pairs are adjacent, as GGUF wants them, unless the configuration says otherwise."""
    if config.flag("rope_interleave", True):
        return
    for name, weight in layer.tensors.items():
        if (stem := name.partition(".")[0]) in ("attn_q", "attn_q_b", "attn_kv_a_mqa"):
            heads = 1 if stem == "attn_kv_a_mqa" else layer.settings.integer("attention.head_count")
            turned = layer.settings.integer("rope.dimension_count")
            layer.tensors[name] = views.pairs_made_adjacent(weight, heads, turned)


def _head_widths(settings: Settings) -> tuple[int, int]:
    """A head's key and value widths, which the two layouts keep under different keys."""
    suffix = "_mla" if settings.integer("attention.key_length_mla", 0) else ""
    key = settings.integer(f"attention.key_length{suffix}")
    return key, settings.integer(f"attention.value_length{suffix}")


def _arrange_up_projections(layer: Layer) -> None:
    """Keeps each orientation that the file has, and derives the other. Some files have both."""
    tensors, settings = layer.tensors, layer.settings
    if "attn_kv_a_mqa.weight" not in tensors:
        return
    fused, key_up, value_up, by_rows = (
        f"{name}.weight" for name in ("attn_kv_b", "attn_k_b", "attn_v_b", KEY_UP_BY_ROWS)
    )
    heads = settings.integer("attention.head_count", least=1)
    key, value = _head_widths(settings)
    latent = settings.integer("attention.kv_lora_rank")
    layer.change(key_up, lambda weight: views.reshaped(weight, heads, latent))
    if fused in tensors:
        plain = key - settings.integer("rope.dimension_count")
        tensors[fused] = views.reshaped(tensors[fused], heads, plain + value)
        tensors.pop(value_up, None)
        layer.split(fused, {by_rows: plain, value_up: value})
        tensors.setdefault(key_up, transposed(layer.prefix + key_up, tensors[by_rows]))
    elif key_up in tensors:
        tensors[by_rows] = transposed(layer.prefix + by_rows, tensors[key_up])


def _split_layout_keys(settings: Settings) -> Keys:
    key, value = _head_widths(settings)
    latent = settings.integer("attention.kv_lora_rank")
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": latent + settings.integer("rope.dimension_count"),
        "attention.value_length": latent,
        "attention.key_length_mla": key,
        "attention.value_length_mla": value,
    }


_V3 = ModelType("deepseek2", partial(_keys, dense_layers=3))
_GLM_FLASH = ModelType("deepseek2", partial(_keys, dense_layers=1), {"rms_norm_eps": 1e-5})

FAMILY = Family(
    wire=deepseek2,
    model_types={
        "deepseek_v2": ModelType("deepseek2", _v2_keys),
        "deepseek_v3": _V3,
        "kimi_k2": _V3,
        "glm4_moe_lite": _GLM_FLASH,
    },
    folder_names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    },
    from_folder=_from_folder,
    arrange=_arrange_up_projections,
    arranged_keys=_split_layout_keys,
    derived=(f"{KEY_UP_BY_ROWS}.weight",),
    can_smooth=True,
)

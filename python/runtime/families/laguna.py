"""Laguna: a softplus gate on attention's result, and heads and RoPE that vary by layer."""

from functools import partial
from typing import Any

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import (
    dense_lead,
    each_layer,
    expert_keys,
    layer_count,
    window_keys,
)
from runtime.checkpoint.hf.rope import layered_rope, window_rope_keys
from runtime.checkpoint.settings import Settings
from runtime.families.common.blocks import attention, decoder, mlp_or_experts, window_of
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope, window_rope
from runtime.families.common.routing import biased_route
from runtime.graph.ops import Activation, Op

_PERIOD = 4  # of layers, of which the first is full where a file lists none
_ROPES = {
    "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4},
}


def laguna(model: ModelReader) -> Op:
    """The gate's rows tell whether it has a value for each head or for each channel."""
    full, local = read_rope(model, "half"), window_rope(model, "half")

    def attend(layer: ModelReader, x: Op) -> Op:
        gate, window = Activation(layer.linear("attn_gate", x), "softplus"), _window(layer)
        rope = local if window else full
        return attention(layer, x, rope, norms="each head", gate=gate, window=window)

    route = partial(biased_route, normalize=True)
    return decoder(model, attend, partial(mlp_or_experts, route=route))


def _window(layer: ModelReader) -> int:
    settings, key = layer.settings, "attention.sliding_window_pattern"
    if isinstance(settings.values.get(settings.prefix + key), list):
        return window_of(layer)
    window, period = settings.integer("attention.sliding_window", 0), settings.integer(key, _PERIOD)
    return window if not period or (settings.layer or 0) % period else 0


def _restated(config: Settings) -> dict[str, Any]:
    return layered_rope(
        config if "rope_parameters" in config else Settings({"rope_parameters": _ROPES})
    )


def _keys(config: Settings) -> Keys:
    config.expect("moe_apply_router_weight_on_input", False)
    config.expect("norm_topk_prob", True)
    heads = [config.integer("num_attention_heads")] * layer_count(config)
    if (key := "num_attention_heads_per_layer") in config:
        heads = [layer.integer(key, least=1) for layer in each_layer(config, key)]
    keys = expert_keys(config) | window_keys(config, lambda layer: False, 512)
    if (window := config.section("window_rope")).values:
        share = window.number("partial_rotary_factor", 1.0, above=0)
        keys |= window_rope_keys(config, 1e4, share)
        keys["rope.dimension_count_swa"] = int(config.integer("head_dim") * min(share, 1))
    return keys | {
        "attention.head_count": heads,
        "leading_dense_block_count": dense_lead(config, 1),
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("moe_routed_scaling_factor", 1.0, above=0),
    }


_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "partial_rotary_factor": 1.0}

FAMILY = Family(
    wire=laguna,
    model_types={"laguna": ModelType("laguna", _keys, _DEFAULTS, restated=_restated)},
    folder_names={
        "self_attn.g_proj": "attn_gate",
        "mlp.experts.e_score_correction_bias": "exp_probs_b.bias",
    },
)

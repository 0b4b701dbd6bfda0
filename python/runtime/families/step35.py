"""Step 3.5 and 3.7 Flash: a gate for each head, and heads, RoPE and clamps that vary by layer."""

from functools import partial
from typing import Any

import numpy as np

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import clamp_keys, expert_keys, layer_count, layers_of_type
from runtime.checkpoint.hf.rope import layered_rope, rope_divisors, rope_settings, window_rope_keys
from runtime.checkpoint.layer import Layer, norms_from_offsets
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common.blocks import (
    attention,
    decoder,
    late_clamps,
    mlp_or_experts,
    window_of,
)
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope, window_rope
from runtime.families.common.routing import biased_route
from runtime.graph.ops import Op, sigmoid


def step35(model: ModelReader) -> Op:
    """Full layers turn half of each head, and window layers all of it. No key says so."""
    full, local = read_rope(model, "half", share=0.5), window_rope(model, "half")

    def attend(layer: ModelReader, x: Op) -> Op:
        gate = sigmoid(layer.linear("attn_gate", x)) if "attn_gate" in layer else None
        rope = local if window_of(layer) else full
        return attention(layer, x, rope, norms="each head", gate=gate)

    def feed_forward(layer: ModelReader, x: Op) -> Op:
        return mlp_or_experts(layer, x, partial(biased_route, normalize=True), *late_clamps(layer))

    return decoder(model, attend, feed_forward)


def _slides(config: Settings) -> list[bool]:
    return layers_of_type(config, "sliding_attention", lambda layer: False)


def _restated(config: Settings) -> dict[str, Any]:
    """The publisher lists RoPE's settings by layer, and scales only the full layers'."""
    ropes = config.section("rope_parameters")
    if not {"full_attention", "sliding_attention"} & ropes.values.keys():
        scaling = config.section("rope_scaling").values or ropes.values
        if scaling:
            config.expect("yarn_only_types", ["full_attention"])
        by_type: dict[str, Any] = {}
        for index, slides in enumerate(_slides(config)):
            layer = config.at_layer(index)
            own = {
                **({} if slides else scaling),
                "rope_theta": layer.number("rope_theta", 1e4, above=1),
                "partial_rotary_factor": layer.number("partial_rotary_factors", 1.0),
            }
            if by_type.setdefault(f"{'sliding' if slides else 'full'}_attention", own) != own:
                raise ModelError("layers of one type that differ in their RoPE are not supported")
        config = Settings({"rope_parameters": by_type})
    return layered_rope(config) | {"rope_theta": None}


def _keys(config: Settings) -> Keys:
    config.expect("moe_router_activation", "sigmoid")
    config.expect("scoring_func", "sigmoid")
    config.expect("zero_centered", True)
    config.expect("use_rope_layers", [], [True] * layer_count(config))
    if rope_settings(config).number("partial_rotary_factor", 1.0) != 0.5:
        raise ModelError("RoPE on other than half of a full layer's heads is not supported")
    head, slides = config.integer("head_dim", least=1), _slides(config)
    other, heads = config.section("attention_other_setting"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads")
    sliding = config.integer("num_sliding_attention_heads", heads)
    counts = {
        "attention.head_count": (heads, other.integer("num_attention_heads", sliding)),
        "attention.head_count_kv": (kv_heads, other.integer("num_attention_groups", kv_heads)),
    }
    keys: Keys = {key: [pair[flag] for flag in slides] for key, pair in counts.items()}
    keys |= clamp_keys(config, "swiglu_limits", "swiglu_limits_shared")
    keys |= {
        "rope.dimension_count": head,
        "attention.scale": config.number("query_pre_attn_scalar", head, above=0) ** -0.5,
        "attention.sliding_window": config.integer("sliding_window", None if any(slides) else 0),
        "attention.sliding_window_pattern": slides,
        "expert_shared_feed_forward_length": config.integer("share_expert_dim"),
        "expert_gating_func": 2,
        "expert_weights_norm": config.flag("norm_expert_weight", True),
        "expert_weights_scale": config.number("moe_router_scaling_factor", 1.0, above=0),
    }
    return keys | expert_keys(config) | window_rope_keys(config, 1e4, share=1.0)


def _from_folder(layer: Layer, config: Settings) -> None:
    """GGUF pads RoPE's divisors to a whole head's."""
    norms_from_offsets(layer)
    if "output_norm.weight" in layer.tensors:
        head = layer.settings.integer("rope.dimension_count")
        base = layer.settings.number("rope.freq_base")
        if divisors := rope_divisors(rope_settings(config), head // 2, base):
            padding = ((0, 0), (0, head // 2 - divisors.columns))
            pad = partial(np.pad, pad_width=padding, constant_values=1)
            layer.add(divisors.name, views.mapped(divisors, pad, head // 2))


_TYPE = ModelType(
    "step35",
    _keys,
    {"head_dim": 128, "rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0}
    | {"num_key_value_heads": 8, "max_position_embeddings": 128000},
    spellings={
        "num_key_value_heads": "num_attention_groups",
        "n_routed_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_top_k",
        "share_expert_dim": "share_expert_dims",
    },
    restated=_restated,
)

FAMILY = Family(
    wire=step35,
    model_types={"step3p5": _TYPE, "step3p7": _TYPE},
    folder_names={
        "self_attn.g_proj": "attn_gate",
        "moe.gate": "ffn_gate_inp",
        "moe.router_bias": "exp_probs_b.bias",
        **{f"moe.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
        **{f"share_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    },
    from_folder=_from_folder,
)

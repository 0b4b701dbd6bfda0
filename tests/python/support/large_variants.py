"""Tiny Laguna, Ling 3, Hy4 and dots3 Note models, as published and as transformers saves them."""

from support.variant import Variant, rope, yarn

_FULL, _SLIDING = "full_attention", "sliding_attention"
_FUSED = {"save_original_format": False}

_LAGUNA = {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3, "sliding_window": 9}
_LAGUNA |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
_LAGUNA["moe_routed_scaling_factor"] = 2.5
_LAGUNA["rope_parameters"] = {
    _FULL: yarn(partial_rotary_factor=0.5)["rope_parameters"],
    _SLIDING: {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0},
}

_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64, "pad_token_id": 1}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
_LATENT |= {"moe_intermediate_size": 64, "num_experts_per_tok": 4}
_INDEXER = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 8, "n_routed_experts": 16}

_LING = _LATENT | rope("default") | {"head_dim": 32, "rms_norm_eps": 1e-4, "layer_group_size": 2}
_LING |= {"num_hidden_layers": 4, "num_local_experts": 16, "n_group": 4, "topk_group": 2}
_LING |= {"first_k_dense_replace": 1, "expert_swiglu_limit_list": [0, 0, 1.0, 0.5]}
_LING["share_expert_swiglu_limit_list"] = [0.5, 0.5, 0, 1.0]
_LING_GAINS = {"A_log": 2, "dt_bias": 10}

_HY = _LATENT | _INDEXER | rope("default") | {"swiglu_limit": 1.0, "hc_eps": 0.05}
_HY_GAINS = {"sinks": 10, "scale": 5, "base": 8}
_HY_NAMES = tuple((f"hc_pre.hc_{x}_layer", f"hc_{x}_layer.hc_pre") for x in ("attn", "mlp"))
_HY_NAMES += tuple((f"{x}.linear_gate", f"{x}.gate_proj") for x in ("mlp", "shared_experts"))
_HY_NAMES += (("hc_pre.hc_head", "hc_head"),)

_DOTS_WINDOW = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 96}
_DOTS_WINDOW |= {"kv_lora_rank": 96, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32}
_DOTS_WINDOW |= {"head_dim": 96, "v_head_dim": 32}
_DOTS = _LATENT | _INDEXER | {f"swa_{key}": value for key, value in _DOTS_WINDOW.items()}
_DOTS |= {"head_dim": 64, "sliding_window_size": 9, "rope_theta": 500.0, "swa_rope_theta": 50.0}
_DOTS |= {"shared_experts_intermediate_size": 64, "layer_types": [_FULL, _SLIDING, _SLIDING]}
_DOTS_GAINS = {"q_b_proj.weight": 0.6, "kv_b_proj.weight": 0.7}  # which undo the latents' scales


def _as_ling(config):
    own = {"moe_renormalize": "norm_topk_prob", "num_expert_group": "n_group"}
    own |= {"num_experts_per_token": "num_experts_per_tok"}
    own |= {"model_max_length": "max_position_embeddings"}
    derived = ("layer_types", "mlp_layer_types", "rope_parameters", "num_nextn_predict_layers")
    return {own.get(key, key): value for key, value in config.items() if key not in derived} | {
        "architectures": ["BailingMoeV3ForCausalLM"],
        "rope_theta": 500.0,
        "no_kda_lora": True,
        "gated_attention_proj_granularity_type": "head_wise",
        "moe_shared_expert_intermediate_size": 64,
        "score_function": "sigmoid",
    }


def _as_dots(config):
    derived = ("per_layer_config", "rope_parameters", "sliding_window", "mlp_layer_types")
    return {key: value for key, value in config.items() if key not in derived} | {
        **_DOTS,
        "model_type": "dots3_note",
        **{f"{tower}_config": {"adapter_out_dim": 128} for tower in ("vision", "audio")},
        "first_k_dense_replace": 1,
        "scoring_func": "sigmoid",
        "apply_mla_qkv_lora_rescale": True,
    }


LARGE = {
    "laguna": Variant(
        "laguna",
        _LAGUNA
        | {"layer_types": [_FULL, _SLIDING, _SLIDING], "num_attention_heads_per_layer": [4, 6, 6]},
    ),
    "laguna-unusual": Variant(
        "laguna",
        _LAGUNA | {"layer_types": [_SLIDING, _FULL, _FULL], "gating": "per-element"},
        saving=_FUSED,
        in_llama_cpp=False,
    ),
    "ling3": Variant("bailing_hybrid", _LING, gains=_LING_GAINS, published=_as_ling),
    "ling3-unusual": Variant(
        "bailing_hybrid",
        _LING | {"q_lora_rank": None, "kda_safe_gate": False},
        saving=_FUSED,
        gains=_LING_GAINS,
        in_llama_cpp=False,
    ),
    "hy4": Variant("hy_v4", _HY, gains=_HY_GAINS, renamed=_HY_NAMES),
    "hy4-unusual": Variant(
        "hy_v4",
        _HY | {"hc_mult": 2, "hc_magnitude": 1.5, "index_topk": 64},
        gains=_HY_GAINS,
        in_llama_cpp=False,
    ),
    "dots3": Variant("dots3_note_text", _DOTS, gains=_DOTS_GAINS, published=_as_dots),
    "dots3-unusual": Variant(
        "dots3_note_text",
        _DOTS | {"use_dsa": False, "layer_types": [_SLIDING, _FULL, _SLIDING]},
        saving=_FUSED,
        gains=_DOTS_GAINS,
        in_llama_cpp=False,
    ),
}

"""The configurations from which `tiny_models` builds its models."""

import re

from support.everyday_variants import EVERYDAY
from support.large_variants import LARGE
from support.variant import Variant, rope, yarn

COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 128, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 1}  # as other towers spell them
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 4.0,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96}
_QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_IMAGE_ROPE = {"head_dim": 32} | rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True)
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_V2_YARN = yarn(mscale=0.707, mscale_all_dim=0.707)
_V3 = _LATENT | {"scoring_func": "sigmoid"} | yarn(mscale=1.0, mscale_all_dim=1.0)
# With fewer heads, ReLU leaves many keys tied at 0.
_INDEXER = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 8}
_V4 = _INDEXER | {
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "compressed_sparse", "heavily_compressed")
    ],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    "index_topk": 4,
    "sliding_window": 9,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 32,
    "intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "num_hash_layers": 1,
    "swiglu_limit": 1.5,
    "compress_rope_theta": 500.0,
}
_M3 = _EXPERTS | {
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "dense_intermediate_size": 160,
    "shared_intermediate_size": 96,
    "head_dim": 64,
    "rotary_dim": 32,
    "index_n_heads": 2,
    "index_head_dim": 64,
    "index_block_size": 4,
    "index_topk_blocks": 3,
}

_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    # With less, the norm of a head that forgets at once gives the sign of query · key, which
    # rounding decides when that is near 0.
    "rms_norm_eps": 1e-4,
}
_DELTA_MOE = _DELTA_NET | _QWEN_MOE | {"shared_expert_intermediate_size": 64}
_LONG_MEMORY = {"A_log": 10}  # some heads then forget at once, and some hardly at all
_KDA = {key: _LATENT[key] for key in _LATENT.keys() - {"n_routed_experts", "num_experts_per_tok"}}
_KDA |= {"rms_norm_eps": 1e-4, "mla_use_nope": True, "pad_token_id": 1}
_KDA["linear_attn_config"] = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 4}
_KDA["linear_attn_config"] |= {"head_dim": 32, "short_conv_kernel_size": 4}
_KDA_GAINS = {"A_log": 2, "dt_bias": 10, "scale": 5, "base": 8}
_KIMI = _KDA | {"num_experts": 16, "num_experts_per_token": 4, "num_shared_experts": 1}
_KIMI |= {"moe_router_activation_func": "sigmoid"}
_GLM5_NEXT = (
    _LATENT
    | _KDA
    | {
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "indexer_types": ["full", "full", "shared"],
        "linear_attn_config": _KDA["linear_attn_config"] | {"gate_lower_bound": -5.0},
        "qk_rope_head_dim": 0,
        "index_n_heads": 16,
        "index_head_dim": 64,
        "index_topk": 12,
        "index_kpool": 4,
        "swiglu_limit": 1.5,
    }
)
_QWEN4 = (
    _DELTA_MOE
    | rope("default", partial_rotary_factor=0.25)
    | {
        "output_gate_type": "sigmoid",
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,  # whole blocks of FP8
        "hc_lowrank": 32,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 12,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
    }
)
_QWEN4_DENSE = {key: _QWEN4[key] for key in _QWEN4 if not re.search("expert|moe|ple|ngram", key)}
_QWEN4_DENSE["output_gate_type"] = "silu"
_LARGE4 = {key: _LATENT[key] for key in _LATENT.keys() - {"q_lora_rank"}} | _INDEXER
_LARGE4 |= yarn(attention_factor=1.0) | {
    "num_hidden_layers": 4,
    "no_rope_layers": [1, 0, 1, 0],
    "kv_source_layers": [0, 1, 0, 1],
    "indexer_types": ["full", "full", "full", "shared"],
    "final_logit_softcapping": 3.0,
}


def _blocks(*pairs):
    """Each is an attention and an FFN: their settings, or the name of a flag."""
    usual = {"no_op": False, "replace_with_linear": False, "n_heads_in_group": None}
    return [
        {
            name: usual | {"ffn_mult": None} | ({part: True} if isinstance(part, str) else part)
            for name, part in zip(("attention", "ffn"), pair, strict=True)
        }
        for pair in pairs
    ]


VARIANTS = {
    "llama": Variant(
        "llama", {"attention_bias": True, "mlp_bias": True} | rope("linear", factor=2.0)
    ),
    "llama3": Variant(
        "llama",
        {"head_dim": 64, "tie_word_embeddings": True}
        | rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
        saved_as="llama",
    ),
    "awkward": Variant(
        "mixtral",
        _EXPERTS
        | {"hidden_size": 78, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 26}
        | {"intermediate_size": 101, "vocab_size": 277, "num_local_experts": 5},
    ),
    "mistral": Variant("mistral", {"sliding_window": 128}),
    "mistral-window": Variant("mistral", {"sliding_window": 9}, in_llama_cpp=False),
    "mixtral": Variant("mixtral", _EXPERTS, saving={"max_shard_size": "1MB"}),
    "deci": Variant(
        "nemotron-nas",
        {
            "num_hidden_layers": 5,
            "block_configs": _blocks(
                ({"n_heads_in_group": 4}, {"ffn_mult": 1.3}),
                ("replace_with_linear", {"ffn_mult": 3.5}),
                ("no_op", "no_op"),
                ({"n_heads_in_group": 1}, {"ffn_mult": 3.0}),
                ("no_op", {"ffn_mult": 0.5}),
            ),
        },
    ),
    "deci-unusual": Variant(
        "nemotron-nas",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "logit_scale": 0.3}
        | {
            "block_configs": _blocks(
                ("no_op", "replace_with_linear"),
                ({"num_key_value_heads": 2}, {"intermediate_size": 80}),
                ({"n_heads_in_group": 4}, "no_op"),
            )
        },
        in_llama_cpp=False,
    ),
    "granite": Variant("granite", _GRANITE),
    "granitemoe": Variant("granitemoe", _GRANITE | _EXPERTS),
    "granitemoe-shared": Variant(
        "granitemoeshared", _GRANITE | _EXPERTS | {"shared_intermediate_size": 64}
    ),
    "qwen2": Variant("qwen2", {"tie_word_embeddings": True}),
    "qwen2moe": Variant("qwen2_moe", _QWEN_MOE | {"shared_expert_intermediate_size": 96}),
    "qwen3": Variant("qwen3", {"head_dim": 64, "num_attention_heads": 8} | yarn()),
    "qwen3moe": Variant("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True}),
    "qwen3moe-unusual": Variant(
        "qwen3_moe",
        _QWEN_MOE | {"mlp_only_layers": [1]} | yarn(attention_factor=0.8, truncate=False),
        saving={"save_original_format": False},
        in_llama_cpp=False,
    ),
    "qwen3vl": Variant("qwen3_vl", _IMAGE_ROPE, with_vision=True),
    "qwen3vlmoe": Variant(
        "qwen3_vl_moe",
        _IMAGE_ROPE | _QWEN_MOE,
        with_vision=True,
        transposed=("experts.gate_up_proj", "experts.down_proj"),
    ),
    "qwen3next": Variant("qwen3_next", _DELTA_MOE, gains=_LONG_MEMORY),
    "qwen3.5": Variant("qwen3_5_moe_text", _DELTA_MOE, gains=_LONG_MEMORY),
    "qwen3.5-dense": Variant(
        "qwen3_5", _DELTA_NET | {"tie_word_embeddings": True}, gains=_LONG_MEMORY, with_vision=True
    ),
    "glm4moe": Variant(
        "glm4_moe",
        _GROUPS
        | {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
        | {"head_dim": 64, "use_qk_norm": True, "attention_bias": True},
    ),
    "minimax-m2": Variant(
        "minimax_m2", _EXPERTS | {"head_dim": 64, "rotary_dim": 32, "partial_rotary_factor": 0.5}
    ),
    # The gains reach the clamps, and make the sinks count.
    "gpt-oss": Variant(
        "gpt_oss",
        _EXPERTS | {"sliding_window": 9} | yarn(truncate=False),
        gains={"gate_up_proj": 5, "down_proj": 0.05, "sinks": 10},
    ),
    "v2-lite": Variant("deepseek_v2", _LATENT | _V2_YARN | {"q_lora_rank": None}),
    "v2": Variant(
        "deepseek_v2", _LATENT | _V2_YARN | _GROUPS | {"topk_method": "group_limited_greedy"}
    ),
    "v3": Variant("deepseek_v3", _V3 | _GROUPS),
    "v3-unusual": Variant(
        "deepseek_v3",
        _V3
        | {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
        | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 40, "kv_lora_rank": 48}
        | yarn(mscale=2.0, mscale_all_dim=0.5),
        saved_as="kimi_k2",
        in_llama_cpp=False,
    ),
    "kimi-k2": Variant(
        "deepseek_v3",
        _V3
        | {"routed_scaling_factor": 2.827}
        | yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0),
        saved_as="deepseek_v3",
    ),
    "kimi-linear": Variant(
        "kimi_linear",
        _KIMI | {"q_lora_rank": None},
        gains=_KDA_GAINS,
        renamed=(("layers.0.block_sparse_moe", "layers.0.mlp"),),
    ),
    "kimi-linear-unusual": Variant(
        "kimi_linear",
        _KIMI
        | {"linear_attn_config": {}, "linear_head_dim": 24, "linear_num_heads": 3}
        | {"layer_types": ["full_attention", "linear_attention", "linear_attention"]}
        | {"num_expert_group": 4, "topk_group": 2, "moe_renormalize": False},
        saving={"save_original_format": False},
        in_llama_cpp=False,
        gains=_KDA_GAINS,
    ),
    "glm5-next": Variant("glm5_next", _GLM5_NEXT, gains=_KDA_GAINS, with_vision=True),
    "qwen4exp": Variant("qwen4_exp_text", _QWEN4, gains=_LONG_MEMORY),
    "qwen4-moe": Variant("qwen4_moe_text", _QWEN4, in_llama_cpp=False, gains=_LONG_MEMORY),
    "qwen4": Variant(
        "qwen4", _QWEN4_DENSE, in_llama_cpp=False, gains=_LONG_MEMORY, with_vision=True
    ),
    # llama.cpp's converter takes it only with Mistral's own settings: see `published_folders`.
    "mistral-large4": Variant(
        "mistral_large4",
        _LARGE4,
        in_llama_cpp=False,
        gains={"softmax_scaling.bias": 5},
        with_vision=True,
        vision={"head_dim": 16, "image_size": 4},
    ),
    "v3.2": Variant("deepseek_v32", _V3 | _GROUPS | _INDEXER | {"num_hidden_layers": 2}),
    "glm-5": Variant(
        "glm_moe_dsa",
        _LATENT | _INDEXER | {"scoring_func": "sigmoid", "index_topk_pattern": "FFS"},
    ),
    # llama.cpp's converter takes these two only as they are published: see `published_folders`.
    "v4": Variant("deepseek_v4", _V4 | yarn(), in_llama_cpp=False, gains={"sinks": 10}),
    "minimax-m3": Variant(
        "minimax_m3_vl",
        _M3 | rope("default", partial_rotary_factor=0.5),
        in_llama_cpp=False,
        with_vision=True,
    ),
    "minimax-m3-unusual": Variant(
        "minimax_m3_vl_text",
        _M3
        | {"num_hidden_layers": 2, "index_local_blocks": 0, "index_block_size": 5}
        | {"layer_types": _M3["layer_types"][1:], "mlp_layer_types": ["dense", "sparse"]},
        in_llama_cpp=False,
    ),
    # The large epsilon shows whether the latent norms keep their own.
    "glm-flash": Variant("glm4_moe_lite", _LATENT | {"qk_nope_head_dim": 96, "rms_norm_eps": 0.2}),
    **EVERYDAY,
    **LARGE,
}

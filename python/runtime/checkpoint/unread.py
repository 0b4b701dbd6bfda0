"""Refusing the settings that would change a model's maths, and that nothing has read.

A table maps patterns of keys to the values at which they change nothing. The first match holds.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from runtime.checkpoint.settings import Settings

Neutral = Mapping[str, Collection[Any] | None]  # None: any value

_ROUTING_CONFIG: Neutral = {
    "scor(e|ing)_func(tion)?": ("softmax",),
    "topk_method": ("greedy",),
    "n_group": (0, 1),
    "norm_topk_prob|routed_scaling_factor": (1,),
}
# config.json is full of notes from the tools that wrote it, so only known kinds are refused.
_CONFIG: Neutral = {
    ".*(soft_?cap|alibi|hadamard).*|clip_qkv|qk_clip|swiglu_(alpha|limit)": (0,),
    "use_bidirectional_attention|use_parallel_residual|parallel_(attn|block)": (0,),
    "attention_chunk_size|attn_temperature_tuning|llama_4_scaling": (0,),
    "attention_multiplier|query_pre_attn_scalar|rope_local_base_freq": (0,),
    "(embedding|residual|lm_head)_multiplier|logits?_scal(e|ing)": (1,),
    "is_causal|no_rope_layers|(rope|rotary)_pct": (1,),
    "layer_types": ("full_attention",),
    "position_embedding_type": ("rope", "rotary"),
    "hidden_activation|output_gate_type": ("silu", "swish"),
    ".*": None,
}
_ROPE_CONFIG: Neutral = {
    # Each is read under the kinds of scaling that it belongs to.
    "(rope_)?type|rope_theta|(partial_rotary_|attention_|low_freq_|high_freq_)?factor": None,
    "(original_)?max_position_embeddings|beta_(fast|slow)|mscale(_all_dim)?|truncate": None,
    # For images, or ignored by transformers in published models.
    "mrope_section|(mrope_)?interleaved|attn_factor|finetuned": None,
    "extrapolation_factor": (1,),
    "llama_4_scaling_beta": (0,),
}

# Under its architecture's prefix a GGUF holds only hyperparameters, so unknown ones are refused.
_GGUF: Neutral = {
    # What the tensors' names and shapes say too.
    r"vocab_size|embedding_length(_out)?|(expert_(shared_)?)?feed_forward_length": None,
    r"attention\.(head_count(_kv)?|(key|value)_length(_mla|_swa)?|(q|kv)_lora_rank)": None,
    r"attention\.(indexer\.(head_count|key_length)|output_lora_rank)|hash_layer_count": None,
    r"expert_latent_length|moe_(latent_size|every_n_layers)|hyper_connection\.low_rank": None,
    r"expert_(shared_|used_)?count|leading_dense_block_count|nextn_predict_layers": None,
    r"ssm\.(conv_kernel|inner_size|state_size|group_count|time_step_rank)": None,
    r"full_attention_interval|attention\.recurrent_layers|tensor_data_layout": None,
    # Each is read whenever the setting that it qualifies is in force.
    r"rope\.(dimension_count|freq_base|scale_linear)": None,
    r"rope\.scaling\.(type|(attn_)?factor|original_context_length|finetuned)": None,
    r"rope\.scaling\.yarn_(attn_factor|beta_fast|beta_slow|truncate)": None,
    r"expert_group_used_count|attention\.(sliding_window_pattern|layer_norm_epsilon)": None,
    # For images, sound, and heads other than the one that predicts tokens.
    r"(vision|audio|mm|classifier|decision|dspark)\..*|[\w.]+_token_(id|index)": None,
    r"pooling_type|\w*deepstack\w*|spatial_merge_size": None,
    r"rope\.(dimension_sections|section_order)|(rope\.)?mrope_\w+": None,
    r"attention\.indexer\.index_share_mtp": None,
    # Features that are switched off.
    r".*_softcapping|swiglu_clamp\w*|use_parallel_residual|swin_norm": (0,),
    r"attention\.(max_alibi_bias|clamp_kqv|shared_kv_layers|sliding_window)": (0,),
    r"attention\.(temperature_)?scale|rope\.scaling\.(alpha|yarn_log_multiplier)": (0,),
    r"(logit|residual|embedding|expert_weights)_scale|expert_group_count": (0, 1),
    r"attention\.(causal|rope_pattern|output_scale|value_scale)|num_loops": (1,),
    r"rope\.scaling\.(yarn_ext_factor|mscale)|norm_top_k_prob|ssm\.v_head_reordered": (1,),
    r"expert_gating_func": (0, 1, 3),  # unstated, or a softmax before or after the choice
    r"hidden_activation": ("silu", "swish", "swiglu"),
}
# Outside that prefix anyone may leave notes, so only known kinds are refused.
_WHOLE_GGUF: Neutral = {
    r"(general|tokenizer|quantize)\..*": None,
    r"prism\..*|.*(hadamard|rotation).*": (),
    r".*": None,
}


def refuse_unread_config(config: Settings, rope: Settings, *, has_experts: bool) -> None:
    _refuse_unread(config, {**_ROUTING_CONFIG, **_CONFIG} if has_experts else _CONFIG)
    _refuse_unread(rope, _ROPE_CONFIG)


def refuse_unread_keys(settings: Settings, *, has_experts: bool) -> None:
    """`settings` are those of a GGUF's architecture, once its model is wired."""
    _refuse_unread(Settings(settings.values), _WHOLE_GGUF)
    neutral: dict[str, Collection[Any] | None] = {} if has_experts else {r"expert_\w+": None}
    if "attention.sliding_window_pattern" in settings.asked:  # it may be that no layer slides
        neutral[r"attention\.sliding_window"] = None
    for key in ("freq_base", "dimension_count"):  # window layers may repeat the others' RoPE
        neutral[rf"rope\.{key}_swa"] = (settings.values.get(f"{settings.prefix}rope.{key}"),)
    _refuse_unread(settings, {**neutral, **_GGUF})


def _refuse_unread(settings: Settings, neutral: Neutral) -> None:
    for whole, value in settings.values.items():
        key = whole.removeprefix(settings.prefix)
        if value is None or key in settings.asked or not whole.startswith(settings.prefix):
            continue
        matches = (v for pattern, v in neutral.items() if re.fullmatch(pattern, key, re.DOTALL))
        allowed = next(matches, ())
        each = value if isinstance(value, list) else [value]
        if allowed is not None and not all(item in allowed for item in each):
            raise settings.unsupported(key)

"""A synthetic model's keys and vocabulary."""

from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType as Type

from synthetic import deepseek41, everyday
from synthetic.shapes import (
    COMPRESSED,
    DELTA_KEY_HEADS,
    DELTA_NETS,
    DELTA_TAPS,
    HEAD,
    KV_LORA,
    LATENT,
    OUTPUT_GROUPS,
    OUTPUT_RANK,
    PERIODS,
    ROPE,
    STREAMS,
    Shape,
)


def write_v4_metadata(w: gguf.GGUFWriter, s: Shape) -> None:
    keys = {
        "rope.dimension_count": ROPE,
        "attention.q_lora_rank": s.q_lora,
        "attention.sliding_window": 128,
        "attention.output_group_count": OUTPUT_GROUPS,
        "attention.output_lora_rank": OUTPUT_RANK,
        "attention.compress_ratios": [
            PERIODS[i % 2] * (s.window_layers <= i < s.layers) for i in range(s.layers + s.mtp)
        ],
        "attention.compress_rope_freq_base": 160000.0,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": 1,
        "expert_shared_count": s.shared_experts,
        "expert_gating_func": 4,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.5,
        "swiglu_clamp_exp": [10.0] * (s.layers + s.mtp),
    }
    write_keys(w, s, keys | (deepseek41.own_keys(s) if s.arch == deepseek41.ARCH else {}))


def write_keys(w: gguf.GGUFWriter, s: Shape, keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        w.kv_data[0].pop(f"{s.arch}.{key}", None)
        if isinstance(value, np.ndarray | np.generic):  # whose exact type llama.cpp insists on
            kinds = [Type.ARRAY] * value.ndim + [Type[value.dtype.name.upper()]]
            value = value.tolist()
        else:
            kinds = [Type.UINT32 if type(value) is int else Type.get_type(value)]
        w.add_key_value(f"{s.arch}.{key}", value, *kinds)


def write_metadata(w: gguf.GGUFWriter, s: Shape) -> None:
    w.add_block_count(s.layers + s.mtp)
    if s.mtp:
        w.add_nextn_predict_layers(1)
    w.add_context_length(s.context)
    w.add_vocab_size(s.vocab)
    w.add_embedding_length(s.hidden)
    w.add_feed_forward_length(s.dense_ff)
    w.add_head_count(s.heads)
    w.add_head_count_kv(s.kv_heads)
    w.add_layer_norm_rms_eps(1e-6)
    w.add_rope_freq_base(10000.0)
    if s.experts:
        w.add_expert_count(s.experts)
        w.add_expert_used_count(s.experts_used)
        w.add_expert_feed_forward_length(s.expert_ff)
    if s.arch in ("qwen3moe", "gpt-oss", *DELTA_NETS, *COMPRESSED):
        w.add_key_length(s.head)
        w.add_value_length(s.head)
    if s.index_heads:
        w.add_indexer_head_count(s.index_heads)
        w.add_indexer_key_length(HEAD)
        w.add_indexer_top_k(512 if s.arch in COMPRESSED else 2048)
    if s.arch == "gpt-oss":
        w.add_sliding_window(128)
    elif s.arch in COMPRESSED:
        write_v4_metadata(w, s)
    elif s.arch in DELTA_NETS:
        w.add_rope_dimension_count(ROPE)
        w.add_expert_shared_feed_forward_length(s.expert_ff)
        w.add_ssm_conv_kernel(DELTA_TAPS)
        w.add_ssm_state_size(HEAD)
        w.add_ssm_group_count(DELTA_KEY_HEADS)
        w.add_ssm_time_step_rank(s.delta_heads)
        w.add_ssm_inner_size(s.delta_heads * HEAD)
    elif s.arch in LATENT:
        w.add_q_lora_rank(s.q_lora)
        w.add_kv_lora_rank(KV_LORA)
        w.add_key_length(KV_LORA + ROPE)
        w.add_value_length(KV_LORA)
        w.add_key_length_mla(s.nope + ROPE)
        w.add_value_length_mla(s.head)
        w.add_rope_dimension_count(ROPE)
        w.add_leading_dense_block_count(s.dense_layers)
        w.add_expert_shared_count(s.shared_experts)
        w.add_expert_weights_scale(2.5 if s.sigmoid_router else 1.0)
        w.add_expert_weights_norm(s.sigmoid_router)
        gating = gguf.ExpertGatingFuncType
        w.add_expert_gating_func(gating.SIGMOID if s.sigmoid_router else gating.SOFTMAX)

    if s.arch in everyday.MODELS:
        write_keys(w, s, everyday.own_keys(s))

    kinds = gguf.TokenType
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256))]
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256
    filler = s.vocab - len(pieces)
    w.add_tokenizer_model("llama")
    w.add_token_list(pieces + [f"▁w{i}" for i in range(filler)])
    w.add_token_types(types + [kinds.NORMAL] * filler)
    w.add_token_scores([0.0] * s.vocab)
    w.add_unk_token_id(0)
    w.add_bos_token_id(1)
    w.add_eos_token_id(2)

"""The tensor names of transformers, and of Mistral's own format, as GGUF's."""

import re

from runtime.checkpoint.quantized.eight_bit import SMOOTHING

_GLOBALS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_GLOBALS |= {"tok_embeddings": "token_embd", "norm": "output_norm"}  # Mistral's own names

# Within a layer, after Mixtral's and Granite's `block_sparse_moe` has been read as `mlp`.
_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.linear_attn": "attn_output",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.linear_mlp": "ffn_linear",  # llama.cpp has no name for it
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.router.layer": "ffn_gate_inp",
    "mlp.input_linear": "ffn_gate_up_exps",
    "mlp.output_linear": "ffn_down_exps",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    # Mistral's own names, after `feed_forward` has been read as `mlp`.
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "mlp.w1": "ffn_gate",
    "mlp.w3": "ffn_up",
    "mlp.w2": "ffn_down",
}
# Those whose names end in neither `.weight` nor `.bias`.
_PARAMETERS = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
_EXPERT_PARTS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_EXPERT_PARTS |= {"w1": "gate", "w3": "up", "w2": "down"}

IN_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d{1,9})\.(.*)")
_OTHER_MLP = re.compile(r"^(block_sparse_moe|feed_forward)\.")
_ONE_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(\w+)")


def gguf_name(name: str) -> str:
    """An unknown name is returned as it is, to be refused as a leftover."""
    if name.endswith(SMOOTHING):
        return gguf_name(name.partition(SMOOTHING)[0]) + SMOOTHING
    if not (match := IN_LAYER.fullmatch(name)):
        module, _, suffix = name.replace(".language_model.", ".").rpartition(".")
        return f"{_GLOBALS[module]}.{suffix}" if module in _GLOBALS else name
    layer, inner = f"blk.{match[1]}.", _OTHER_MLP.sub("mlp.", match[2])
    if inner in _PARAMETERS:
        return layer + _PARAMETERS[inner]
    module, _, suffix = inner.rpartition(".")
    if module in _MODULES:
        return f"{layer}{_MODULES[module]}.{suffix}"
    if (expert := _ONE_EXPERT.fullmatch(module)) and expert[2] in _EXPERT_PARTS:
        return f"{layer}ffn_{_EXPERT_PARTS[expert[2]]}.{expert[1]}.{suffix}"
    return name

"""transformers' tensor names as GGUF's."""

import re

from runtime.checkpoint.eight_bit import SMOOTHING

_GLOBALS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}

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
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}
# Those whose names end in neither `.weight` nor `.bias`.
_PARAMETERS = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
_EXPERT_PARTS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_EXPERT_PARTS |= {"w1": "gate", "w3": "up", "w2": "down"}

IN_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.(.*)")
_ONE_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(\w+)")


def gguf_name(name: str) -> str:
    """An unknown name is returned as it is, to be refused as a leftover."""
    if name.endswith(SMOOTHING):
        return gguf_name(name.partition(SMOOTHING)[0]) + SMOOTHING
    if not (match := IN_LAYER.fullmatch(name)):
        module, _, suffix = name.rpartition(".")
        return f"{_GLOBALS[module]}.{suffix}" if module in _GLOBALS else name
    layer, inner = f"blk.{match[1]}.", match[2].replace("block_sparse_moe.", "mlp.")
    if inner in _PARAMETERS:
        return layer + _PARAMETERS[inner]
    module, _, suffix = inner.rpartition(".")
    if module in _MODULES:
        return f"{layer}{_MODULES[module]}.{suffix}"
    if (expert := _ONE_EXPERT.fullmatch(module)) and expert[2] in _EXPERT_PARTS:
        return f"{layer}ffn_{_EXPERT_PARTS[expert[2]]}.{expert[1]}.{suffix}"
    return name

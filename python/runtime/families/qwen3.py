"""Qwen3 and Qwen3-MoE: Llama with each head's query and key normalised before RoPE."""

from functools import partial

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.rope import read_rope
from runtime.families.scope import Scope
from runtime.graph.ops import Op


def qwen3(model: Scope) -> Op:
    attend = partial(attention, rope=read_rope(model, "half"), norms="each head")
    return decoder(model, attend, mlp_or_experts)

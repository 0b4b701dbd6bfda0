"""Qwen3 and Qwen3-MoE: Llama with each head's query and key normalised before RoPE."""

from functools import partial

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.graph.ops import Op


def qwen3(model: ModelReader) -> Op:
    attend = partial(attention, rope=read_rope(model, "half"), norms="each head")
    return decoder(model, attend, mlp_or_experts)

"""Qwen3 and Qwen3-MoE: Llama with each head's query and key normalised before RoPE."""

from functools import partial

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import optional_window_keys, softmax_expert_keys
from runtime.checkpoint.settings import Settings
from runtime.families.common.blocks import attention, decoder, mlp_or_experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.qwen.qwen2 import dense_keys
from runtime.graph.ops import Op


def qwen3(model: ModelReader) -> Op:
    attend = partial(attention, rope=read_rope(model, "half"), norms="each head")
    return decoder(model, attend, mlp_or_experts)


def _moe_keys(config: Settings) -> Keys:
    windows = optional_window_keys(config, lambda layer: True)
    return windows | softmax_expert_keys(config, normalize=False)


FAMILY = Family(
    wire=qwen3,
    model_types={
        "qwen3": ModelType("qwen3", dense_keys, {"head_dim": 128}),
        "qwen3_moe": ModelType("qwen3moe", _moe_keys),
    },
    can_smooth=True,
)

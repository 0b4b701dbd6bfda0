"""Qwen2 and Qwen2-MoE, whose experts' weights are not normalised."""

from functools import partial

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import optional_window_keys, softmax_expert_keys
from runtime.checkpoint.settings import Settings
from runtime.families.common.blocks import attention, decoder, mlp_or_experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.routing import softmax_route
from runtime.graph.ops import Op


def qwen2(model: ModelReader) -> Op:
    attend = partial(attention, rope=read_rope(model, "half"))
    route = partial(softmax_route, normalize=False)
    return decoder(model, attend, partial(mlp_or_experts, route=route))


def dense_keys(config: Settings) -> Keys:
    first = config.integer("max_window_layers", 28)
    return optional_window_keys(config, lambda layer: layer >= first)


def _moe_keys(config: Settings) -> Keys:
    sliding = range(0, config.integer("max_window_layers", 28), 2)
    windows = optional_window_keys(config, sliding.__contains__)
    return windows | softmax_expert_keys(config, normalize=False)


FAMILY = Family(
    wire=qwen2,
    model_types={
        "qwen2": ModelType("qwen2", dense_keys),
        "qwen2_moe": ModelType("qwen2moe", _moe_keys),
    },
    can_smooth=True,
)

"""MiniMax-M2: queries and keys are normalised across all heads, and routing is by sigmoid."""

from functools import partial

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import expert_keys
from runtime.checkpoint.settings import Settings
from runtime.families.common.blocks import attention, decoder, experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.routing import biased_route
from runtime.graph.ops import Op


def minimax_m2(model: ModelReader) -> Op:
    attend = partial(attention, rope=read_rope(model, "half"), norms="all heads")
    return decoder(model, attend, partial(experts, route=partial(biased_route, normalize=True)))


def _keys(config: Settings) -> Keys:
    config.expect("scoring_func", "sigmoid")
    width = config.integer("intermediate_size")
    keys = expert_keys(config) | {"expert_feed_forward_length": width, "expert_gating_func": 2}
    if "rotary_dim" in config:
        keys["rope.dimension_count"] = config.integer("rotary_dim")
    return keys


_DEFAULTS = {"head_dim": 128, "rope_theta": 5e6, "partial_rotary_factor": 1.0}

FAMILY = Family(
    wire=minimax_m2,
    model_types={"minimax_m2": ModelType("minimax-m2", _keys, _DEFAULTS)},
    can_smooth=True,
)

"""DeepSeek V3.2: V3, with an indexer that chooses the tokens that each layer attends to."""

from dataclasses import replace
from functools import partial

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import grouped_expert_keys
from runtime.checkpoint.settings import Settings
from runtime.families.common.blocks import decoder, mlp_or_experts
from runtime.families.common.indexer import (
    INDEXER_NAMES,
    expect_indexed_layers,
    indexer_keys,
    token_indexer,
)
from runtime.families.common.latent import (
    LATENT_NAMES,
    latent_attention,
    latent_family,
    latent_keys,
)
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.routing import biased_route
from runtime.graph.ops import Op


def deepseek32(model: ModelReader) -> Op:
    rope = read_rope(model, "adjacent", scales_scores=True)
    choose = partial(token_indexer, rope=replace(rope, pairing="half"))
    attend = partial(latent_attention, rope=rope, choose=choose)
    return decoder(model, attend, partial(mlp_or_experts, route=biased_route))


def _keys(config: Settings) -> Keys:
    config.expect("rope_interleave", True)
    expect_indexed_layers(config)
    routing = grouped_expert_keys(config, dense_layers=3)
    return routing | latent_keys(config) | indexer_keys(config, heads=64)


FAMILY = latent_family(
    wire=deepseek32,
    model_types={"deepseek_v32": ModelType("deepseek32", _keys)},
    folder_names={**LATENT_NAMES, **INDEXER_NAMES},
)

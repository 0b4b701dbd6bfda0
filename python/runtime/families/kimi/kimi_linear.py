"""Kimi Linear: delta attention in most layers, and latent attention without RoPE in the rest."""

from functools import partial

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import grouped_expert_keys
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.families.common import kda, latent
from runtime.families.common.blocks import decoder, mlp_or_experts
from runtime.families.common.reader import ModelReader
from runtime.families.common.routing import biased_route
from runtime.graph.ops import Op


def kimi_linear(model: ModelReader) -> Op:
    def attend(layer: ModelReader, x: Op) -> Op:
        if kda.is_recurrent(layer):
            return kda.delta_attention(layer, x)
        return latent.latent_attention(layer, x)

    route = partial(biased_route, normalize=True)
    return decoder(model, attend, partial(mlp_or_experts, route=route))


def kimi_keys(config: Settings) -> Keys:
    config.expect("mla_use_nope", True)
    routing = grouped_expert_keys(config, dense_layers=1)
    recurrent = kda.delta_attention_keys(config, lambda layer: layer == 0 or layer % 4 > 0)
    return routing | latent.latent_keys(config) | recurrent


def _from_folder(layer: Layer, config: Settings) -> None:
    """This family's GGUF keeps the folder's shape of the decay."""
    kda.delta_attention_from_folder(layer, config)
    layer.change("ssm_a", lambda weight: views.refolded(weight, 1, 1, weight.columns, 1))


def _arrange(layer: Layer) -> None:
    kda.arrange_delta_attention(layer)
    latent.arrange_up_projections(layer)


def _arranged_keys(settings: Settings) -> Keys:
    keys = latent.split_layout_keys(settings)
    del keys["attention.head_count_kv"]  # whose zeros mark the recurrent layers
    return keys


SPELLINGS = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
    "scoring_func": "moe_router_activation_func",
}
DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 1 << 20}

FAMILY = latent.latent_family(
    wire=kimi_linear,
    model_types={"kimi_linear": ModelType("kimi-linear", kimi_keys, DEFAULTS, spellings=SPELLINGS)},
    folder_names={**latent.LATENT_NAMES, **kda.FOLDER_NAMES},
    from_folder=_from_folder,
    arrange=_arrange,
    arranged_keys=_arranged_keys,
)

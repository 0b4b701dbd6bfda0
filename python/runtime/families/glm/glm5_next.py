"""GLM-5.3-Flash: hyper-connections, delta attention, and indexed latent attention without RoPE."""

from dataclasses import replace
from functools import partial

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import grouped_expert_keys
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common import kda, latent
from runtime.families.common.blocks import Sum, clamped_mlp_or_experts, decoder
from runtime.families.common.indexer import INDEXER_NAMES, indexer_keys, own_indexers
from runtime.families.common.reader import ModelReader
from runtime.families.common.routing import biased_route
from runtime.families.common.streams import HyperConnections
from runtime.families.kimi import kimi_linear
from runtime.graph.ops import Cache, Compress, Op, Select

_INDEX_EPS = 1e-6  # fixed in the authors' code


def glm5_next(model: ModelReader) -> Op:
    choices: list[Select] = []

    def choose(layer: ModelReader, x: Op, query_latent: Op) -> Select:
        if layer.settings.flag("attention.indexer.types", True):
            choices.append(_select(layer, x, query_latent))
        elif choices:
            layer.skip("indexer")
        else:
            raise ModelError("the first layer that attends has no indexer of its own")
        return choices[-1]

    def attend(layer: ModelReader, x: Op) -> Op:
        if kda.is_recurrent(layer):
            return kda.delta_attention(layer, x)
        return latent.latent_attention(layer, x, eps=layer.norm_eps, choose=choose)

    feed_forward = partial(clamped_mlp_or_experts, route=biased_route)
    return decoder(model, attend, feed_forward, residual=Sum if model.is_head else HyperConnections)


def _select(layer: ModelReader, x: Op, query_latent: Op) -> Select:
    """Each key that it scores is pooled from a run of tokens."""
    settings = layer.settings
    period = settings.integer("attention.indexer.kpool", least=1)
    tokens = settings.integer("attention.indexer.top_k", least=period)
    settings.expect("attention.indexer.kpool_select_tail", True)
    eps = settings.number("attention.layer_norm_epsilon", _INDEX_EPS, above=0)
    key = layer.layer_norm("indexer.k_norm", layer.linear("indexer.attn_k", x), eps)
    raw = Cache((key, layer.linear("indexer_compressor_gate", x)), 1, window=period)
    pooled = Compress(raw, period, layer.weight("indexer_compressor_ape"))
    query, weights = layer.linear("indexer.attn_q_b", query_latent), layer.linear("indexer.proj", x)
    return Select(query, Cache((pooled,), 1, period=period), tokens // period, weights)


def _keys(config: Settings) -> Keys:
    config.expect("mhc", True)
    config.expect("qk_rope_head_dim", 0)
    recurrent = kda.delta_attention_keys(
        config, lambda layer: layer % 4 != 3, _decay_bound(config), others=["indexed_attention"]
    )
    limits = [config.number("swiglu_limit", 10.0)] * len(recurrent["attention.head_count_kv"])
    own = {
        "attention.layer_norm_epsilon": _INDEX_EPS,
        "attention.indexer.kpool": config.integer("index_kpool", 16),
        "attention.indexer.kpool_select_tail": config.flag("index_kpool_always_select_tail", True),
        "attention.indexer.types": own_indexers(config),
        "hyper_connection.count": config.integer("hc_mult", 4),
        "hyper_connection.sinkhorn_iterations": config.integer("hc_sinkhorn_iters", 20),
        "hyper_connection.epsilon": config.number("hc_eps", 1e-6),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }
    routing = grouped_expert_keys(config, dense_layers=3)
    return routing | latent.latent_keys(config) | recurrent | indexer_keys(config, heads=32) | own


def _decay_bound(config: Settings) -> float:
    """A null switches the bound off, unless the publisher's `safe_gate` asks for it."""
    nested = config.section("linear_attn_config")
    stated = nested.values.get("gate_lower_bound", config.values.get("linear_lower_bound", -5))
    if stated is None and not (nested.values and nested.flag("safe_gate", True)):
        return 0
    return config.number("linear_lower_bound", -5.0)


_TYPE = ModelType("glm5-next", _keys, {"rms_norm_eps": 1e-5, "qk_rope_head_dim": 0})
_MIXES = [(branch, part) for branch in ("attn", "ffn") for part in ("fn", "base", "scale")]

FAMILY = replace(
    kimi_linear.FAMILY,
    wire=glm5_next,
    model_types={"glm5_next": _TYPE, "glm5_next_text": _TYPE},
    other_architectures=("glm5next",),
    folder_names={
        **kimi_linear.FAMILY.folder_names,
        **{f"hc_{branch}_{part}": f"hc_{branch}_{part}.weight" for branch, part in _MIXES},
        **{f"{branch}_hc.{part}": f"hc_{branch}_{part}.weight" for branch, part in _MIXES},
        **INDEXER_NAMES,
        "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
        "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
    },
    from_folder=kda.delta_attention_from_folder,
)

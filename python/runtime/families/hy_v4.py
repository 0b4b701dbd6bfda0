"""Hy4: GLM-5's sparse attention with sinks and a gate, on streams that never mix."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import dense_lead, grouped_expert_keys, layer_count
from runtime.checkpoint.settings import Settings
from runtime.families.common import indexer
from runtime.families.common.blocks import Branch, decoder, mlp_or_experts
from runtime.families.common.latent import (
    LATENT_NAMES,
    latent_attention,
    latent_family,
    latent_keys,
)
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.routing import biased_route
from runtime.families.common.streams import HyperConnections
from runtime.graph import Weight
from runtime.graph.ops import SWIGLU, Glu, HyperWeights, Op, WriteStreams
from runtime.graph.ops.basic import expect_shape


@dataclass(frozen=True)
class _Independent(HyperConnections):
    """Half of a connection's rows give the weights to read by, and half those to write by."""

    def through(self, layer: ModelReader, name: str, branch: Branch) -> Self:
        magnitude = layer.settings.number("hyper_connection.magnitude", above=0)
        fn, scale, base = (layer.weight(f"hc_{name}_{part}") for part in ("fn", "scale", "base"))
        expect_shape(fn, 2 * self.count, self.streams.width)
        read, write = zip(*map(_halves, (fn, scale, base)), strict=True)
        result = branch(layer, layer.norm(f"{name}_norm", self._read(self._gates(layer, *read))))
        by = self._gates(layer, *write, magnitude=magnitude)
        return replace(self, streams=WriteStreams(self.streams, result * magnitude, by))

    def final(self, model: ModelReader) -> Op:
        weights = (model.weight(f"output_hc_{part}") for part in ("fn", "scale", "base"))
        return model.norm("output_norm", self._read(self._gates(model, *weights)))

    def _gates(self, layer: ModelReader, *weights: Weight, magnitude: float = 1) -> Op:
        """Times `magnitude`, they are magnitude * sigmoid + eps."""
        fn, scale, base = weights
        eps = layer.settings.number("hyper_connection.epsilon", above=0) / magnitude
        return HyperWeights(self.streams, self.count, fn, scale, base, layer.norm_eps, eps)


def _halves(weight: Weight) -> list[Weight]:
    sizes = {f"{weight.name}:{part}": weight.shape[0] // 2 for part in ("read", "write")}
    return list(views.split(weight, sizes).values())


def hy_v4(model: ModelReader) -> Op:
    """Some models have no indexer."""
    rope, choose = read_rope(model, "adjacent", scales_scores=True), None
    if model.settings.integer("attention.indexer.top_k", 0):
        own = partial(indexer.token_indexer, rope=rope, eps=model.norm_eps, turns_last=True)
        choose = indexer.reusing(own)

    def feed_forward(layer: ModelReader, x: Op) -> Op:
        routed = Glu(limit=max(layer.settings.number("swiglu_clamp_exp", 0.0), 0))
        return mlp_or_experts(layer, x, partial(biased_route, normalize=True), routed, SWIGLU)

    attend = partial(latent_attention, rope=rope, choose=choose, sinks=True)
    return decoder(model, attend, feed_forward, residual=_Independent)


def _restated(config: Settings) -> dict[str, Any]:
    """A file with no indexer lists full layers alone, and no types of indexer."""
    types = config.values.get("layer_types")
    if isinstance(types, list) and types.count("full_attention") == len(types):
        return {}
    usual = ["full" if i == 0 or i % 4 == 1 else "shared" for i in range(layer_count(config))]
    return {"indexer_types": config.values.get("indexer_types") or usual}


def _keys(config: Settings) -> Keys:
    config.expect("rope_interleave", True)
    keys = grouped_expert_keys(config, dense_layers=1) | latent_keys(config)
    if "indexer_types" in config:
        indexer.expect_indexed_layers(config)
        keys |= indexer.indexer_keys(config, heads=16)
        keys["attention.indexer.types"] = indexer.own_indexers(config)
    return keys | {
        "leading_dense_block_count": dense_lead(config, 1),
        "swiglu_clamp_exp": [config.number("swiglu_limit", 10.0)] * layer_count(config),
        "hyper_connection.count": config.integer("hc_mult", 4),
        "hyper_connection.epsilon": config.number("hc_eps", 1e-6),
        "hyper_connection.magnitude": config.number("hc_magnitude", 2.0),
    }


def _names() -> dict[str, str]:
    """Each has the publisher's name, and then those that transformers saves."""
    names = {**LATENT_NAMES, **indexer.INDEXER_NAMES}
    names |= {f"self_attn.{own}": "attn_gate" for own in ("linear_gate", "gate_proj")}
    names |= {"mlp.linear_gate": "ffn_gate", "mlp.shared_experts.linear_gate": "ffn_gate_shexp"}
    names |= {f"self_attn.{own}": "attn_sinks.weight" for own in ("learnable_sink_param", "sinks")}
    for part in ("fn", "base", "scale"):
        for stem in ("hc_head.hc_head_", "hc_pre.hc_head.hc_head_", "hc_head.hc_"):
            names[f"model.{stem}{part}"] = f"output_hc_{part}.weight"
        for branch, module in (("attn", "attn"), ("ffn", "mlp")):
            stems = (
                f"hc_{module}_layer.hc_pre.hc_",
                f"hc_pre.hc_{module}_layer.hc_",
                f"{branch}_hc.",
            )
            for own in (stem + part for stem in stems):
                names[own] = f"hc_{branch}_{part}.weight"
    return names


_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "routed_scaling_factor": 2.827}

FAMILY = latent_family(
    wire=hy_v4,
    model_types={"hy_v4": ModelType("hy_v4", _keys, _DEFAULTS, restated=_restated)},
    folder_names=_names(),
)

"""DeepSeek V4: a short window beside compressed rows, on several residual streams.

One cached row is every head's key and value, so RoPE is undone on attention's result.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import each_layer, expert_keys
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.views import reshaped
from runtime.families.common.blocks import clamped_mlp_or_experts, decoder
from runtime.families.common.family import Family
from runtime.families.common.indexer import indexer_keys
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.routing import biased_route
from runtime.families.common.streams import HyperConnections
from runtime.graph.ops import Attend, Cache, Compress, GroupedLinear, Op, Rope, Rotate, Select

_INDEXED_PERIOD = 4  # a layer with this one may not lack its indexer


def deepseek4(model: ModelReader) -> Op:
    near, far = ropes(model)
    top_k = model.settings.integer("attention.indexer.top_k", least=1)
    attend = partial(_attention, near=near, far=far, top_k=top_k)
    return decoder(model, attend, experts, residual=HyperConnections)


def ropes(model: ModelReader) -> tuple[Rope, Rope]:
    """Layers that compress have the second, and only that is scaled."""
    base = model.settings.number("attention.compress_rope_freq_base", above=1)
    magnitude = model.settings.number("rope.scaling.yarn_attn_factor", 1.0, above=0)
    far = {"rope.freq_base": base, "rope.scaling.yarn_attn_factor": magnitude}
    return _rope(model, {"rope.scaling.type": "none"}), _rope(model, far)


def _rope(model: ModelReader, keys: Keys) -> Rope:
    settings = model.settings
    values = {**settings.values, **{settings.prefix + key: value for key, value in keys.items()}}
    return read_rope(replace(model, settings=replace(settings, values=values)), "adjacent")


def _attention(layer: ModelReader, x: Op, near: Rope, far: Rope, top_k: int) -> Op:
    heads, period = layer.settings.integer("attention.head_count", least=1), _period(layer)
    rope = far if period else near
    query_latent = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x))
    query = layer.bare_norm(layer.linear("attn_q_b", query_latent), heads)
    is_indexed = period == _INDEXED_PERIOD or (period > 0 and "indexer.proj" in layer)
    window, choice = window_cache(layer, x, rope), None
    compressed = _compressed(layer, "attn", x, rope) if period else None
    if is_indexed:
        keys = _compressed(layer, "indexer", x, rope)
        choice = choice_among(layer, x, query_latent, rope, keys, top_k)
    return attention_output(layer, query, rope, window, compressed, choice)


def window_cache(layer: ModelReader, x: Op, rope: Rope) -> Cache:
    row = turned(layer.norm("attn_kv_a_norm", layer.linear("attn_kv", x)), 1, rope)
    return Cache((row,), 1, layer.settings.integer("attention.sliding_window", least=1))


def attention_output(
    layer: ModelReader,
    query: Op,
    rope: Rope,
    window: Cache,
    compressed: Cache | None,
    choice: Select | None,
    block: int = 0,
) -> Op:
    heads, sinks = (
        layer.settings.integer("attention.head_count", least=1),
        layer.weight("attn_sinks"),
    )
    query, scale = turned(query, heads, rope), window.width**-0.5
    mixed = Attend(query, window, heads, scale, sinks, compressed, choice, block)
    groups = layer.settings.integer("attention.output_group_count", least=1)
    down = layer.weight("attn_output_a")
    reduced = GroupedLinear(
        turned(mixed, heads, rope.backwards()), reshaped(down, groups, down.rows // groups)
    )
    return layer.linear("attn_output_b", reduced)


def _period(layer: ModelReader) -> int:
    return layer.settings.integer("attention.compress_ratios")


def turned(x: Op, heads: int, rope: Rope) -> Op:
    """RoPE is on each head's last columns."""
    return Rotate(x, heads, rope, start=max(0, x.width // heads - rope.width))


def _compressed(layer: ModelReader, owner: str, x: Op, rope: Rope) -> Cache:
    """Raw rows twice as wide as an entry make it overlap the one before."""
    name, period = f"{owner}_compressor", _period(layer)
    values, logits = (layer.linear(f"{name}_{part}", x) for part in ("kv", "gate"))
    runs = values.width // layer.weight(f"{name}_norm").columns
    pooled = Compress(
        Cache((values, logits), 1, runs * period), period, layer.weight(f"{name}_ape")
    )
    entries = turned(layer.norm(f"{name}_norm", pooled), 1, replace(rope, lag=period - 1))
    return Cache((entries,), 1, period=period)


def choice_among(
    layer: ModelReader, x: Op, query_latent: Op, rope: Rope, keys: Cache, top_k: int
) -> Select:
    weights = layer.linear("indexer.proj", x)
    query = turned(layer.linear("indexer.attn_q_b", query_latent), weights.width, rope)
    return Select(query, keys, top_k, weights)


def experts(layer: ModelReader, x: Op) -> Op:
    layer.skip("exp_probs_b_vl.")  # routes the tokens of images
    return clamped_mlp_or_experts(layer, x, biased_route)


def _restated(config: Settings) -> dict[str, Any]:
    """transformers saves both RoPEs whole. The publisher gives two bases, and one scaling."""
    key = "rope_scaling" if "rope_scaling" in config else "rope_parameters"
    near, far = (config.section(key).section(name) for name in ("main", "compress"))
    if not far.values:
        return {key: {"attention_factor": 1.0, **config.section(key).values}}
    near.expect("rope_type", "default")
    scaling = {**far.values, "rope_theta": near.number("rope_theta")}
    return {key: scaling, "compress_rope_theta": far.number("rope_theta")}


def _periods(config: Settings) -> list[int]:
    if "layer_types" not in config:
        return [layer.integer("compress_ratios") for layer in each_layer(config, "compress_ratios")]
    rates, periods = config.section("compress_rates"), {"sliding_attention": 0}
    for short, kind, usual in (
        ("csa", "compressed_sparse_attention", 4),
        ("hca", "heavily_compressed_attention", 128),
    ):
        periods[kind] = config.integer(
            f"compress_rate_{short}", rates.integer(kind, usual), least=1
        )
    layers = each_layer(config, "layer_types")
    for layer in layers:
        layer.expect("layer_types", *periods)
    return [periods[layer.text("layer_types")] for layer in layers]


def _hash_layers(config: Settings) -> int:
    if "mlp_layer_types" not in config:
        return config.integer("num_hash_layers", 3)
    layers = each_layer(config, "mlp_layer_types")
    return sum(layer.text("mlp_layer_types") == "hash_moe" for layer in layers)


def config_keys(config: Settings) -> Keys:
    config.expect("scoring_func", "sqrtsoftplus")
    config.expect("topk_method", "noaux_tc")
    config.expect("norm_topk_prob", True)
    periods, streams = _periods(config), config.integer("hc_mult", 4)
    limits = [config.number("swiglu_limit", 10.0)] * len(periods)
    keys = expert_keys(config) | indexer_keys(config, heads=64, top_k=512)
    if "qk_rope_head_dim" in config:
        keys["rope.dimension_count"] = config.integer("qk_rope_head_dim")
    return keys | {
        "attention.q_lora_rank": config.integer("q_lora_rank"),
        "attention.sliding_window": config.integer("sliding_window", 128),
        "attention.output_group_count": config.integer("o_groups", 8),
        "attention.output_lora_rank": config.integer("o_lora_rank", 1024),
        "attention.compress_ratios": periods,
        "attention.compress_rope_freq_base": config.number("compress_rope_theta", 160000.0),
        "embedding_length_out": streams * config.integer("hidden_size"),
        "hyper_connection.count": streams,
        "hyper_connection.sinkhorn_iterations": config.integer("hc_sinkhorn_iters", 20),
        "hyper_connection.epsilon": config.number("hc_eps", 1e-6),
        "hash_layer_count": _hash_layers(config),
        "expert_shared_count": config.integer("n_shared_experts", 1),
        "expert_gating_func": 4,
        "expert_weights_norm": True,
        "expert_weights_scale": config.number("routed_scaling_factor", 1.5, above=0),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def _names() -> dict[str, str]:
    """The publisher's, and then transformers', which may save a mixture of the two."""
    attention: dict[str, tuple[str, ...]] = {
        "attn_sinks.weight": ("attn_sink", "sinks"),
        "attn_q_a": ("wq_a", "q_a_proj"),
        "attn_q_a_norm": ("q_norm", "q_a_norm"),
        "attn_q_b": ("wq_b", "q_b_proj"),
        "attn_kv": ("wkv", "kv_proj"),
        "attn_kv_a_norm": ("kv_norm", "norm"),
        "attn_output_a": ("wo_a", "o_a_proj"),
        "attn_output_b": ("wo_b", "o_b_proj"),
        "indexer.attn_q_b": ("indexer.wq_b", "compressor.indexer.q_b_proj"),
        "indexer.proj": ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
    }
    compressors = {"attn": ["compressor"], "indexer": ["indexer.compressor", "compressor.indexer"]}
    for owner, modules in compressors.items():
        for part, spellings in (
            ("kv", ("wkv", "kv_proj")),
            ("gate", ("wgate", "gate_proj")),
            ("norm", ("norm", "kv_norm")),
            ("ape.weight", ("ape", "position_bias")),
        ):
            stored = tuple(f"{module}.{own}" for module in modules for own in spellings)
            attention[f"{owner}_compressor_{part}"] = stored
    names = {
        f"{module}.{own}": name
        for module in ("attn", "self_attn")
        for name, spellings in attention.items()
        for own in spellings
    }
    for part in ("fn", "base", "scale"):
        for own in (f"hc_head_{part}", f"model.hc_head_{part}", f"model.hc_head.hc_{part}"):
            names[own] = f"output_hc_{part}.weight"
        for branch in ("attn", "ffn"):
            for own in (f"hc_{branch}_{part}", f"{branch}_hc.{part}"):
                names[own] = f"hc_{branch}_{part}.weight"
    return names | {
        "embed": "token_embd",
        "norm": "output_norm",
        "head": "output",
        "attn_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "mlp.gate.bias": "exp_probs_b.bias",
        "mlp.gate.bias_vl": "exp_probs_b_vl.bias",
        "mlp.gate.tid2eid": "ffn_gate_tid2eid.weight",
        "mlp.shared_experts.w1": "ffn_gate_shexp",
        "mlp.shared_experts.w3": "ffn_up_shexp",
        "mlp.shared_experts.w2": "ffn_down_shexp",
    }


_DEFAULTS = {"head_dim": 512, "num_key_value_heads": 1, "partial_rotary_factor": 0.125}
MODEL_TYPE = ModelType("deepseek4", config_keys, _DEFAULTS, restated=_restated)

FAMILY = Family(
    wire=deepseek4,
    model_types={"deepseek_v4": MODEL_TYPE},
    folder_names=_names(),
    raw_tensors=r".*\.tid2eid",
)

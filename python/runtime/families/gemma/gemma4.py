"""Gemma 4: Gemma 3 with wider heads in its full layers, and a scale on each layer's sum.

The largest have experts beside the MLP. The smallest have an embedding for each layer, and their
later layers attend to earlier layers' caches.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import layer_count
from runtime.checkpoint.hf.rope import layered_rope
from runtime.checkpoint.layer import Layer, split_qkv
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common.blocks import (
    Branch,
    Residual,
    decoder,
    experts,
    mlp,
    soft_capped,
    window_of,
)
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope, window_rope
from runtime.families.common.routing import softmax_route
from runtime.families.gemma import gemma3
from runtime.families.gemma.gemma3 import GEGLU, PERIOD
from runtime.graph.ops import Attend, Cache, Gated, Lookup, Op, OutputRows, RmsNorm, Rotate, Slice


@dataclass(frozen=True)
class _Sum:
    """Its branches take the sum itself, since they have several norms."""

    x: Op
    embeddings: Op | None  # every layer's own, side by side

    @classmethod
    def start(cls, model: ModelReader, x: Op) -> Self:
        if not (width := model.settings.integer("embedding_length_per_layer_input", 0)):
            return cls(x, None)
        projected = model.linear("per_layer_model_proj", x) * x.width**-0.5
        normed = model.norm("per_layer_proj_norm", projected, heads=projected.width // width or 1)
        table = model.weight(name := "per_layer_token_embd")
        own = Lookup(name, table.columns, table)
        if own.table.rows != model.weight("token_embd").rows:
            raise ModelError(f"tensor {own.table.name} lacks rows for some tokens")
        return cls(x, (normed + own * width**0.5) * 0.5**0.5)

    def through(self, layer: ModelReader, name: str, branch: Branch) -> Residual:
        x = self.x + branch(layer, self.x)
        if name == "ffn" and self.embeddings:
            gate, index = layer.linear("inp_gate", x), layer.settings.layer or 0
            own: Op = Slice(self.embeddings, range(index * gate.width, (index + 1) * gate.width))
            opened = Gated(gate, OutputRows(own) if layer.is_last_layer else own, GEGLU)
            x += layer.norm("post_norm", layer.linear("proj", opened))
        if name == "ffn" and "layer_output_scale" in layer:
            x *= views.refolded(layer.weight("layer_output_scale"), 1).floats().item()
        return replace(self, x=x)

    def on_outputs(self) -> Residual:
        return replace(self, x=OutputRows(self.x))

    def final(self, model: ModelReader) -> Op:
        return model.norm("output_norm", self.x)


def gemma4(model: ModelReader) -> Op:
    settings = model.settings
    full, local = read_rope(model, "half"), window_rope(model, "half")
    writers = settings.integer("block_count") - settings.integer("attention.shared_kv_layers", 0)
    latest: dict[int, Cache] = {}  # by window

    def attend(layer: ModelReader, x: Op) -> Op:
        x, window = layer.norm("attn_norm", x), window_of(layer, PERIOD)
        rope = local if window else full
        heads = layer.settings.integer("attention.head_count", least=1)
        query = layer.norm("attn_q_norm", layer.linear("attn_q", x), heads=heads)
        if (layer.settings.layer or 0) < writers:
            key = layer.linear("attn_k", x)
            value = layer.linear("attn_v", x) if window or "attn_v" in layer else key
            kv_heads = key.width * heads // query.width or 1
            key = Rotate(layer.norm("attn_k_norm", key, heads=kv_heads), kv_heads, rope)
            latest[window] = Cache((key, layer.bare_norm(value, kv_heads)), kv_heads, window)
        elif window in latest:
            for unused in ("attn_k", "attn_v"):
                layer.skip(unused)
        else:
            raise ModelError(f"layer {layer.settings.layer} has no earlier cache to share")
        mixed = Attend(Rotate(query, heads, rope), latest[window], heads, scale=1.0)
        return layer.norm("post_attention_norm", layer.linear("attn_output", mixed))

    scale = settings.integer("embedding_length", least=1) ** 0.5
    return soft_capped(model, decoder(model, attend, _feed_forward, scale, residual=_Sum))


def _feed_forward(layer: ModelReader, x: Op) -> Op:
    result = mlp(layer, layer.norm("ffn_norm", x), glu=GEGLU)
    if "ffn_gate_inp" in layer:
        weight = views.mapped(layer.weight("ffn_gate_inp", ".scale"), lambda g: g * x.width**-0.5)
        gains = layer.optional("ffn_down_exps.scale")  # NVFP4's scales may hold them
        routed = experts(
            layer,
            layer.norm("pre_ffw_norm_2", x),
            lambda layer, logits: replace(softmax_route(layer, logits), gains=gains),
            GEGLU,
            for_router=RmsNorm(x, weight, layer.norm_eps),
        )
        result = layer.norm("post_ffw_norm_2", routed) + layer.norm("post_ffw_norm_1", result)
    return layer.norm("post_ffw_norm", result)


def _restated(config: Settings) -> dict[str, Any]:
    """The usual keys describe the full layers, which transformers lists one by one."""
    listed = config.section("per_layer_config")
    full = listed.section(next(iter(listed.values), ""))
    heads = config.integer("num_key_value_heads", 4, least=1)
    if config.flag("attention_k_eq_v", False):
        heads = config.integer("num_global_key_value_heads", heads, least=1)
    head = config.integer("head_dim", 256)
    usual = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
    ropes = config if "rope_parameters" in config else Settings({"rope_parameters": usual})
    return layered_rope(ropes) | {
        "swa_head_dim": head,
        "head_dim": full.integer("head_dim", config.integer("global_head_dim", 512)),
        "num_global_key_value_heads": full.integer("num_key_value_heads", heads, least=1),
    }


def _keys(config: Settings) -> Keys:
    config.expect("use_bidirectional_attention", "vision", False)
    keys, layers = gemma3.gemma_keys(config, 512), layer_count(config)
    slides = [*keys.get(key := "attention.sliding_window_pattern", [False] * layers)[:-1], False]
    heads = [config.integer(f"num_{kind}key_value_heads") for kind in ("global_", "")]
    shared, inner = config.integer("num_kv_shared_layers", 0), config.integer("intermediate_size")
    keys |= {
        key: slides,
        "attention.head_count_kv": [heads[flag] for flag in slides],
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 256),
    }
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[f"{name}_swa"] = config.integer("swa_head_dim")
    if heads[0] == heads[1]:
        keys["attention.head_count_kv"] = heads[0]
    if config.flag("use_double_wide_mlp", False):
        keys["feed_forward_length"] = [inner << (i >= layers - shared) for i in range(layers)]
    if config.flag("enable_moe_block", False):
        keys["expert_count"] = config.integer("num_experts")
        keys["expert_used_count"] = config.integer("top_k_experts")
        keys["expert_feed_forward_length"] = config.integer("moe_intermediate_size")
    return keys


def _arrange(layer: Layer) -> None:
    if norm := layer.tensors.get("attn_q_norm.weight"):
        split_qkv(layer, head=norm.columns)


_TYPE = ModelType(
    "gemma4",
    _keys,
    gemma3.DEFAULTS | {"vocab_size": 1 << 18, "partial_rotary_factor": 1.0},
    spellings={"moe_intermediate_size": "expert_intermediate_size"},
    restated=_restated,
    activations=("gelu_pytorch_tanh",),
)

FAMILY = Family(
    wire=gemma4,
    model_types={f"gemma4{a}{b}": _TYPE for a in ("", "_unified") for b in ("", "_text")},
    folder_names={
        **gemma3.FAMILY.folder_names,
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    },
    arrange=_arrange,
)

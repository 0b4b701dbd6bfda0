"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, or an MLP.

The MLPs and the experts have no gate, and square a ReLU.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import expert_keys
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common.blocks import (
    RELU_SQUARED,
    Branch,
    Residual,
    Sum,
    attention,
    decoder,
    mlp_or_experts,
)
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.routing import biased_route
from runtime.families.llama import make_pairs_adjacent
from runtime.graph.ops import Convolve, Op, RmsNorm, StateSpace

# The letters of the publisher's pattern, for the names that transformers has had.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*"}
_LETTERS |= {"moe": "E", "mlp": "-"}
_NO_LIMITS = (math.inf, 1e308, "Infinity", {"__float__": "Infinity"})  # as JSON, which lacks one


class _Sum(Sum):
    """A layer's one norm has the same name, whatever follows it."""

    def through(self, layer: ModelReader, name: str, branch: Branch) -> Residual:
        return super().through(layer, "attn", branch)


def nemotron_h(model: ModelReader) -> Op:
    def mix(layer: ModelReader, x: Op) -> Op:
        return _mamba2(layer, x) if "ssm_in" in layer else attention(layer, x, rope=None)

    def has_branch(layer: ModelReader, name: str) -> bool:
        return (name == "attn") == ("ssm_in" in layer or "attn_output" in layer)

    feed_forward = partial(mlp_or_experts, route=biased_route, glu=RELU_SQUARED)
    if model.is_head:  # whose one block has both branches
        return decoder(model, mix, feed_forward)
    return decoder(model, mix, feed_forward, has_branch=has_branch, residual=_Sum)


def _mamba2(layer: ModelReader, x: Op) -> Op:
    settings = layer.settings
    groups, inner = (settings.integer(f"ssm.{k}", least=1) for k in ("group_count", "inner_size"))
    keys = groups * settings.integer("ssm.state_size", least=1)
    gate, *convolved, step = layer.linears("ssm_in", x, inner, inner, keys, keys)
    taps, bias = layer.weight("ssm_conv1d"), layer.bias("ssm_conv1d")
    sizes = {f"{taps.name}:{part}": op.width for part, op in enumerate(convolved)}
    biases = views.split(bias, sizes) if bias else {}
    value, key, query = (
        Convolve(op, weight, bias=biases.get(name))
        for op, (name, weight) in zip(convolved, views.split(taps, sizes).items(), strict=True)
    )
    decay_scale, step_bias, skip = (
        views.refolded(layer.weight(name, suffix=""), step.width)
        for name in ("ssm_a", "ssm_dt.bias", "ssm_d")
    )
    mixed = StateSpace(query, key, value, gate, step, decay_scale, step_bias, skip, groups)
    gains = views.refolded(layer.weight("ssm_norm"), groups, inner // groups)
    return layer.linear("ssm_out", RmsNorm(mixed, gains, layer.norm_eps))


def _restated(config: Settings) -> dict[str, Any]:
    """The layers as a pattern of letters, which also gives their number."""
    key = next((k for k in ("layers_block_type", "layer_types") if k in config), None)
    if key and isinstance(names := config.values[key], list):
        if unknown := [name for name in map(str, names) if name not in _LETTERS]:
            raise ModelError(f"the layer type {unknown[0]!r} is not supported")
        pattern = "".join(_LETTERS[name] for name in names)
    else:
        pattern = config.text("hybrid_override_pattern")
    if not set(pattern) <= set(_LETTERS.values()):
        raise config.unsupported("hybrid_override_pattern")
    return {
        "hybrid_override_pattern": pattern,
        "num_hidden_layers": len(pattern),
        "layer_types": None,
        "rms_norm_eps": config.number("layer_norm_epsilon", 1e-5, above=0),
    }


def _keys(config: Settings) -> Keys:
    config.expect("mlp_hidden_act", "relu2")
    config.expect("mamba_hidden_act", "silu")
    config.expect("time_step_limit", *([0, end] for end in _NO_LIMITS))
    pattern, heads = config.text("hybrid_override_pattern"), config.integer("mamba_num_heads")
    kv_heads = config.integer("num_key_value_heads", least=1)
    inner = config.integer("moe_intermediate_size" if "E" in pattern else "intermediate_size")
    keys = {
        "attention.head_count_kv": [kv_heads * (kind == "*") for kind in pattern],
        "attention.layer_norm_epsilon": config.number("rms_norm_eps"),
        "feed_forward_length": [inner * (kind in "E-") for kind in pattern],
        "rope.scaling.finetuned": False,  # which llama.cpp takes to mean that there is no RoPE
        "ssm.conv_kernel": config.integer("conv_kernel", 4),
        "ssm.state_size": config.integer("ssm_state_size", 128),
        "ssm.group_count": config.integer("n_groups", 8, least=1),
        "ssm.inner_size": heads * config.integer("mamba_head_dim", 64),
        "ssm.time_step_rank": heads,
    }
    return keys | (_expert_keys(config) if "E" in pattern else {})


def _expert_keys(config: Settings) -> Keys:
    latent = config.integer("moe_latent_size", 0)
    return (
        expert_keys(config)
        | ({"moe_latent_size": latent} if latent else {})
        | {
            "expert_shared_count": config.integer("n_shared_experts", 1),
            "expert_shared_feed_forward_length": config.integer(
                "moe_shared_expert_intermediate_size"
            ),
            "expert_gating_func": 2,
            "expert_weights_norm": config.flag("norm_topk_prob", True),
            "expert_weights_scale": config.number("routed_scaling_factor", 1.0, above=0),
            "expert_group_count": config.integer("n_group", 1),
            "expert_group_used_count": config.integer("topk_group", 1),
        }
    )


def _from_folder(layer: Layer, config: Settings) -> None:
    """A folder stores the decay's logarithm. GGUF has columns for it and the skip.

    It also orders the rows of queries and keys as Llama's, though nothing turns them.
    """
    make_pairs_adjacent(layer, config)
    groups = layer.settings.integer("ssm.group_count")
    layer.change("ssm_a", lambda weight: views.mapped(weight, lambda logs: -np.exp(logs)))
    for name in ("ssm_a", "ssm_d"):
        layer.change(name, lambda weight: views.refolded(weight, weight.columns, 1))
    layer.change("ssm_conv1d.weight", lambda weight: views.reshaped(weight, weight.rows))
    layer.change("ssm_norm.weight", lambda w: views.refolded(w, groups, w.columns // groups))


def _head_block(layer: int, name: str) -> tuple[int, str]:
    """A folder has a layer for the head's attention, and one for its experts."""
    norms = ("input_layernorm.weight", "post_attention_layernorm.weight")
    return layer // 2, norms[layer % 2] if name == "norm.weight" else name


def _unstated_keys(settings: Settings) -> Keys:
    eps = settings.number("attention.layer_norm_epsilon", 1e-5, above=0)
    return {"attention.layer_norm_rms_epsilon": eps}


_TYPE = ModelType(
    "nemotron_h",
    _keys,
    {"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 4096},
    spellings={
        "head_dim": "attention_head_dim",
        "n_groups": "mamba_n_groups",
        "conv_kernel": "mamba_d_conv",
        "time_step_limit": "mamba_dt_limit",
    },
    restated=_restated,
    with_experts="nemotron_h_moe",
)
_MIXER = {
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    "o_proj": "attn_output",
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
    "gate": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
    **{f"{part}_proj": f"ffn_{part}" for part in ("up", "down")},
    **{f"experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("up", "down")},
    **{f"shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
}

FAMILY = Family(
    wire=nemotron_h,
    model_types={"nemotron_h": _TYPE},
    other_architectures=("nemotron_h_moe",),
    renamed_architectures={"nemotron_h_omni": "nemotron_h_moe"},
    folder_names={
        **{f"mixer.{stored}": name for stored, name in _MIXER.items()},
        **{f"{root}.embeddings": "token_embd" for root in ("backbone", "model")},
        "backbone.embedding": "token_embd",
        **{f"{root}.norm_f": "output_norm" for root in ("backbone", "model")},
        "norm": "attn_norm",
    },
    from_folder=_from_folder,
    head_block=_head_block,
    unstated_keys=_unstated_keys,
    gguf_names={"ffn_norm.weight": "post_attention_norm.weight"}
    | {
        f"ffn_routed_{part}.{kind}": f"ffn_latent_{part}.{kind}"
        for part in ("down", "up")
        for kind in ("weight", "bias")
    },
)

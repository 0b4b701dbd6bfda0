"""Qwen3-Next: most layers have a gated delta net, and the rest gated attention."""

from collections.abc import Sequence

import numpy as np

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import layers_of_type, softmax_expert_keys
from runtime.checkpoint.layer import Layer, split_qkv
from runtime.checkpoint.settings import Settings
from runtime.families.common.blocks import attention, decoder, mlp_or_experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.graph.ops import DeltaNet, Op


def qwen3next(model: ModelReader, tiled: bool = False) -> Op:
    rope = read_rope(model, "half")

    def attend(layer: ModelReader, x: Op) -> Op:
        if "ssm_conv1d" in layer:
            return layer.linear("ssm_out", delta_net(layer, x, tiled))
        return attention(layer, x, rope, norms="each head", gated=True)

    return decoder(model, attend, mlp_or_experts)


def delta_net(layer: ModelReader, x: Op, tiled: bool) -> DeltaNet:
    settings = layer.settings
    key_heads = settings.integer("ssm.group_count", least=1)
    keys = key_heads * settings.integer("ssm.state_size")
    query, key, value = layer.linears("attn_qkv", x, keys, keys)
    if tiled:
        rate, decay = layer.linear("ssm_beta", x), layer.linear("ssm_alpha", x)
    else:
        group = settings.integer("ssm.time_step_rank") // key_heads
        rate, decay = layer.linears("ssm_ba", x, group, groups=key_heads)
    return DeltaNet(
        query,
        key,
        value,
        layer.linear("attn_gate", x),
        rate,
        decay,
        convolution=layer.weight("ssm_conv1d"),
        decay_scale=layer.weight("ssm_a", suffix=""),
        decay_bias=layer.weight("ssm_dt", suffix=".bias"),
        norm=layer.weight("ssm_norm"),
        eps=layer.norm_eps,
        key_heads=key_heads,
        tiled=tiled,
    )


def delta_net_keys(config: Settings, others: Sequence[str] = ()) -> Keys:
    period = config.integer("full_attention_interval", 4, least=1)
    heads = config.integer("linear_num_value_heads", least=1)
    return {
        "full_attention_interval": period,
        "attention.recurrent_layers": layers_of_type(
            config, "linear_attention", lambda layer: (layer + 1) % period > 0, others
        ),
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": config.integer("linear_key_head_dim"),
        "ssm.group_count": config.integer("linear_num_key_heads", least=1),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.integer("linear_value_head_dim"),
    }


def _keys(config: Settings) -> Keys:
    return delta_net_keys(config) | softmax_expert_keys(config, normalize=True)


def _fold_constants(layer: Layer, config: Settings) -> None:
    """A folder stores the decay's logarithm, and the gains of all norms but one less 1."""
    layer.change("ssm_a", lambda weight: views.mapped(weight, lambda logs: -np.exp(logs)))
    layer.change("ssm_conv1d.weight", lambda weight: views.reshaped(weight, weight.rows))
    for name, weight in layer.tensors.items():
        if name.endswith("_norm.weight") and name != "ssm_norm.weight":
            layer.tensors[name] = views.mapped(weight, lambda offsets: offsets + 1)


def _arrange(layer: Layer) -> None:
    """Folders and early files keep each key head's query, key, values and gates together."""
    if "ssm_conv1d.weight" not in layer.tensors:  # a convolution takes all three as one
        split_qkv(layer, gated=True)
    if fused := layer.tensors.pop("ssm_in.weight", None):
        groups = layer.settings.integer("ssm.group_count", least=1)
        key = layer.settings.integer("ssm.state_size")
        values = layer.settings.integer("ssm.inner_size") // groups
        *convolved, gate = views.grouped_rows(fused, [key, key, values, values], groups)
        layer.add("attn_qkv.weight", views.picked(fused, np.concatenate(convolved)))
        layer.add("attn_gate.weight", views.picked(fused, gate))


DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}

FAMILY = Family(
    wire=qwen3next,
    model_types={"qwen3_next": ModelType("qwen3next", _keys, DEFAULTS)},
    folder_names={
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
    },
    from_folder=_fold_constants,
    gguf_names={"ffn_norm.weight": "post_attention_norm.weight"},
    arrange=_arrange,
)

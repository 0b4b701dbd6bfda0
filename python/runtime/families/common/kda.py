"""Kimi's delta attention, which has a decay for each channel, and the files that hold it."""

from collections.abc import Callable, Sequence

import numpy as np

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.hf.keys import layers_of_type
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.families.common.reader import ModelReader
from runtime.graph import Weight
from runtime.graph.ops import DeltaNet, Op

_DECAY_NAMES = {"f_a_proj": "ssm_f_a", "f_b_proj": "ssm_f_b"}
_DECAY_NAMES |= {"A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
FOLDER_NAMES = {
    **{f"self_attn.{part}_conv1d": f"ssm_conv1d_{part}" for part in "qkv"},
    **{f"self_attn.{stored}": name for stored, name in _DECAY_NAMES.items()},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.g_a_proj": "ssm_g_a",
    "self_attn.g_b_proj": "ssm_g_b",
    "self_attn.o_norm": "ssm_norm",
    # As transformers holds them.
    "self_attn.conv1d": "ssm_conv1d",
    **{f"self_attn.forget_gate.{stored}": name for stored, name in _DECAY_NAMES.items()},
}


def is_recurrent(layer: ModelReader) -> bool:
    return layer.settings.integer("attention.head_count_kv") == 0


def delta_attention(layer: ModelReader, x: Op, decay_scale: Weight | None = None) -> Op:
    """`decay_scale` stands in for the stored one."""

    def projected(name: str) -> Op:
        if name in layer:
            return layer.linear(name, x)
        return layer.linear(f"{name}_b", layer.linear(f"{name}_a", x))

    query, key, value = (layer.linear(f"attn_{part}", x) for part in "qkv")
    rate, taps = layer.linear("ssm_beta", x), [layer.weight(f"ssm_conv1d_{p}") for p in "qkv"]
    if key.width != rate.width * layer.settings.integer("kda.head_dim"):
        raise ModelError(f"the model's shapes disagree: {rate.width} heads in {key.width} values")
    mixed = DeltaNet(
        query,
        key,
        value,
        projected("ssm_g"),
        rate,
        projected("ssm_f"),
        convolution=views.concatenated(taps[0].name, taps),
        decay_scale=views.refolded(decay_scale or layer.weight("ssm_a", suffix=""), rate.width),
        decay_bias=layer.weight("ssm_dt", suffix=".bias"),
        norm=layer.weight("ssm_norm"),
        eps=layer.norm_eps,
        key_heads=rate.width,
        tiled=False,
        decay_bound=layer.settings.number("kda.gate_lower_bound", 0.0),
        gate_function="sigmoid",
    )
    return layer.linear("attn_output", mixed)


def delta_attention_keys(
    config: Settings, usual: Callable[[int], bool], bound: float = 0, others: Sequence[str] = ()
) -> Keys:
    """Publishers nest these settings. `usual` tells the recurrent layers if the file does not."""
    nested = config.section("linear_attn_config")
    listed = nested.values.get("full_attn_layers")  # counted from 1
    recurrent = layers_of_type(
        config,
        "linear_attention",
        (lambda layer: layer + 1 not in listed) if isinstance(listed, list) else usual,
        others,
    )
    bound = nested.number("gate_lower_bound", bound)
    return {
        "attention.head_count_kv": [int(not flag) for flag in recurrent],
        "kda.head_dim": nested.integer("head_dim", config.integer("linear_head_dim", 128)),
        "ssm.conv_kernel": nested.integer(
            "short_conv_kernel_size", config.integer("linear_conv_kernel_dim", 4)
        ),
    } | ({"kda.gate_lower_bound": bound} if bound else {})


def delta_attention_from_folder(layer: Layer, config: Settings) -> None:
    """A folder stores the decay's logarithm, maybe padded. GGUF gives convolutions four axes."""
    if fused := layer.tensors.get(name := "ssm_conv1d.weight"):
        layer.tensors[name] = views.reshaped(fused, fused.rows)
        layer.split(name, {f"ssm_conv1d_{part}.weight": fused.rows // 3 for part in "qkv"})
    for part in "qkv":
        layer.change(f"ssm_conv1d_{part}.weight", lambda w: views.reshaped(w, 1, w.rows, 1))
    if (logs := layer.tensors.get("ssm_a")) and (rates := layer.tensors.get("ssm_beta.weight")):
        count, logs = rates.rows, views.refolded(logs, max(rates.rows, logs.rows * logs.columns))
        layer.tensors["ssm_a"] = views.mapped(logs, lambda row: -np.exp(row[:, :count]), count)


def arrange_delta_attention(layer: Layer) -> None:
    if fused := layer.tensors.get(name := "attn_qkv.weight"):
        layer.split(name, {f"attn_{part}.weight": fused.rows // 3 for part in "qkv"})

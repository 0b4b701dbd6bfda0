"""The settings of config.json that differ from layer to layer, as GGUF's arrays."""

from collections.abc import Callable
from typing import Any

from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError

_MAX_LAYERS = 1 << 14


def window_keys(config: Settings, slides: Callable[[int], bool]) -> dict[str, Any]:
    """`slides` says which layers have the window, unless the file lists their types."""
    if not (window := config.integer("sliding_window", 0)):
        return {}
    pattern = _layers_of_type(config, "sliding_attention", slides)
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}


def delta_net_keys(config: Settings) -> dict[str, Any]:
    period = config.integer("full_attention_interval", 4, least=1)
    heads = config.integer("linear_num_value_heads", least=1)
    return {
        "full_attention_interval": period,
        "attention.recurrent_layers": _layers_of_type(
            config, "linear_attention", lambda layer: (layer + 1) % period > 0
        ),
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": config.integer("linear_key_head_dim"),
        "ssm.group_count": config.integer("linear_num_key_heads", least=1),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.integer("linear_value_head_dim"),
    }


def deci_keys(config: Settings) -> dict[str, Any]:
    """No heads means no attention, no KV heads one linear in its place, and no width no MLP."""
    keys: dict[str, Any] = {}
    if "logit_scale" in config:
        keys["logit_scale"] = config.number("logit_scale", above=0)
    if "block_configs" in config:
        blocks = [s.section("block_configs") for s in _each_layer(config, "block_configs")]
        heads = [_deci_heads(config, block.section("attention")) for block in blocks]
        keys["attention.head_count"] = [queries for queries, _ in heads]
        keys["attention.head_count_kv"] = [cached for _, cached in heads]
        keys["feed_forward_length"] = [_deci_width(config, b.section("ffn")) for b in blocks]
    elif (key := "num_key_value_heads_per_layer") in config:
        layers = _each_layer(config, key)
        keys["attention.head_count_kv"] = [layer.integer(key, least=1) for layer in layers]
    return keys


def _layer_count(config: Settings) -> int:
    if (count := config.integer("num_hidden_layers", least=1)) > _MAX_LAYERS:
        raise ModelError(f"{count} layers are past the limit of {_MAX_LAYERS}")
    return count


def _each_layer(config: Settings, key: str) -> list[Settings]:
    return config.each_layer(key, _layer_count(config))


def _layers_of_type(config: Settings, kind: str, usual: Callable[[int], bool]) -> list[bool]:
    if "layer_types" not in config:
        return [usual(layer) for layer in range(_layer_count(config))]
    types = [layer.text("layer_types") for layer in _each_layer(config, "layer_types")]
    if unknown := set(types) - {kind, "full_attention"}:
        raise ModelError(f"the layer type {min(unknown)!r} is not supported")
    return [name == kind for name in types]


def _deci_heads(config: Settings, attention: Settings) -> tuple[int, int]:
    heads = config.integer("num_attention_heads")
    if attention.flag("no_op", False):
        return 0, 0
    if attention.flag("replace_with_linear", False):
        return heads, 0
    if attention.integer("window_length", 0):
        raise ModelError("a window_length in block_configs is not supported")
    if "n_heads_in_group" not in attention:
        return heads, attention.integer("num_key_value_heads", least=1)
    if heads % (group := attention.integer("n_heads_in_group", least=1)):
        raise ModelError(f"{heads} heads do not divide into groups of {group}")
    return heads, heads // group


def _deci_width(config: Settings, ffn: Settings) -> int:
    hidden = config.integer("hidden_size")
    if ffn.flag("no_op", False):
        return 0
    if ffn.flag("replace_with_linear", False):
        return hidden
    if (activation := ffn.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"the activation {activation!r} is not supported")
    if "ffn_mult" not in ffn:
        return ffn.integer("intermediate_size", least=1)
    return -(-int(2 * ffn.number("ffn_mult", above=0) * hidden / 3) // 256) * 256

"""The groups of settings in config.json that several families have, as GGUF's keys."""

from collections.abc import Callable, Sequence

from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError

_MAX_LAYERS = 1 << 14


def expert_keys(config: Settings) -> Keys:
    names = ("n_routed_experts", "num_experts", "num_local_experts")
    keys = {
        "expert_count": config.integer(next((n for n in names if n in config), names[-1])),
        "expert_used_count": config.integer("num_experts_per_tok"),
    }
    if "moe_intermediate_size" in config:
        keys["expert_feed_forward_length"] = config.integer("moe_intermediate_size")
    for name in ("shared_intermediate_size", "shared_expert_intermediate_size"):
        if shared := config.integer(name, 0):
            keys["expert_shared_feed_forward_length"] = shared
    return keys


def softmax_expert_keys(config: Settings, *, normalize: bool) -> Keys:
    """`normalize` holds where the file does not say."""
    return expert_keys(config) | {"expert_weights_norm": config.flag("norm_topk_prob", normalize)}


def grouped_expert_keys(
    config: Settings, *, dense_layers: int, sigmoid: bool = True, grouped: bool = True
) -> Keys:
    """Shared and routed experts, after some dense layers."""
    if sigmoid:
        config.expect("scoring_func", "sigmoid")
        config.expect("topk_method", "noaux_tc")
    else:
        config.expect("norm_topk_prob", False)
    groups = config.integer("n_group", 1)
    return expert_keys(config) | {
        "leading_dense_block_count": config.integer("first_k_dense_replace", dense_layers),
        "expert_shared_count": config.integer("n_shared_experts", 0),
        "expert_gating_func": 2 if sigmoid else 1,
        "expert_weights_norm": sigmoid and config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", above=0),
        "expert_group_count": groups if grouped else 1,
        "expert_group_used_count": config.integer("topk_group", 1) if grouped else 1,
    }


def dense_lead(config: Settings, usual: int) -> int:
    """The layers before the first with experts."""
    if (key := "mlp_layer_types") not in config:
        return config.integer("first_k_dense_replace", usual)
    kinds = [layer.text(key) for layer in each_layer(config, key)]
    return next((index for index, kind in enumerate(kinds) if kind != "dense"), len(kinds))


def clamp_keys(config: Settings, routed: str, shared: str) -> Keys:
    """From the lists of those names, which have a limit or a null for each layer."""
    keys: Keys = {}
    for key, name in {"exp": routed, "shexp": shared}.items():
        if name in config:
            limits = [layer.values[name][layer.layer] or 0 for layer in each_layer(config, name)]
            listed = Settings({name: limits}).each_layer(name, len(limits))
            keys[f"swiglu_clamp_{key}"] = [layer.number(name) for layer in listed]
    return keys


def window_keys(config: Settings, slides: Callable[[int], bool], default: int = 0) -> Keys:
    """`slides` says which layers have the window, unless the file lists their types."""
    if "sliding_window" in config.values:
        default = 0  # null means none
    if not (window := config.integer("sliding_window", default)):
        return {}
    pattern = layers_of_type(config, "sliding_attention", slides)
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}


def optional_window_keys(config: Settings, slides: Callable[[int], bool]) -> Keys:
    return window_keys(config, slides, 4096) if config.flag("use_sliding_window", False) else {}


def each_layer(config: Settings, key: str) -> list[Settings]:
    return config.each_layer(key, layer_count(config))


def layers_of_type(
    config: Settings, kind: str, usual: Callable[[int], bool], others: Sequence[str] = ()
) -> list[bool]:
    """`others` are the types that the family has besides this one and full attention."""
    if "layer_types" not in config:
        return [usual(layer) for layer in range(layer_count(config))]
    types = [layer.text("layer_types") for layer in each_layer(config, "layer_types")]
    if unknown := set(types) - {kind, "full_attention", *others}:
        raise ModelError(f"the layer type {min(unknown)!r} is not supported")
    return [name == kind for name in types]


def layer_count(config: Settings) -> int:
    if (count := config.integer("num_hidden_layers", least=1)) > _MAX_LAYERS:
        raise ModelError(f"{count} layers are past the limit of {_MAX_LAYERS}")
    return count

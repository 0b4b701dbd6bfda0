"""config.json and generation_config.json as GGUF keys, with transformers' defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runtime.checkpoint.hf.layers import deci_keys, delta_net_keys, window_keys
from runtime.checkpoint.hf.rope import rope_settings, scaling_keys
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError

Keys = dict[str, Any]


@dataclass(frozen=True)
class ModelType:
    architecture: str
    keys: Callable[[Settings], Keys]  # beyond, or in place of, those that all types have
    eps: float = 1e-6
    rope_base: float = 1e4
    rotated_share: float | None = None  # of a head, in the types that can turn only a part


def _llama(config: Settings) -> Keys:
    return {}


def _mistral(config: Settings) -> Keys:
    return window_keys(config, lambda layer: True)


def _experts(config: Settings) -> Keys:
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


def _mixtral(config: Settings) -> Keys:
    return _mistral(config) | _experts(config)


def _granite(config: Settings) -> Keys:
    return {
        "embedding_scale": config.number("embedding_multiplier", 1.0, above=0),
        "attention.scale": config.number("attention_multiplier", 1.0, above=0),
        "residual_scale": config.number("residual_multiplier", 1.0, above=0),
        "logit_scale": config.number("logits_scaling", 1.0, above=0),
    }


def _granite_moe(config: Settings) -> Keys:
    return _granite(config) | _experts(config)


def _qwen_window(config: Settings, slides: Callable[[int], bool]) -> Keys:
    return window_keys(config, slides) if config.flag("use_sliding_window", False) else {}


def _qwen_experts(config: Settings, normalize: bool) -> Keys:
    return _experts(config) | {"expert_weights_norm": config.flag("norm_topk_prob", normalize)}


def _qwen(config: Settings) -> Keys:
    return _qwen_window(config, lambda layer: layer >= config.integer("max_window_layers", 28))


def _qwen2_moe(config: Settings) -> Keys:
    sliding = range(0, config.integer("max_window_layers", 28), 2)
    return _qwen_window(config, sliding.__contains__) | _qwen_experts(config, False)


def _qwen3_moe(config: Settings) -> Keys:
    return _qwen_window(config, lambda layer: True) | _qwen_experts(config, False)


def _qwen3_next(config: Settings) -> Keys:
    return delta_net_keys(config) | _qwen_experts(config, True)


def _qwen35_moe(config: Settings) -> Keys:
    # The sections tell an image's axes apart. Text has one position on all, but llama.cpp asks.
    match rope_settings(config).values.get("mrope_section"):
        case [int(time), int(height), int(width)]:
            sections = [time, height, width, 0]
        case _:
            sections = [11, 11, 10, 0]
    return delta_net_keys(config) | _experts(config) | {"rope.dimension_sections": sections}


def _gpt_oss(config: Settings) -> Keys:
    activation = (config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    if activation != (1.702, 7):  # GGUF has no keys for them
        raise ModelError(
            "a swiglu_alpha other than 1.702 or a swiglu_limit other than 7 is refused"
        )
    width = {"expert_feed_forward_length": config.integer("intermediate_size")}
    return window_keys(config, lambda layer: layer % 2 == 0) | _experts(config) | width


def _minimax_m2(config: Settings) -> Keys:
    width = config.integer("intermediate_size")
    keys = _experts(config) | {"expert_feed_forward_length": width, "expert_gating_func": 2}
    if "rotary_dim" in config:
        keys["rope.dimension_count"] = config.integer("rotary_dim")
    return keys


def _shared_and_routed(config: Settings, sigmoid: bool, grouped: bool, dense_layers: int) -> Keys:
    return _experts(config) | {
        "leading_dense_block_count": config.integer("first_k_dense_replace", dense_layers),
        "expert_shared_count": config.integer("n_shared_experts", 0),
        "expert_gating_func": 2 if sigmoid else 1,
        "expert_weights_norm": sigmoid and config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", above=0),
        "expert_group_count": config.integer("n_group", 1) if grouped else 1,
        "expert_group_used_count": config.integer("topk_group", 1) if grouped else 1,
    }


def _glm4_moe(config: Settings) -> Keys:
    return _shared_and_routed(config, sigmoid=True, grouped=True, dense_layers=1)


def _deepseek(config: Settings, *, sigmoid: bool, grouped: bool, dense_layers: int) -> Keys:
    rotated = config.integer("qk_rope_head_dim")
    return _shared_and_routed(config, sigmoid, grouped, dense_layers) | {
        # The legacy layout's keys, as the folder has its fused up-projection.
        "attention.key_length": config.integer("qk_nope_head_dim") + rotated,
        "attention.value_length": config.integer("v_head_dim"),
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "attention.kv_lora_rank": config.integer("kv_lora_rank"),
        "rope.dimension_count": rotated,
    }


def _deepseek_v2(config: Settings) -> Keys:
    grouped = config.text("topk_method", "greedy") != "greedy"
    return _deepseek(config, sigmoid=False, grouped=grouped, dense_layers=0)


def _deepseek_v3(config: Settings) -> Keys:
    return _deepseek(config, sigmoid=True, grouped=True, dense_layers=3)


def _glm_flash(config: Settings) -> Keys:
    return _deepseek(config, sigmoid=True, grouped=True, dense_layers=1)


MODEL_TYPES = {
    "deci": ModelType("deci", deci_keys),
    "deci_lm": ModelType("deci", deci_keys),
    "deepseek_v2": ModelType("deepseek2", _deepseek_v2),
    "deepseek_v3": ModelType("deepseek2", _deepseek_v3),
    "glm4_moe": ModelType("glm4moe", _glm4_moe, eps=1e-5, rotated_share=0.5),
    "glm4_moe_lite": ModelType("deepseek2", _glm_flash, eps=1e-5),
    "gpt_oss": ModelType("gpt-oss", _gpt_oss, eps=1e-5, rope_base=1.5e5),
    "granite": ModelType("granite", _granite),
    "granitemoe": ModelType("granitemoe", _granite_moe),
    "granitemoeshared": ModelType("granitemoe", _granite_moe),
    "kimi_k2": ModelType("deepseek2", _deepseek_v3),
    "llama": ModelType("llama", _llama),
    "minimax_m2": ModelType("minimax-m2", _minimax_m2, rope_base=5e6, rotated_share=1.0),
    "mistral": ModelType("llama", _mistral),
    "mixtral": ModelType("llama", _mixtral, eps=1e-5, rope_base=1e6),
    "nemotron-nas": ModelType("deci", deci_keys),
    "qwen2": ModelType("qwen2", _qwen),
    "qwen2_moe": ModelType("qwen2moe", _qwen2_moe),
    "qwen3": ModelType("qwen3", _qwen),
    "qwen3_5_moe": ModelType("qwen35moe", _qwen35_moe, rotated_share=0.25),
    "qwen3_5_moe_text": ModelType("qwen35moe", _qwen35_moe, rotated_share=0.25),
    "qwen3_moe": ModelType("qwen3moe", _qwen3_moe),
    "qwen3_next": ModelType("qwen3next", _qwen3_next, rotated_share=0.25),
}


def text_settings(config: Settings) -> Settings:
    """A model that also reads images nests the settings of its language model."""
    nested = config.section("text_config").values
    return Settings({**config.values, **nested, "model_type": config.text("model_type")})


def model_keys(config: Settings) -> Keys:
    name = config.text("model_type")
    if not (kind := MODEL_TYPES.get(name)):
        known = ", ".join(MODEL_TYPES)
        raise ModelError(f"the model type {name!r} is not supported; these are: {known}")
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"the activation {activation!r} is not supported")
    keys = _common_keys(config, kind) | kind.keys(config)
    prefixed = {f"{kind.architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": kind.architecture} | prefixed


def _common_keys(config: Settings, kind: ModelType) -> Keys:
    width = config.integer("hidden_size")
    heads = config.integer("num_attention_heads", least=1)
    head = config.integer("head_dim", width // heads)
    context = config.integer("max_position_embeddings", least=1)
    rope = rope_settings(config)
    is_latent = kind.architecture == "deepseek2"
    share = rope.number("partial_rotary_factor", kind.rotated_share or 1.0, above=0)
    if share > 1 or (share < 1 and not kind.rotated_share):
        raise ModelError(f"a partial_rotary_factor of {share:g} is not supported")
    return {
        "block_count": config.integer("num_hidden_layers", least=1),
        "context_length": context,
        "vocab_size": config.integer("vocab_size"),
        "embedding_length": width,
        "feed_forward_length": config.integer("intermediate_size", 0),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads, least=1),
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", kind.eps, above=0),
        "rope.dimension_count": int(head * share),
        "rope.freq_base": rope.number("rope_theta", kind.rope_base, above=1),
    } | scaling_keys(rope, context, scales_scores=is_latent)


def sampling_keys(generation: Settings) -> Keys:
    readers: dict[str, tuple[str, Callable[[str], float]]] = {
        "temperature": ("temp", generation.number),
        "top_k": ("top_k", generation.integer),
        "top_p": ("top_p", generation.number),
        "min_p": ("min_p", generation.number),
        "repetition_penalty": ("penalty_repeat", generation.number),
    }
    return {
        f"general.sampling.{key}": read(name)
        for name, (key, read) in readers.items()
        if name in generation and generation.values[name] != -1  # vLLM's "off"
    }

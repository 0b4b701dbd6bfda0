"""A Hugging Face configuration's RoPE settings, as GGUF stores them."""

import math

import numpy as np

from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.settings import Settings
from runtime.errors import ModelError
from runtime.graph.weight import Bytes, Weight


def rope_settings(config: Settings) -> Settings:
    """transformers 5 nests all of them; older files keep the base apart from the scaling."""
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    nested = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    values = {**outer, "rope_type": nested.values.get("type"), **nested.values}
    if (trained := "original_max_position_embeddings") in config:
        values[trained] = config.values[trained]  # transformers prefers the outer one
    if values["rope_type"] == "dynamic" and "num_key_value_heads_per_layer" in config:
        values["rope_type"] = "default"  # DeciLM-7B's, which changes nothing within its context
    return Settings(values)


def scaling_keys(rope: Settings, context: int) -> Keys:
    kind = rope.text("rope_type", "default")
    if kind in ("default", "llama3"):
        return {}
    if kind not in ("linear", "yarn"):
        raise ModelError(f"the RoPE scaling {kind!r} is not supported")
    keys: Keys = {"type": kind}
    if kind == "yarn":
        keys |= _yarn_keys(rope, context)
    else:
        keys["factor"] = rope.number("factor", above=0)
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _yarn_keys(rope: Settings, context: int) -> Keys:
    trained = rope.integer("original_max_position_embeddings", context, least=1)
    factor = rope.number("factor", context / trained, above=0)
    keys: Keys = {
        "factor": factor,
        "original_context_length": trained,
        "yarn_beta_fast": rope.number("beta_fast", 0.0) or 32.0,
        "yarn_beta_slow": rope.number("beta_slow", 0.0) or 1.0,
        "yarn_truncate": rope.flag("truncate", True),
    }

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    rotated, whole = (rope.number(key, 0.0, above=-1e-9) for key in ("mscale", "mscale_all_dim"))
    implied = magnitude(rotated) / magnitude(whole) if rotated and whole else magnitude(1)
    keys["yarn_attn_factor"] = rope.number("attention_factor", implied, above=0)
    return keys


def score_scaling_keys(rope: Settings) -> Keys:
    """For the families whose YaRN applies `mscale_all_dim` to whole scores."""
    whole = rope.number("mscale_all_dim", 0.0) if rope.text("rope_type", "") == "yarn" else 0
    return {"rope.scaling.yarn_log_multiplier": 0.1 * whole} if whole else {}


def section_keys(rope: Settings, default: list[int]) -> Keys:
    """The sections tell an image's axes apart. Text has one position on all, but llama.cpp asks."""
    match rope.values.get("mrope_section"):
        case [int(time), int(height), int(width)]:
            return {"rope.dimension_sections": [time, height, width, 0]}
    return {"rope.dimension_sections": [*default, 0]}


def llama3_divisors(rope: Settings, width: int, base: float) -> Weight:
    """Llama 3's scaling, which GGUF stores as a tensor that divides each frequency."""
    factor = rope.number("factor", above=0)
    low = rope.number("low_freq_factor", above=0)
    high = rope.number("high_freq_factor", above=low)
    trained = rope.integer("original_max_position_embeddings")

    def read(start: int, stop: int) -> Bytes:
        turns = trained * base ** (-np.arange(0, width, 2) / width) / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        divisors = 1 / ((1 - kept) / factor + kept)
        return divisors.astype(np.float32)[None].view(np.uint8)[start:stop]

    return Weight("rope_freqs.weight", (width // 2,), "F32", read)

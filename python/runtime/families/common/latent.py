"""Multi-head latent attention: its wiring, its settings and the layouts of its tensors."""

from collections.abc import Callable, Mapping
from functools import partial

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys
from runtime.checkpoint.hf.rope import rope_settings, score_scaling_keys
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.checkpoint.transpose import transposed
from runtime.errors import ModelError
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import yarn_score_factor
from runtime.graph.ops import AttendLatent, Cache, Op, Rope, Rotate, Select, sigmoid

# `attn_k_b` with each head transposed, [heads, plain, latent]. No file has this name.
KEY_UP_BY_ROWS = "attn_k_b_t"
LATENT_NAMES: Mapping[str, str] = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
}
_DEEPSEEK_EPS = 1e-6  # of the two latent norms: fixed in the authors' code, whatever the others use

# From a layer, its input and its queries' latent.
Choose = Callable[[ModelReader, Op, Op], Select | None]


def latent_cache(layer: ModelReader, x: Op, rope: Rope | None, eps: float) -> Cache:
    """Without `rope`, the key that all heads share is not turned, and a model may lack it."""
    rank, shared = layer.settings.integer("attention.kv_lora_rank"), list[Op]()
    if rope or layer.weight("attn_kv_a_mqa").rows != rank:
        latent, *shared = layer.linears("attn_kv_a_mqa", x, rank)
    else:
        latent = layer.linear("attn_kv_a_mqa", x)
    if rope:
        if shared[0].width != rope.width:
            raise ModelError("the model's shapes disagree: the shared key is not as wide as RoPE")
        shared = [Rotate(shared[0], 1, rope)]
    return Cache((layer.norm("attn_kv_a_norm", latent, eps), *shared), heads=1)


def latent_attention(
    layer: ModelReader,
    x: Op,
    rope: Rope | None = None,
    eps: float = _DEEPSEEK_EPS,
    choose: Choose | None = None,
    temperature: Op | None = None,
    cache: Cache | None = None,
    score_factor: float = 0.0,
    sinks: bool = False,
) -> Op:
    """By default the layer has its own `cache`, and the `score_factor` is DeepSeek's YaRN's."""
    if "attn_q_a" in layer:
        source = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x), eps)
        query = layer.linear("attn_q_b", source)
    else:
        source, query = x, layer.linear("attn_q", x)
    query = query * temperature if temperature else query
    cache = cache or latent_cache(layer, x, rope, eps)
    query_to_latent = layer.weight("attn_k_b")
    heads, plain = query_to_latent.shape[0], query_to_latent.columns
    query = Rotate(query, heads, rope, start=plain) if rope else query
    mixed: Op = AttendLatent(
        query,
        cache,
        query_to_latent=query_to_latent,
        latent_to_key=layer.weight(KEY_UP_BY_ROWS),
        latent_to_value=layer.weight("attn_v_b"),
        scale=(score_factor or yarn_score_factor(layer.settings)) * (query.width / heads) ** -0.5,
        choice=choose(layer, x, source) if choose else None,
        sinks=layer.weight("attn_sinks") if sinks else None,
    )
    if "attn_gate" in layer:
        mixed *= sigmoid(layer.linear("attn_gate", x))
    return layer.linear("attn_output", mixed)


def latent_keys(config: Settings) -> Keys:
    """Those of the legacy layout, as a folder has its fused up-projection."""
    rotated = config.integer("qk_rope_head_dim")
    return {
        "attention.key_length": config.integer("qk_nope_head_dim") + rotated,
        "attention.value_length": config.integer("v_head_dim"),
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "attention.kv_lora_rank": config.integer("kv_lora_rank"),
        "rope.dimension_count": rotated,
    } | score_scaling_keys(rope_settings(config))


def _head_widths(settings: Settings) -> tuple[int, int]:
    """A head's key and value widths, which the two layouts keep under different keys."""
    stated = settings.integer("attention.key_length_mla", 0)
    # Ollama's first files have the two pairs the other way round.
    cached = sum(settings.integer(k, 0) for k in ("attention.kv_lora_rank", "rope.dimension_count"))
    is_swapped = stated == cached != settings.integer("attention.key_length", cached)
    suffix = "_mla" if stated and not is_swapped else ""
    key = settings.integer(f"attention.key_length{suffix}")
    return key, settings.integer(f"attention.value_length{suffix}")


def arrange_up_projections(layer: Layer) -> None:
    """Keeps each orientation that the file has, and derives the other. Some files have both."""
    tensors, settings = layer.tensors, layer.settings
    fused, key_up, value_up, by_rows = (
        f"{name}.weight" for name in ("attn_kv_b", "attn_k_b", "attn_v_b", KEY_UP_BY_ROWS)
    )
    if fused not in tensors and key_up not in tensors:
        return
    heads = settings.integer("attention.head_count", least=1)
    key, value = _head_widths(settings)
    latent = settings.integer("attention.kv_lora_rank")
    layer.change(key_up, lambda weight: views.reshaped(weight, heads, latent))
    layer.change(value_up, lambda weight: views.reshaped(weight, heads, value))
    if fused in tensors:
        down = tensors.get("attn_kv_a_mqa.weight")  # which a layer that shares a cache lacks
        plain = key - (down.rows - latent) if down else tensors[fused].rows // heads - value
        tensors[fused] = views.reshaped(tensors[fused], heads, plain + value)
        tensors.pop(value_up, None)
        layer.split(fused, {by_rows: plain, value_up: value})
        tensors.setdefault(key_up, transposed(layer.prefix + key_up, tensors[by_rows]))
    elif key_up in tensors:
        tensors[by_rows] = transposed(layer.prefix + by_rows, tensors[key_up])


def split_layout_keys(settings: Settings) -> Keys:
    key, value = _head_widths(settings)
    latent = settings.integer("attention.kv_lora_rank")
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": latent + settings.integer("rope.dimension_count"),
        "attention.value_length": latent,
        "attention.key_length_mla": key,
        "attention.value_length_mla": value,
    }


latent_family = partial(
    Family,
    folder_names=LATENT_NAMES,
    arrange=arrange_up_projections,
    arranged_keys=split_layout_keys,
    derived=(f"{KEY_UP_BY_ROWS}.weight",),
)

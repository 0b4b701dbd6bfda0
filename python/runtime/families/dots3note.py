"""dots3 Note: gated latent attention, either indexed or through a window with sizes of its own."""

from dataclasses import replace
from functools import partial
from typing import Any

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import dense_lead, grouped_expert_keys, layers_of_type
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.families.common import latent
from runtime.families.common.blocks import decoder, mlp_or_experts, window_of
from runtime.families.common.indexer import INDEXER_NAMES, indexer_keys, token_indexer
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope, window_rope
from runtime.families.common.routing import biased_route
from runtime.graph.ops import Cache, Op, Rotate
from runtime.graph.ops.basic import expect

_SIZES = ("kv_lora_rank", "key_length", "value_length", "key_length_mla", "value_length_mla")
# Of window layers, where the publisher's config.json has no `swa_` key.
_WINDOW_DEFAULTS = {"num_attention_heads": 64, "kv_lora_rank": 1024}
_WINDOW_DEFAULTS |= {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 128}


def dots3note(model: ModelReader) -> Op:
    full = read_rope(model, "adjacent")
    as_wide = _with(model.settings, {"rope.dimension_count_swa": full.width})
    local = window_rope(replace(model, settings=as_wide), "adjacent")

    def attend(layer: ModelReader, x: Op) -> Op:
        window, eps = window_of(layer), layer.norm_eps
        rope = local if window else full
        rank = _own_sizes(layer.settings).integer("attention.kv_lora_rank")
        cached, key = layer.linears("attn_kv_a_mqa", x, rank)
        expect(key.width == rope.width, "the shared key is not as wide as RoPE")
        parts = (
            layer.norm("attn_kv_a_norm", cached),
            Rotate(layer.norm("attn_k_norm", key), 1, rope),
        )
        is_indexed = layer.settings.flag("attention.indexer.types", not window)
        choose = partial(token_indexer, rope=rope) if is_indexed else None
        cache = Cache(parts, 1, window)
        return latent.latent_attention(layer, x, rope, eps, choose, cache=cache, score_factor=1)

    return decoder(model, attend, partial(mlp_or_experts, route=biased_route))


def _own_sizes(layer: Settings) -> Settings:
    """In a window layer, the `_swa` keys under the usual names."""
    if not window_of(ModelReader(layer, {})):
        return layer
    keys = (f"attention.{size}" for size in _SIZES)
    return _with(layer, {key: layer.integer(f"{key}_swa") for key in keys})


def _with(settings: Settings, keys: Keys) -> Settings:
    prefixed = {settings.prefix + key: value for key, value in keys.items()}
    return replace(settings, values={**settings.values, **prefixed})


def _arrange(layer: Layer) -> None:
    latent.arrange_up_projections(replace(layer, settings=_own_sizes(layer.settings)))


def _slides(config: Settings) -> list[bool]:
    def usual(layer: int) -> bool:
        return config.flag("use_sliding_window", True) and layer > 1 and layer % 4 != 1

    return layers_of_type(config, "sliding_attention", usual, ["indexed_attention"])


def _restated(config: Settings) -> dict[str, Any]:
    """transformers gives RoPE by type of layer. The publisher gives two bases."""
    ropes = config.section("rope_parameters")
    full = ropes.section("indexed_attention" if "indexed_attention" in ropes else "full_attention")
    window = ropes.section("sliding_attention")
    if not full.values and not window.values:
        full = window = config.section("rope_scaling") if "rope_scaling" in config else ropes
    for rope in (full, window):
        rope.expect("rope_type", "default")
        rope.expect("type", "default")
    return {
        "rope_parameters": None,
        "rope_scaling": None,
        "rope_theta": full.number("rope_theta", config.number("rope_theta", 8e7)),
        "swa_rope_theta": window.number("rope_theta", config.number("swa_rope_theta", 5e4)),
    }


def _window_layer(config: Settings, slides: list[bool]) -> Settings:
    """transformers lists what each such layer changes."""
    if "per_layer_config" not in config:
        own = {key: config.integer(f"swa_{key}", usual) for key, usual in _WINDOW_DEFAULTS.items()}
        return Settings({**config.values, **own})
    listed = config.section("per_layer_config")
    first = (key for key in listed.values if key.isdecimal() and slides[int(key) :][:1] == [True])
    return Settings({**config.values, **listed.section(next(first, "")).values})


def _size_keys(config: Settings) -> Keys:
    legacy = latent.latent_keys(config)
    return legacy | latent.split_layout_keys(Settings(legacy))


def _keys(config: Settings) -> Keys:
    config.expect("k_rope_only_layernorm", True)
    config.expect("use_dynamic_rsf", False)
    for key in ("normalization", "final_norm"):
        config.expect(key, "RMSNorm")
    for key in ("attention_gate_type", "swa_attention_gate_type"):
        config.expect(key, "headwise")
    window = _window_layer(config, slides := _slides(config))
    if any(slides):
        window.expect("qk_rope_head_dim", config.integer("qk_rope_head_dim"))
    is_full = "per_layer_config" in config and "full_attention" in str(
        config.values.get("layer_types")
    )
    is_indexed, sizes = config.flag("use_dsa", not is_full), _size_keys(window)
    keys = grouped_expert_keys(config, dense_layers=1) | _size_keys(config)
    keys |= {f"attention.{size}_swa": sizes[f"attention.{size}"] for size in _SIZES}
    heads = [each.integer("num_attention_heads", least=1) for each in (config, window)]
    keys |= indexer_keys(config, heads=64) if is_indexed and not all(slides) else {}
    return keys | {
        "attention.head_count": [heads[flag] for flag in slides],
        "attention.sliding_window": config.integer("sliding_window", 512, least=1),
        "attention.sliding_window_pattern": slides,
        "attention.indexer.types": [is_indexed and not flag for flag in slides],
        "rope.freq_base_swa": config.number("swa_rope_theta", above=1),
        "leading_dense_block_count": dense_lead(config, 1),
    }


def _from_folder(layer: Layer, config: Settings) -> None:
    """GGUF folds each latent's scale into its norm."""
    if config.flag("apply_mla_qkv_lora_rescale", True):
        width = layer.settings.integer("embedding_length")
        scaled = partial(views.mapped, change=lambda gains: gains * (width / gains.size) ** 0.5)
        for name in ("attn_q_a_norm.weight", "attn_kv_a_norm.weight"):
            layer.change(name, scaled)


_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "routed_scaling_factor": 1.0}
_TYPE = ModelType(
    "dots3note", _keys, _DEFAULTS, {"sliding_window": "sliding_window_size"}, _restated
)

FAMILY = latent.latent_family(
    wire=dots3note,
    model_types={"dots3_note": _TYPE, "dots3_note_text": _TYPE},
    folder_names={
        **latent.LATENT_NAMES,
        **INDEXER_NAMES,
        "self_attn.g_proj": "attn_gate",
        "self_attn.k_rope_only_layernorm": "attn_k_norm",
    },
    from_folder=_from_folder,
    arrange=_arrange,
)

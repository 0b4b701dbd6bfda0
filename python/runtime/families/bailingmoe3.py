"""Ling 3: Kimi's delta attention with full-rank gates, between gated latent-attention layers."""

from functools import partial

from runtime.checkpoint import views
from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import (
    clamp_keys,
    dense_lead,
    grouped_expert_keys,
    layer_count,
)
from runtime.checkpoint.layer import Layer
from runtime.checkpoint.settings import Settings
from runtime.families.common import kda, latent
from runtime.families.common.blocks import decoder, late_clamps, mlp, mlp_or_experts
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.common.routing import biased_route
from runtime.families.kimi import kimi_linear
from runtime.graph.ops import Op


def bailingmoe3(model: ModelReader) -> Op:
    """A model that sees has sections, which llama.cpp turns by halves."""
    settings = model.settings
    settings.expect("kda.safe_gate", "kda.gate_lower_bound" in settings)
    sees = "rope.dimension_sections" in settings
    rope = read_rope(model, "half" if sees else "adjacent", scales_scores=True)

    def attend(layer: ModelReader, x: Op) -> Op:
        if not kda.is_recurrent(layer):
            return latent.latent_attention(layer, x, rope)
        rates = layer.weight("ssm_a", suffix="")
        return kda.delta_attention(layer, x, views.mapped(rates, lambda values: -values))

    return decoder(model, attend, _feed_forward)


def _feed_forward(layer: ModelReader, x: Op) -> Op:
    routed, shared = late_clamps(layer)
    if "ffn_gate_inp" not in layer:
        return mlp(layer, x)
    return mlp_or_experts(layer, x, partial(biased_route, normalize=True), routed, shared)


def _keys(config: Settings) -> Keys:
    config.expect("rope_interleave", True)
    config.expect("score_function", "sigmoid")
    config.expect("no_kda_lora", True)
    config.expect("gated_attention_proj_granularity_type", "head_wise")
    group, is_safe = (
        config.integer("layer_group_size", 6, least=1),
        config.flag("kda_safe_gate", True),
    )
    in_groups = layer_count(config) // group * group  # any later layers attend
    bound = config.number("kda_lower_bound", -5.0) if is_safe else 0
    keys = grouped_expert_keys(config, dense_layers=2) | latent.latent_keys(config)
    keys |= kda.delta_attention_keys(config, lambda i: i < in_groups and (i + 1) % group > 0, bound)
    keys |= clamp_keys(config, "expert_swiglu_limit_list", "share_expert_swiglu_limit_list")
    return keys | {
        "kda.head_dim": config.integer("head_dim"),
        "kda.safe_gate": bool(bound),
        "ssm.conv_kernel": config.integer("short_conv_kernel_size", 4),
        "leading_dense_block_count": dense_lead(config, 2),
        "expert_shared_feed_forward_length": config.integer(
            "moe_shared_expert_intermediate_size",
            config.integer("moe_intermediate_size") * config.integer("n_shared_experts"),
        ),
    }


def _from_folder(layer: Layer, config: Settings) -> None:
    """Both kinds of layer call their gate alike. This family's GGUF keeps the decay positive."""
    kda.delta_attention_from_folder(layer, config)
    if "ssm_a" in layer.tensors:
        layer.change("ssm_a", lambda w: views.refolded(views.mapped(w, abs), w.columns, 1))
        for name in [name for name in layer.tensors if name.startswith("attn_gate.")]:
            layer.add(name.replace("attn_gate", "ssm_g_a"), layer.tensors.pop(name))


def _names() -> dict[str, str]:
    """The publisher's `attention` is transformers' `self_attn`."""
    own = {**latent.LATENT_NAMES, **kda.FOLDER_NAMES}
    own |= {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
    own |= {f"self_attn.{name}": "attn_output" for name in ("o_proj", "dense")}
    own |= {f"self_attn.{module}f_proj": "ssm_f_a" for module in ("", "forget_gate.")}
    own["self_attn.g_proj"] = "attn_gate"
    return {
        **own,
        **{stored.replace("self_attn", "attention"): name for stored, name in own.items()},
        "model.word_embeddings": "token_embd",
        "mlp.gate.expert_bias": "exp_probs_b.bias",
    }


_DEFAULTS = {"head_dim": 128, "rope_theta": 6e6, "max_position_embeddings": 1 << 18}
_DEFAULTS |= {"n_group": 8, "topk_group": 4, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_DEFAULTS["partial_rotary_factor"] = 1.0  # which `qk_rope_head_dim` overrules
_TYPE = ModelType("bailingmoe3", _keys, _DEFAULTS, spellings=kimi_linear.SPELLINGS)

FAMILY = latent.latent_family(
    wire=bailingmoe3,
    model_types={"bailing_hybrid": _TYPE},
    folder_names=_names(),
    from_folder=_from_folder,
    gguf_names={f"ssm_{gate}.weight": f"ssm_{gate}_a.weight" for gate in "fg"},
    arrange=kimi_linear.FAMILY.arrange,
    arranged_keys=kimi_linear.FAMILY.arranged_keys,
)

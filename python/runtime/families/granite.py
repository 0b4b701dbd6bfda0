"""Granite, dense or with experts: Llama with scaled embeddings, branches, scores and logits."""

from runtime.checkpoint.conventions import Keys, ModelType
from runtime.checkpoint.hf.keys import expert_keys
from runtime.checkpoint.settings import Settings
from runtime.families.common.blocks import attention, decoder, mlp_or_experts
from runtime.families.common.family import Family
from runtime.families.common.reader import ModelReader
from runtime.families.common.rope import read_rope
from runtime.families.llama import make_pairs_adjacent
from runtime.graph.ops import Op


def granite(model: ModelReader) -> Op:
    embedding_scale, branch_scale, logit_divisor = (
        model.settings.number(key, 0.0) or 1.0
        for key in ("embedding_scale", "residual_scale", "logit_scale")
    )
    # Granite files use this key to say whether there is any RoPE.
    has_rope = model.settings.flag("rope.scaling.finetuned", True)
    rope = read_rope(model, "adjacent") if has_rope else None
    logits = decoder(
        model,
        lambda layer, x: attention(layer, x, rope) * branch_scale,
        lambda layer, x: mlp_or_experts(layer, x) * branch_scale,
        embedding_scale,
    )
    return logits * (1 / logit_divisor)


def _keys(config: Settings) -> Keys:
    return {
        "embedding_scale": config.number("embedding_multiplier", 1.0, above=0),
        "attention.scale": config.number("attention_multiplier", 1.0, above=0),
        "residual_scale": config.number("residual_multiplier", 1.0, above=0),
        "logit_scale": config.number("logits_scaling", 1.0, above=0),
    }


_MOE = ModelType("granitemoe", lambda config: _keys(config) | expert_keys(config))

FAMILY = Family(
    wire=granite,
    model_types={
        "granite": ModelType("granite", _keys),
        "granitemoe": _MOE,
        "granitemoeshared": _MOE,
    },
    folder_names={
        "mlp.router.layer": "ffn_gate_inp",
        "mlp.input_linear": "ffn_gate_up_exps",
        "mlp.output_linear": "ffn_down_exps",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
    from_folder=make_pairs_adjacent,
    can_smooth=True,
)

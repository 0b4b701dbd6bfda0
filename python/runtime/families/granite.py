"""Granite, dense or with experts: Llama with scaled embeddings, branches, scores and logits."""

from runtime.families.blocks import attention, decoder, mlp_or_experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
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

"""DeciLM and Nemotron-NAS: Llama, but a branch may have any size, be one linear or be absent."""

from functools import partial

from runtime.families.blocks import attention, decoder, mlp
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope
from runtime.graph.ops import Op, Rope

_SIZE_KEYS = {"attn": "attention.head_count", "ffn": "feed_forward_length"}


def deci(model: ModelReader) -> Op:
    logits = decoder(
        model,
        partial(_attend, rope=read_rope(model, "adjacent")),
        _feed_forward,
        has_branch=lambda layer, branch: layer.settings.integer(_SIZE_KEYS[branch]) > 0,
    )
    return logits * (model.settings.number("logit_scale", 0.0) or 1.0)


def _attend(layer: ModelReader, x: Op, rope: Rope) -> Op:
    if layer.settings.integer("attention.head_count_kv", 1) == 0:
        return layer.linear("attn_output", x)
    return attention(layer, x, rope)


def _feed_forward(layer: ModelReader, x: Op) -> Op:
    return layer.linear("ffn_linear", x) if "ffn_linear" in layer else mlp(layer, x)

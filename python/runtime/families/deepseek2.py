"""DeepSeek V2 to R1, Kimi-K2 and GLM-4.7-Flash: latent attention and group-limited experts."""

from functools import partial

from runtime.checkpoint.layout import KEY_UP_BY_ROWS
from runtime.families.blocks import decoder, mlp_or_experts
from runtime.families.reader import ModelReader
from runtime.families.rope import read_rope, yarn_score_factor
from runtime.families.routing import biased_route
from runtime.graph.ops import LatentAttention, Op, Rope, Route

_LATENT_EPS = 1e-6  # fixed in the authors' code, whatever the other norms use
# Many V2 and V3 files predate the group keys: (scoring, experts) -> (groups, groups used).
_UNSTATED_GROUPS = {("softmax", 160): (8, 3), ("sigmoid", 256): (8, 4)}
# Kimi-K2's files predate the keys for YaRN's betas, and its own is not the usual 32.
_KIMI_EXPERTS, _KIMI_BETA_FAST = 384, 1.0


def deepseek2(model: ModelReader) -> Op:
    if model.settings.integer("expert_count", 0) == _KIMI_EXPERTS:
        rope = read_rope(model, "adjacent", beta_fast=_KIMI_BETA_FAST)
    else:
        rope = read_rope(model, "adjacent")
    return decoder(
        model, partial(_latent_attention, rope=rope), partial(mlp_or_experts, route=_route)
    )


def _latent_attention(layer: ModelReader, x: Op, rope: Rope) -> Op:
    if "attn_q_a" in layer:
        query_latent = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x), _LATENT_EPS)
        query = layer.linear("attn_q_b", query_latent)
    else:
        query = layer.linear("attn_q", x)
    rank = layer.settings.integer("attention.kv_lora_rank")
    latent, rotary_key = layer.linears("attn_kv_a_mqa", x, rank)
    query_to_latent = layer.weight("attn_k_b")
    heads = LatentAttention(
        query,
        layer.norm("attn_kv_a_norm", latent, _LATENT_EPS),
        rotary_key,
        query_to_latent=query_to_latent,
        latent_to_key=layer.weight(KEY_UP_BY_ROWS),
        latent_to_value=layer.weight("attn_v_b"),
        scale=yarn_score_factor(layer.settings) * (query_to_latent.columns + rope.width) ** -0.5,
        rope=rope,
    )
    return layer.linear("attn_output", heads)


def _route(layer: ModelReader, logits: Op) -> Route:
    return biased_route(layer, logits, unstated_groups=_UNSTATED_GROUPS)

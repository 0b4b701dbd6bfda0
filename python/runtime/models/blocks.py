"""The blocks that families share."""

from collections.abc import Callable

from runtime.errors import ModelError
from runtime.graph.ops import (
    Attention,
    Embed,
    Experts,
    GatedActivation,
    Linear,
    Op,
    OutputRows,
    Rope,
    Route,
)
from runtime.models.scope import Scope

Branch = Callable[[Scope, Op], Op]


def decoder(model: Scope, attend: Branch, feed_forward: Branch, embedding_scale: float = 1) -> Op:
    """A pre-norm transformer, from tokens to logits."""
    table = model.weight("token_embd")
    x = Embed(table) * embedding_scale
    for layer in model.layers():
        x = x + attend(layer, layer.norm("attn_norm", x))
        if layer.is_last_layer:
            x = OutputRows(x)  # nothing after this reaches the cache
        x = x + feed_forward(layer, layer.norm("ffn_norm", x))
    output = model.weight("output") if "output" in model else table
    if output.rows != table.rows:
        raise ModelError(f"the model embeds {table.rows} tokens but predicts {output.rows}")
    return Linear(model.norm("output_norm", x), output, model.bias("output"))


def attention(layer: Scope, x: Op, rope: Rope | None, *, head_norms: bool = False) -> Op:
    """Grouped-query attention."""
    heads = layer.settings.integer("attention.head_count", least=1)
    kv_heads = layer.settings.integer("attention.head_count_kv", heads, least=1)
    query, key, value = (layer.linear(name, x) for name in ("attn_q", "attn_k", "attn_v"))
    if head_norms:
        query = layer.norm("attn_q_norm", query, heads=heads)
        key = layer.norm("attn_k_norm", key, heads=kv_heads)
    scale = layer.settings.number("attention.scale", 0.0) or (query.width / heads) ** -0.5
    return layer.linear("attn_output", Attention(query, key, value, heads, kv_heads, scale, rope))


def mlp(layer: Scope, x: Op, suffix: str = "") -> Op:
    gate, up, down = (f"ffn_{part}{suffix}" for part in ("gate", "up", "down"))
    hidden = GatedActivation(
        x, layer.weight(gate), layer.weight(up), layer.bias(gate), layer.bias(up)
    )
    return layer.linear(down, hidden)


def softmax_route(layer: Scope, logits: Op) -> Route:
    normalize = layer.settings.flag("expert_weights_norm", True)
    return Route(logits, layer.settings.integer("expert_used_count"), normalize=normalize)


def mlp_or_experts(layer: Scope, x: Op, route: Callable[[Scope, Op], Route] = softmax_route) -> Op:
    """A dense MLP, or routed experts beside any shared one: whichever the layer holds."""
    if "ffn_gate_inp" not in layer:
        return mlp(layer, x)
    gate, up, down = (layer.weight(f"ffn_{part}_exps") for part in ("gate", "up", "down"))
    routed = Experts(x, route(layer, layer.linear("ffn_gate_inp", x)), gate, up, down)
    return routed + mlp(layer, x, "_shexp") if "ffn_up_shexp" in layer else routed

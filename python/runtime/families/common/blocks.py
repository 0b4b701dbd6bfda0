"""The blocks that families share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from runtime.checkpoint.views import reshaped
from runtime.errors import ModelError
from runtime.families.common.reader import ModelReader
from runtime.families.common.routing import softmax_route
from runtime.graph.ops import (
    SWIGLU,
    Attend,
    Cache,
    Experts,
    Gated,
    Glu,
    Op,
    OutputRows,
    Rope,
    Rotate,
    Route,
    Select,
    sigmoid,
)

Branch = Callable[[ModelReader, Op], Op]
Routing = Callable[[ModelReader, Op], Route]


class Residual(Protocol):
    """What passes from branch to branch."""

    @classmethod
    def start(cls, model: ModelReader, x: Op) -> Self: ...
    def through(self, layer: ModelReader, name: str, branch: Branch) -> "Residual": ...
    def on_outputs(self) -> "Residual": ...
    def final(self, model: ModelReader) -> Op:
        """What the output head reads."""


@dataclass(frozen=True)
class _Sum:
    x: Op

    @classmethod
    def start(cls, model: ModelReader, x: Op) -> Self:
        return cls(x)

    def through(self, layer: ModelReader, name: str, branch: Branch) -> Residual:
        return _Sum(self.x + branch(layer, layer.norm(f"{name}_norm", self.x)))

    def on_outputs(self) -> Residual:
        return _Sum(OutputRows(self.x))

    def final(self, model: ModelReader) -> Op:
        return model.norm("output_norm", self.x)


def decoder(
    model: ModelReader,
    attend: Branch,
    feed_forward: Branch,
    embedding_scale: float = 1,
    *,
    has_branch: Callable[[ModelReader, str], bool] = lambda layer, branch: True,
    residual: type[Residual] = _Sum,
) -> Op:
    """A pre-norm transformer, from tokens to logits. The branches are "attn" and "ffn"."""
    embedded = model.embed("token_embd")
    table, x = embedded.table, residual.start(model, embedded * embedding_scale)
    for layer in model.layers():
        if has_branch(layer, "attn"):
            x = x.through(layer, "attn", attend)
        if layer.is_last_layer:
            x = x.on_outputs()  # nothing after this reaches the cache
        if has_branch(layer, "ffn"):
            x = x.through(layer, "ffn", feed_forward)
    output = model.weight("output") if "output" in model else table
    if output.rows != table.rows:
        raise ModelError(f"the model embeds {table.rows} tokens but predicts {output.rows}")
    return model.linear("output", x.final(model), output)


def attention(
    layer: ModelReader,
    x: Op,
    rope: Rope | None,
    *,
    norms: Literal["each head", "all heads"] | None = None,
    sinks: bool = False,
    gated: bool = False,
    window_period: int = 0,
    choice: Select | None = None,
) -> Op:
    """Grouped-query attention. `norms` are those of queries and keys, before RoPE."""
    heads = layer.settings.integer("attention.head_count", least=1)
    kv_heads = layer.settings.integer("attention.head_count_kv", heads, least=1)
    if heads % kv_heads:
        raise ModelError(f"the model's shapes disagree: {heads}/{kv_heads} heads")
    key, value = layer.linear("attn_k", x), layer.linear("attn_v", x)
    if gated:
        query, gate = layer.linears("attn_q", x, key.width // kv_heads, groups=heads)
    else:
        query, gate = layer.linear("attn_q", x), None
    if norms:
        query = layer.norm("attn_q_norm", query, heads=heads if norms == "each head" else 1)
        key = layer.norm("attn_k_norm", key, heads=kv_heads if norms == "each head" else 1)
    scale = layer.settings.number("attention.scale", 0.0) or (query.width / heads) ** -0.5
    if rope:
        query, key = Rotate(query, heads, rope), Rotate(key, kv_heads, rope)
    cache = Cache((key, value), kv_heads, _window(layer, window_period))
    sink_scores = layer.weight("attn_sinks") if sinks else None
    mixed = Attend(query, cache, heads, scale, sink_scores, choice=choice)
    return layer.linear("attn_output", mixed * sigmoid(gate) if gate else mixed)


def _window(layer: ModelReader, period: int) -> int:
    """The pattern is a flag for each layer, or a period whose last layer alone does not slide."""
    settings, key = layer.settings, "attention.sliding_window_pattern"
    if isinstance(settings.values.get(settings.prefix + key), list):
        slides = settings.flag(key, True)
    else:
        period = settings.integer(key, period)
        slides = not period or ((settings.layer or 0) + 1) % period > 0
    return settings.integer("attention.sliding_window", 0) if slides else 0


def mlp(layer: ModelReader, x: Op, suffix: str = "", glu: Glu = SWIGLU) -> Op:
    gate, up = (layer.linear(f"ffn_{part}{suffix}", x) for part in ("gate", "up"))
    if gate.width != up.width:
        name = f"{layer.prefix}ffn_up{suffix}.weight"
        raise ModelError(f"tensor {name} has shape {(up.width, x.width)}, unlike its gate")
    return layer.linear(f"ffn_down{suffix}", Gated(gate, up, glu))


def experts(layer: ModelReader, x: Op, route: Routing = softmax_route, glu: Glu = SWIGLU) -> Op:
    """The router reads `x` itself, even where the experts work in a latent width."""
    names = [f"ffn_{part}_exps" for part in ("gate", "up", "down")]
    gate, up, down = map(layer.weight, names)
    gate_bias, up_bias, down_bias = map(layer.bias, names)
    picks = route(layer, layer.linear("ffn_gate_inp", x))
    is_latent = "ffn_routed_down" in layer
    x = layer.linear("ffn_routed_down", x) if is_latent else x
    x = Experts(x, picks, gate, up, down, gate_bias, up_bias, down_bias, glu)
    x = layer.norm("ffn_routed_norm", x) if is_latent and "ffn_routed_norm" in layer else x
    return layer.linear("ffn_routed_up", x) if is_latent else x


def mlp_or_experts(
    layer: ModelReader,
    x: Op,
    route: Routing = softmax_route,
    glu: Glu = SWIGLU,
    dense_glu: Glu | None = None,
) -> Op:
    """A dense MLP, or routed experts beside any shared one: whichever the layer holds.

    `dense_glu`, if the family has one, is for all but the routed experts.
    """
    if "ffn_gate_inp" not in layer:
        return mlp(layer, x, glu=dense_glu or glu)
    routed = experts(layer, x, route, glu)
    if "ffn_up_shexp" not in layer:
        return routed
    shared = mlp(layer, x, "_shexp", dense_glu or glu)
    if "ffn_gate_inp_shexp" in layer:
        row = reshaped(layer.weight("ffn_gate_inp_shexp"), 1)
        shared *= sigmoid(layer.linear("ffn_gate_inp_shexp", x, row))
    return routed + shared


def clamped_mlp_or_experts(layer: ModelReader, x: Op, route: Routing) -> Op:
    """With the limits that the file gives for each layer."""
    routed = layer.settings.number("swiglu_clamp_exp", 0.0)
    dense = layer.settings.number("swiglu_clamp_shexp", routed)
    return mlp_or_experts(layer, x, route, Glu(limit=max(routed, 0)), Glu(limit=max(dense, 0)))

"""The blocks that families share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

import numpy as np

from runtime.checkpoint.views import constant, mapped, reshaped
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
    Linear,
    Op,
    OutputRows,
    Rope,
    Rotate,
    Route,
    Select,
    SoftCap,
    sigmoid,
)

Branch = Callable[[ModelReader, Op], Op]
Routing = Callable[[ModelReader, Op], Route]

RELU_SQUARED = Glu(function="relu")  # of MLPs that have no gate
_SUPPRESSED = -1e4  # a bias that leaves a token no chance


class Residual(Protocol):
    """What passes from branch to branch."""

    @classmethod
    def start(cls, model: ModelReader, x: Op) -> Self: ...
    def through(self, layer: ModelReader, name: str, branch: Branch) -> "Residual": ...
    def on_outputs(self) -> "Residual": ...
    def final(self, model: ModelReader) -> Op:
        """What the output head reads."""


@dataclass(frozen=True)
class Sum:
    x: Op

    @classmethod
    def start(cls, model: ModelReader, x: Op) -> Self:
        return cls(x)

    def through(self, layer: ModelReader, name: str, branch: Branch) -> Residual:
        return replace(self, x=self.x + branch(layer, layer.norm(f"{name}_norm", self.x)))

    def on_outputs(self) -> Residual:
        return replace(self, x=OutputRows(self.x))

    def final(self, model: ModelReader) -> Op:
        return model.norm("output_norm", self.x)


def decoder(
    model: ModelReader,
    attend: Branch,
    feed_forward: Branch,
    embedding_scale: float = 1,
    *,
    has_branch: Callable[[ModelReader, str], bool] = lambda layer, branch: True,
    residual: type[Residual] = Sum,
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
    return _suppressing(model, model.linear("output", x.final(model), output))


def _suppressing(model: ModelReader, logits: Op) -> Op:
    """The tokens that the file says are never to be written, such as those that end an image."""
    if not (listed := model.settings.values.get(key := "tokenizer.ggml.suppress_tokens")):
        return logits
    if not isinstance(listed, list) or any(type(token) is not int for token in listed):
        raise ModelError(f"the setting {key} is not a list of tokens")
    assert isinstance(logits, Linear)
    offsets = np.zeros(logits.width, np.float32)
    offsets[[token for token in listed if 0 <= token < logits.width]] = _SUPPRESSED
    bias = logits.bias or constant(0.0, logits.width)
    return replace(logits, bias=mapped(bias, lambda values: values + offsets))


def soft_capped(model: ModelReader, logits: Op) -> Op:
    cap = model.settings.number("final_logit_softcapping", 0.0)
    return SoftCap(logits, abs(cap)) if cap else logits


def attention(
    layer: ModelReader,
    x: Op,
    rope: Rope | None,
    *,
    norms: Literal["each head", "all heads"] | None = None,
    sinks: bool = False,
    gated: bool = False,
    gate: Op | None = None,
    window: int | None = None,
    scale: float = 0.0,
    temperature: Op | None = None,
    choice: Select | None = None,
) -> Op:
    """Grouped-query attention. `norms` are those of queries and keys, before RoPE.

    If `gated`, each head's query is followed by the logits of its `gate`. The file's window holds
    unless one is given, and its scale even then.
    """
    heads = layer.settings.integer("attention.head_count", least=1)
    kv_heads = layer.settings.integer("attention.head_count_kv", heads, least=1)
    if heads % kv_heads:
        raise ModelError(f"the model's shapes disagree: {heads}/{kv_heads} heads")
    key, value = layer.linear("attn_k", x), layer.linear("attn_v", x)
    if gated:
        query, logits = layer.linears("attn_q", x, key.width // kv_heads, groups=heads)
        gate = sigmoid(logits)
    else:
        query = layer.linear("attn_q", x)
    if norms:
        query = layer.norm("attn_q_norm", query, heads=heads if norms == "each head" else 1)
        key = layer.norm("attn_k_norm", key, heads=kv_heads if norms == "each head" else 1)
    scale = layer.settings.number("attention.scale", scale) or (query.width / heads) ** -0.5
    query = query * temperature if temperature else query
    if rope:
        query, key = Rotate(query, heads, rope), Rotate(key, kv_heads, rope)
    cache = Cache((key, value), kv_heads, window_of(layer) if window is None else window)
    sink_scores = layer.weight("attn_sinks") if sinks else None
    mixed = Attend(query, cache, heads, scale, sink_scores, choice=choice)
    return layer.linear("attn_output", mixed * gate if gate else mixed)


def window_of(layer: ModelReader, period: int = 0) -> int:
    """The pattern is a flag for each layer, or a period whose last layer alone does not slide."""
    settings, key = layer.settings, "attention.sliding_window_pattern"
    if isinstance(listed := settings.values.get(settings.prefix + key), list):
        are_flags = all(isinstance(flag, bool) for flag in listed)
        slides = settings.flag(key, True) if are_flags else settings.integer(key) > 0
    else:
        period = settings.integer(key, period)
        slides = not period or ((settings.layer or 0) + 1) % period > 0
    return settings.integer("attention.sliding_window", 0) if slides else 0


def mlp(layer: ModelReader, x: Op, suffix: str = "", glu: Glu = SWIGLU) -> Op:
    gate = None if glu is RELU_SQUARED else layer.linear(f"ffn_gate{suffix}", x)
    up = layer.linear(f"ffn_up{suffix}", x)
    gate = gate or up
    if gate.width != up.width:
        name = f"{layer.prefix}ffn_up{suffix}.weight"
        raise ModelError(f"tensor {name} has shape {(up.width, x.width)}, unlike its gate")
    return layer.linear(f"ffn_down{suffix}", Gated(gate, up, glu))


def experts(
    layer: ModelReader,
    x: Op,
    route: Routing = softmax_route,
    glu: Glu = SWIGLU,
    for_router: Op | None = None,
) -> Op:
    """By default the router reads `x` itself, even where the experts work in a latent width."""
    gate, gate_bias = None, None
    if glu is not RELU_SQUARED:
        gate, gate_bias = layer.weight("ffn_gate_exps"), layer.bias("ffn_gate_exps")
    up, down = map(layer.weight, names := ("ffn_up_exps", "ffn_down_exps"))
    up_bias, down_bias = map(layer.bias, names)
    picks = route(layer, layer.linear("ffn_gate_inp", for_router or x))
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


def late_clamps(layer: ModelReader) -> tuple[Glu, Glu]:
    """Of the routed and the shared experts, in families that limit a gate after its SiLU."""
    routed, shared = (
        Glu(limit=limit, limits_result=True) if limit > 0 else SWIGLU
        for limit in (layer.settings.number(f"swiglu_clamp_{k}", 0.0) for k in ("exp", "shexp"))
    )
    return routed, shared

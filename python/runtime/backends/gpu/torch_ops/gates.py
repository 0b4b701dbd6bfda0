"""Elementwise steps that few families have, in plain torch. All can be recorded."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from runtime.backends.gpu.memory import ExpertRows
from runtime.backends.gpu.spec import LARGEST_HALF, NOWHERE
from runtime.graph import ops

_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
    "softplus": torch.nn.functional.softplus,
    "gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
    "relu": torch.relu,
}


def elementwise(
    x: Tensor, function: str | None, by: Tensor | None, by_function: str | None, out: Tensor
) -> None:
    """function(x) * by_function(by). A narrower `by` has a value for each run of `x`."""
    x = _FUNCTIONS[function](x)
    if by is None:
        out.copy_(x)
    else:
        runs, factors = (by.shape[1], -1), _FUNCTIONS[by_function](by)[:, :, None]
        torch.mul(torch.unflatten(x, 1, runs), factors, out=torch.unflatten(out, 1, runs))
    if out.dtype is torch.float16:
        out.clamp_(-LARGEST_HALF, LARGEST_HALF)


def add_expert_bias(rows: Tensor, bias: Tensor | None, routes: Tensor) -> None:
    """To each `[row, choice]`, its expert's bias."""
    if bias is not None:
        rows += bias[:, : rows.shape[2]][routes[:, : rows.shape[1]].long()]


def activate(
    gate: Tensor, up: Tensor, glu: ops.Glu, out: Tensor, experts: ExpertRows | None = None
) -> None:
    """Of `[rows, slots, width]`. `out` may be either input."""
    gate, up = (x.to(torch.float32, copy=True) for x in (gate, up))
    if experts:
        add_expert_bias(gate, experts.gate_bias, experts.routes)
        add_expert_bias(up, experts.up_bias, experts.routes)
    if glu.limit:
        up.clamp_(-glu.limit, glu.limit)
        if not glu.limits_result:
            gate.clamp_(max=glu.limit)
    if glu.up_cap:
        up.div_(glu.up_cap).tanh_().mul_(glu.up_cap)
    opened = _FUNCTIONS[glu.function](gate * glu.slope) / glu.slope
    if glu.gate_cap:  # by the share of the gate that the cap leaves
        gate.div_(glu.gate_cap)
        opened *= torch.where(gate == 0, 1, gate.tanh() / gate)
    if glu.limits_result and glu.limit:
        opened.clamp_(max=glu.limit)
    opened *= up + glu.shift
    if out.dtype is torch.float16:
        opened.clamp_(-LARGEST_HALF, LARGEST_HALF)
    if experts:
        inside = (experts.indices >= experts.span.start) & (experts.indices < experts.span.stop)
        opened = torch.where(inside[:, :, None], opened, out)
    out.copy_(opened)


def scale_routes(routes: Tensor, gains: Tensor) -> None:
    chosen, weights = routes.tensor_split(2, 1)
    weights *= gains[chosen.long()]


def expert_scores(logits: Tensor, rule: ops.Route) -> Tensor:
    if rule.scoring == "sqrt_softplus":
        return torch.nn.functional.softplus(logits).sqrt()
    return logits.softmax(1) if rule.scoring == "softmax" else logits.sigmoid()


def write_routes(
    scores: Tensor,
    chosen: Tensor,
    rule: ops.Route,
    residency_of: Tensor,
    picks: Tensor,
    live: Tensor,
    routes: Tensor,
    indices: Tensor,
) -> None:
    """What the `route` kernel does once it has chosen."""
    weights = scores.gather(1, chosen)
    if rule.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    routes.copy_(torch.cat([chosen, weights * rule.scale], 1))
    counts = torch.arange(len(chosen), device=chosen.device)[:, None] < live
    indices.copy_(residency_of[chosen].masked_fill_(~counts, NOWHERE))
    picks.index_add_(0, chosen.flatten(), counts.expand_as(chosen).flatten().to(picks.dtype))

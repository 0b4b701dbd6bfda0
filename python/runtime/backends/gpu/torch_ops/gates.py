"""Elementwise steps that few families have, in plain torch. All can be recorded."""

from collections.abc import Callable

import torch
from torch import Tensor

from runtime.backends.gpu.spec import LARGEST_HALF
from runtime.graph import ops

_FUNCTIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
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


def add_expert_bias(rows: Tensor, bias: Tensor | None, routes: Tensor, first: int = 0) -> None:
    """To each `[row, choice]`, its expert's bias from column `first`."""
    if bias is not None:
        rows += bias[:, first : first + rows.shape[2]][routes[:, : rows.shape[1]].long()]


def activate(gate: Tensor, up: Tensor, clamp: ops.Clamp | None) -> None:
    """Leaves the result in `gate`, and spoils `up`."""
    if clamp:
        gate.clamp_(max=clamp.limit).mul_(clamp.slope)
        up.clamp_(-clamp.limit, clamp.limit).add_(1).div_(clamp.slope)
    torch.nn.functional.silu(gate, inplace=True).mul_(up)

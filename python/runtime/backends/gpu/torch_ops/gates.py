"""Elementwise steps that few families have, in plain torch. All can be recorded."""

import torch
from torch import Tensor

from runtime.backends.gpu.spec import LARGEST_HALF
from runtime.graph import ops


def sigmoid_gate(x: Tensor, logits: Tensor, out: Tensor) -> None:
    out.copy_(x * logits.sigmoid())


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


def silu_multiply(gate: Tensor, up: Tensor, out: Tensor) -> None:
    """For an MLP with an adapter. Spoils `gate`."""
    activate(gate, up, None)
    out.copy_(gate.clamp_(-LARGEST_HALF, LARGEST_HALF))

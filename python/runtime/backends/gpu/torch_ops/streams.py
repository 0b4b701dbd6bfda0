"""The ops that only a few families have, in plain torch. All can be recorded."""

import torch
from torch import Tensor

from runtime.graph import ops


def evaluate(op: ops.Op, xs: list[Tensor], weights: list[Tensor], out: Tensor) -> None:
    """The lists follow the op's fields."""
    match op:
        case ops.StreamScores():
            streams = torch.stack(xs, 1).float()
            sizes = (streams.square().mean(2) + op.eps).rsqrt()
            out.copy_(((streams * weights[0]).sum(2) * sizes).softmax(1))
        case ops.MatchGate():
            runs = (-1, op.value.width)
            match = torch.unflatten(xs[0].float() * xs[1], 1, runs).sum(2, keepdim=True)
            root = (match.abs() * op.value.width**-0.5).clamp(min=1e-6).sqrt()
            torch.mul(
                (root * match.sign()).sigmoid(), xs[2][:, None], out=torch.unflatten(out, 1, runs)
            )


def mix_streams(op: ops.WriteStreams | ops.ReadStreams, xs: list[Tensor], out: Tensor) -> None:
    """The list follows the op's fields."""
    match op:
        case ops.WriteStreams(count=n):
            streams, result = (torch.unflatten(x, 1, (n, -1)) for x in (xs[0], out))
            by, branch = torch.unflatten(xs[2], 1, (-1, n))[..., None], xs[1][:, None]
            if by.shape[1] == 1:
                torch.addcmul(streams.float(), by[:, 0], branch, out=result)
                return
            torch.mul(by[:, 0], branch, out=result)
            for i in range(n):
                result.addcmul_(by[:, 1 + i], streams[:, i, None])
        case ops.ReadStreams(count=n):
            joined = xs[0] if len(op.parts) == 1 else torch.cat(xs[:-1], 1)
            by = xs[-1] if op.by.width == n else xs[-1].sigmoid()
            streams, by = (torch.unflatten(x.float(), 1, (n, -1)) for x in (joined, by))
            out.copy_((streams * by).sum(1))

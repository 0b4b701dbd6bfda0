"""A hyper-connection's weights, whose Sinkhorn iterations would be a hundred launches in torch."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import power_of_two
from runtime.graph import ops

_PIECE = constexpr(2048)


@triton.jit
def _logits(
    streams: tensor,
    streams_stride: tensor,
    projection: tensor,
    scale: tensor,
    bias: tensor,
    out: tensor,
    out_stride: tensor,
    eps: tensor,
    WIDTH: constexpr,
    N: constexpr,
) -> None:
    index, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    products, squares = tl.zeros((_PIECE,), tl.float32), tl.zeros((_PIECE,), tl.float32)
    for first in range(0, WIDTH, _PIECE):
        column = first + tl.arange(0, _PIECE)
        x = tl.load(streams + row * streams_stride + column, column < WIDTH, 0.0).to(tl.float32)
        products += x * tl.load(projection + index * WIDTH + column, column < WIDTH, 0.0)
        squares += x * x
    product = tl.sum(products) * tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    logit = product * tl.load(scale + tl.minimum(index // N, 2)) + tl.load(bias + index)
    share = 1 / (1 + tl.exp(-logit))
    tl.store(out + row * out_stride + index, tl.where(index < 2 * N, share, logit))


@triton.jit
def _weights(
    out: tensor,
    out_stride: tensor,
    eps: tensor,
    N: constexpr,
    SIZE: constexpr,
    ITERATIONS: constexpr,
) -> None:
    out += tl.program_id(0).to(tl.int64) * out_stride
    i = tl.arange(0, SIZE)
    to_read = tl.load(out + i, i < N)
    tl.debug_barrier()  # several threads hold each value, and all read before one writes
    tl.store(out + i, to_read + eps, i < N)
    if ITERATIONS > 0:
        places, inside = (
            out + 2 * N + i[:, None] * N + i[None, :],
            (i[:, None] < N) & (i[None, :] < N),
        )
        to_write, logits = tl.load(out + N + i, i < N), tl.load(places, inside, -1e30)
        tl.debug_barrier()
        powers = tl.exp(logits - tl.max(logits, 1)[:, None])
        matrix = tl.where(inside, powers / tl.sum(powers, 1)[:, None] + eps, 0.0)
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 0)[None, :] + eps), 0.0)
        for _ in range(ITERATIONS - 1):
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 1)[:, None] + eps), 0.0)
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 0)[None, :] + eps), 0.0)
        tl.store(out + N + i, 2 * to_write, i < N)
        tl.store(places, matrix, inside)


def hyper_weights(
    op: ops.HyperWeights, streams: Tensor, weights: list[Tensor], out: Tensor
) -> None:
    n, iterations = op.count, op.iterations * (op.width > op.count)
    _logits[op.width, len(out)](
        *(streams, streams.stride(0), *weights, out, out.stride(0)),
        *(op.norm_eps, streams.shape[1], n),
        num_warps=8,
    )
    _weights[(len(out),)](out, out.stride(0), op.eps, n, power_of_two(n), iterations, num_warps=1)

"""Chooses the form of latent attention for each sequence of a step.

A few queries absorb the up-projections, and attend to the latents themselves. Many repay expanding
the latents into each head's keys and values, which cuts the work for a query and a key to a third.
"""

from itertools import groupby

import torch
from torch import Tensor

from runtime.backends.gpu.dispatch.kernel_set import KernelSet
from runtime.backends.gpu.dispatch.products import Products
from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.memory import Arena, Cache, Packed
from runtime.backends.gpu.sizes import ALIGNMENT, unpacked_bytes

_MIN_EXPANDED_ROWS = 512
_MIN_EXPANDED_HEADS = 4  # at once; fewer would leave most of the chip idle


def attend_latent(
    kernels: KernelSet,
    products: Products,
    step: Inputs,
    plain: Tensor,
    rotated: Tensor | None,
    stacks: list[Packed],
    cache: Cache,
    scale: float,
    scratch: Tensor,
    absorbed: Tensor,
    out: Tensor,
) -> None:
    """`stacks` are query to latent and latent to value. Rows are `[rows, heads, width]`."""
    heads, widths = plain.shape[1], (plain.shape[2] + cache.widths[1], out.shape[2])
    weight_bytes = [unpacked_bytes(stack.rows, stack.columns) for stack in stacks]

    def heads_at_once(sequence: int) -> int:
        """Or 0, if it is to be absorbed."""
        rows, length = step.spans[sequence]
        each = sum(weight_bytes) + 2 * length * sum(widths)
        most = min(heads, (len(scratch) - 4 * ALIGNMENT) // each)
        if rows.stop - rows.start < _MIN_EXPANDED_ROWS or most < min(heads, _MIN_EXPANDED_HEADS):
            return 0
        return -(-heads // -(-heads // most))

    def absorb(part: Inputs, rows: slice) -> None:
        queries, second = absorbed[rows], None if rotated is None else rotated[rows]
        products.linear(plain[rows], stacks[0], None, queries)
        kernels.attend(part, queries, second, cache, scale, scratch, queries)
        products.linear(queries, stacks[1], None, out[rows])

    def expand(sequence: int, group: slice) -> None:
        (rows, length), room = step.spans[sequence], Arena(scratch)
        parts = [stack.holding(stack.data[group]) for stack in stacks]
        count, latent = len(parts[0].data), cache.widths[0]
        to_latent, to_value = (
            kernels.unpack(part, room.take(count * size))
            for part, size in zip(parts, weight_bytes, strict=True)
        )
        keys, values = (room.take(count, length, width, dtype=torch.float16) for width in widths)
        pages = step.pages[sequence]
        kernels.expand_latents(cache, pages, to_latent[:, : plain.shape[2], :latent].mT, keys)
        kernels.expand_latents(cache, pages, to_value[:, :latent, : widths[1]], values)
        second = None if rotated is None else rotated[rows, group]
        kernels.attend_expanded(plain[rows, group], second, keys, values, scale, out[rows, group])

    if not any(sizes := list(map(heads_at_once, range(len(step.spans))))):
        absorb(step, slice(None))
        return
    for size, run in groupby(range(len(sizes)), sizes.__getitem__):
        sequences = list(run)
        if not size:
            absorb(*step.of_sequences(sequences[0], sequences[-1] + 1))
            continue
        for sequence in sequences:
            for first in range(0, heads, size):
                expand(sequence, slice(first, first + size))

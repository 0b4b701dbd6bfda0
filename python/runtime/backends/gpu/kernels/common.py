"""What several kernels share."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from runtime.backends.gpu.spec import LARGEST_HALF, Store

_ADD, _GATE = constexpr(int(Store.ADD)), constexpr(int(Store.GATE))
_LARGEST_HALF = constexpr(LARGEST_HALF)


class Chip(NamedTuple):
    processors: int
    has_large_tiles: bool  # the shared memory of a data-centre card


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter
        return Chip(4, False)
    facts: Any = torch.cuda.get_device_properties(device)
    return Chip(facts.multi_processor_count, facts.shared_memory_per_block_optin > 200 << 10)


# Triton's own versions of these two are slow to call from Python.
def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit
def write(target: tensor, values: tensor, mask: tensor) -> None:
    if target.dtype.element_ty == tl.float16:
        values = tl.minimum(tl.maximum(values, -_LARGEST_HALF), _LARGEST_HALF)
    tl.store(target, values, mask)


@triton.jit
def write_product(target: tensor, values: tensor, mask: tensor, STORE: constexpr) -> None:
    if STORE == _ADD:
        values += tl.load(target, mask).to(tl.float32)
    elif STORE == _GATE:
        gate = tl.load(target, mask).to(tl.float32)
        values *= gate / (1 + tl.exp(-gate))
    write(target, values, mask)

"""Reads a step's runs, and keeps the inputs that the next step needs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime import _native
from runtime.backends.gpu.inputs import Inputs, Run
from runtime.backends.gpu.kernels.common import ceil_div, follow, starts_early

MAX_DRAFTED = constexpr(_native.MAX_DRAFTED)
_FIELDS = constexpr(len(Run._fields))
_BLOCK = constexpr(128)


@triton.jit
def run_of(runs: tensor, owner: tensor) -> tuple[tensor, ...]:
    """The fields of a `Run`."""
    runs += owner * _FIELDS
    source, target = tl.load(runs).to(tl.int64), tl.load(runs + 1).to(tl.int64)
    first, guesses, stop = tl.load(runs + 3), tl.load(runs + 4), tl.load(runs + 5)
    return source, target, tl.load(runs + 2), first, guesses, stop


@triton.jit
def _keep(
    inputs: tl.tuple,
    strides: tl.tuple,
    offsets: tensor,
    runs: tensor,
    histories: tensor,
    STARTS: constexpr,
    REMEMBERED: constexpr,
) -> None:
    follow()
    owner, channel = tl.program_id(1), tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    source, target, right, first, guesses, stop = run_of(runs, owner)
    WIDTH: constexpr = STARTS[len(STARTS) - 1]
    SLOT: constexpr = (REMEMBERED + MAX_DRAFTED) * WIDTH
    if tl.load(offsets + owner) == first:
        # The two slots may be one, but no row moves to a later place.
        for row in range(guesses - REMEMBERED, stop):
            old = histories + source * SLOT + (REMEMBERED + right + row - first) * WIDTH
            x = tl.load(old + channel, (channel < WIDTH) & (row < first) & (right >= 0), 0.0)
            for part in tl.static_range(len(STARTS) - 1):
                own = (channel >= STARTS[part]) & (channel < STARTS[part + 1]) & (row >= first)
                new = inputs[part] + tl.cast(row, tl.int64) * strides[part] - STARTS[part]
                x += tl.load(new + channel, own, 0.0).to(tl.float32)
            kept = histories + target * SLOT + (REMEMBERED + row - guesses) * WIDTH
            tl.store(kept + channel, x, channel < WIDTH)


def keep_inputs(step: Inputs, inputs: list[Tensor], histories: Tensor) -> None:
    """Side by side: those of each run's last known tokens, and of its guesses."""
    starts = tuple(sum(x.shape[1] for x in inputs[:n]) for n in range(len(inputs) + 1))
    _keep[ceil_div(starts[-1], _BLOCK.value), len(step.past)](
        *(tuple(inputs), tuple(x.stride(0) for x in inputs), step.offsets, step.runs, histories),
        *(starts, histories.shape[1] - MAX_DRAFTED.value),
        num_stages=1,
        launch_pdl=starts_early(inputs[0]),
    )

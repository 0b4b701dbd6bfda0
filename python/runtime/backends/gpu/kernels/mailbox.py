"""The GPU's side of the expert queue. Both kernels reach host memory directly, so the hand-off
needs no call on the host, and does not queue behind the copies of streamed experts.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import ceil_div, power_of_two
from runtime.backends.gpu.memory import Mailbox
from runtime.backends.gpu.spec import FEW_ROWS

_ON_A_GPU = constexpr(not triton.knobs.runtime.interpret)
_COLUMNS = constexpr(1024)


@triton.jit
def _fence() -> None:
    """Orders this thread's accesses as the CPU sees them."""
    if _ON_A_GPU:
        tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, False, 1)


@triton.jit(do_not_specialize=["on_device", "ticket"])
def _post(
    x: tensor,
    x_stride: tensor,
    routes: tensor,
    routes_stride: tensor,
    ranks: tensor,
    ranks_stride: tensor,
    on_device: tensor,
    posted: tensor,
    sent_inputs: tensor,
    sent_routes: tensor,
    ticket: tensor,
    WIDTH: constexpr,
    SIZE: constexpr,
    USED: constexpr,
    ROUTE_SIZE: constexpr,
) -> None:
    row, column, entry = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, ROUTE_SIZE)
    values = tl.load(x + row * x_stride + column, column < WIDTH).to(tl.float32)
    route = tl.load(routes + row * routes_stride + entry, entry < 2 * USED)
    taken = tl.load(ranks + row * ranks_stride + entry % USED) < on_device
    route = tl.where(taken, tl.where(entry < USED, -1.0, 0.0), route)
    tl.store(sent_inputs + row * WIDTH + column, values, column < WIDTH)
    tl.store(sent_routes + row * 2 * USED + entry, route, entry < 2 * USED)
    tl.debug_barrier()
    _fence()
    tl.store(posted + row, ticket)


def post(
    x: Tensor, routes: Tensor, ranks: Tensor, on_device: int, mailbox: Mailbox, ticket: int
) -> None:
    (rows, width), used = x.shape, ranks.shape[1]
    _post[(rows,)](
        *(x, x.stride(0), routes, routes.stride(0), ranks, ranks.stride(0), on_device),
        *(mailbox.posted, mailbox.inputs, mailbox.routes, ticket),
        *(width, power_of_two(width), used, power_of_two(2 * used)),
    )


@triton.jit(do_not_specialize=["on_device", "ticket"])
def _collect(
    products: tensor,
    products_stride: tensor,
    routes: tensor,
    routes_stride: tensor,
    ranks: tensor,
    ranks_stride: tensor,
    on_device: tensor,
    answered: tensor,
    results: tensor,
    ticket: tensor,
    out: tensor,
    out_stride: tensor,
    WIDTH: constexpr,
    USED: constexpr,
) -> None:
    row, column = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS),
    )
    inside = column < WIDTH
    total = tl.zeros((_COLUMNS,), tl.float32)
    for choice in tl.static_range(USED):
        mine = tl.load(ranks + row * ranks_stride + choice) < on_device
        product = tl.load(
            products + row * products_stride + choice * WIDTH + column, inside & mine, 0.0
        )
        total += product * tl.load(routes + row * routes_stride + USED + choice)
    if results is not None:
        if answered is not None:
            while tl.load(answered, volatile=True) < ticket:
                pass
            _fence()
        total += tl.load(results + row * WIDTH + column, inside, volatile=True)
    tl.store(out + row * out_stride + column, total, inside)


def collect(
    products: Tensor,
    routes: Tensor,
    ranks: Tensor,
    on_device: int,
    mailbox: Mailbox | None,
    ticket: int,
    out: Tensor,
) -> None:
    rows, used, width = products.shape
    # Only a recorded step, which has few rows, gets here before the CPU has answered.
    answered = mailbox.answered if mailbox and rows <= FEW_ROWS else None
    _collect[rows, ceil_div(width, _COLUMNS.value)](
        *(products, products.stride(0), routes, routes.stride(0), ranks, ranks.stride(0)),
        *(on_device, answered, mailbox and mailbox.results, ticket),
        *(out, out.stride(0), width, used),
    )

"""The GPU's side of the expert queue. These kernels reach host memory directly, so the hand-off
needs no call on the host, and does not queue behind the copies of streamed experts.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from runtime.backends.gpu.kernels.common import (
    ON_A_GPU,
    ceil_div,
    follow,
    power_of_two,
    starts_early,
)
from runtime.backends.gpu.kernels.rows import sum_terms, write_normed
from runtime.backends.gpu.memory import Fetch, Mailbox, NormedSum
from runtime.backends.gpu.spec import FEW_ROWS

_COLUMNS = 1024
_FETCHERS = 32  # programs for a matrix
_FETCHED_BYTES = constexpr(8192)  # that each reads at once
# Enough to fill the link, and few enough to leave the chip to the step that runs beside them.
_GATHERERS, _GATHERED_BYTES = 16, constexpr(16384)


@triton.jit
def _fence() -> None:
    """Orders this thread's accesses as the CPU sees them."""
    if ON_A_GPU:
        tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _acquire(flag: tensor) -> tensor:
    """A load that later ones cannot pass. A fence after it would be another trip over the link."""
    if ON_A_GPU:
        load: constexpr = "ld.acquire.sys.global.b32 $0, [$1];"
        return tl.inline_asm_elementwise(load, "=r,l", [flag], tl.int32, False, 1)
    return tl.load(flag, volatile=True)


@triton.jit(do_not_specialize=["on_device", "fetched", "ticket"])
def _post(
    x: tensor,
    x_stride: tensor,
    routes: tensor,
    routes_stride: tensor,
    indices: tensor,
    indices_stride: tensor,
    on_device: tensor,
    fetched: tensor,
    places: tensor,
    posted: tensor,
    sent_inputs: tensor,
    sent_routes: tensor,
    ticket: tensor,
    WIDTH: constexpr,
    SIZE: constexpr,
    TOP_K: constexpr,
    ROUTE_SIZE: constexpr,
) -> None:
    follow()
    row, column, entry = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, ROUTE_SIZE)
    values = tl.load(x + row * x_stride + column, column < WIDTH).to(tl.float32)
    route = tl.load(routes + row * routes_stride + entry, entry < 2 * TOP_K)
    index = tl.load(indices + row * indices_stride + entry % TOP_K)
    taken = index < on_device
    if places is not None:
        is_absent = ~taken & (entry < TOP_K)
        place = tl.sum(
            (is_absent[None, :] & (entry[None, :] > entry[:, None] % TOP_K)).to(tl.int32), 1
        )
        count = (tl.sum(is_absent.to(tl.int32)) + 1) * (2 * fetched + 1) // (2 * TOP_K + 2)
        goes = ~taken & (place < count)
        tl.store(places + entry, tl.where(goes, place, -1), entry < TOP_K)
        taken |= goes
    route = tl.where(taken, tl.where(entry < TOP_K, -1.0, 0.0), route)
    tl.store(sent_inputs + row * WIDTH + column, values, column < WIDTH)
    tl.store(sent_routes + row * 2 * TOP_K + entry, route, entry < 2 * TOP_K)
    tl.debug_barrier()
    _fence()
    tl.store(posted + row, ticket)
    if places is not None:
        tl.store(indices + entry, -1, goes & (entry < TOP_K))


def post(
    x: Tensor,
    routes: Tensor,
    indices: Tensor,
    on_device: int,
    mailbox: Mailbox,
    ticket: int,
    fetch: Fetch | None = None,
) -> None:
    (rows, width), top_k = x.shape, indices.shape[1]
    _post[(rows,)](
        *(x, x.stride(0), routes, routes.stride(0), indices, indices.stride(0), on_device),
        *(fetch or (0, None)),
        *(mailbox.posted, mailbox.inputs, mailbox.routes, ticket),
        *(width, power_of_two(width), top_k, power_of_two(2 * top_k)),
        launch_pdl=starts_early(x),
    )


@triton.jit(do_not_specialize=["on_device"])
def _post_guesses(
    routes: tensor,
    indices: tensor,
    on_device: tensor,
    words: tensor,
    TOP_K: constexpr,
    SIZE: constexpr,
) -> None:
    follow()
    entry = tl.arange(0, SIZE)
    is_absent = tl.load(indices + entry, entry < TOP_K, -1) >= on_device
    word = tl.load(routes + entry, entry < TOP_K, 0.0).to(tl.int32) + 1
    place = tl.cumsum(is_absent.to(tl.int32)) - 1
    goes = is_absent[None, :] & (place[None, :] == entry[:, None])
    tl.store(words + entry, tl.max(tl.where(goes, word[None, :], -1), 1))


def post_guesses(routes: Tensor, indices: Tensor, on_device: int, words: Tensor) -> None:
    _post_guesses[(1,)](
        *(routes, indices, on_device, words, indices.shape[1], len(words)),
        num_warps=1,
        launch_pdl=starts_early(indices),
    )


@triton.jit
def _fetch_experts(
    sources: tl.tuple, targets: tl.tuple, sizes: tl.tuple, routes: tensor, places: tensor
) -> None:
    follow()
    place = tl.load(places + tl.program_id(2)).to(tl.int64)
    expert = tl.load(routes + tl.program_id(2)).to(tl.int64)
    for part in tl.static_range(len(sources)):
        if (place >= 0) & (tl.program_id(1) == part):
            size, step = sizes[part], tl.num_programs(0) * _FETCHED_BYTES
            for first in range(tl.program_id(0) * _FETCHED_BYTES, size, step):
                at = first + tl.arange(0, _FETCHED_BYTES)
                piece = tl.load(sources[part] + expert * size + at, at < size)
                tl.store(targets[part] + place * size + at, piece, at < size)


def fetch_experts(
    sources: list[Tensor], routes: Tensor, places: Tensor, targets: list[Tensor]
) -> None:
    sizes = tuple(source.shape[1] for source in sources)
    _fetch_experts[_FETCHERS, len(sources), places.shape[1]](
        tuple(sources), tuple(targets), sizes, routes, places, launch_pdl=starts_early(places)
    )


@triton.jit(do_not_specialize=["experts", "count"])
def _gather_experts(
    sources: tl.tuple, targets: tl.tuple, sizes: tl.tuple, experts: tensor, count: tensor
) -> None:
    for part in tl.static_range(len(sources)):
        size = sizes[part]
        pieces = tl.cdiv(size, _GATHERED_BYTES)
        for piece in range(tl.program_id(0), count * pieces, tl.num_programs(0)):
            place = (piece // pieces).to(tl.int64)
            expert = tl.load(experts + place).to(tl.int64)
            at = piece % pieces * _GATHERED_BYTES + tl.arange(0, _GATHERED_BYTES)
            values = tl.load(sources[part] + expert * size + at, at < size)
            tl.store(targets[part] + place * size + at, values, at < size)


def gather_experts(sources: list[Tensor], experts: Tensor, targets: list[Tensor]) -> None:
    sizes = tuple(source.shape[1] for source in sources)
    _gather_experts[(_GATHERERS,)](
        tuple(sources), tuple(targets), sizes, experts, len(experts), num_warps=8
    )


@triton.jit(do_not_specialize=["ticket"])
def _await(answered: tensor, ticket: tensor) -> None:
    while _acquire(answered) < ticket:
        pass


@triton.jit(do_not_specialize=["on_device", "ticket"])
def _collect(
    products: tensor,
    products_stride: tensor,
    routes: tensor,
    routes_stride: tensor,
    indices: tensor,
    indices_stride: tensor,
    on_device: tensor,
    answered: tensor,
    results: tensor,
    ticket: tensor,
    out: tensor,
    out_stride: tensor,
    terms: tl.tuple,
    strides: tl.tuple,
    factors: tl.tuple,
    factor: tensor,
    total: tensor,
    norm: tensor,
    eps: tensor,
    normed: tensor,
    normed_stride: tensor,
    WIDTH: constexpr,
    TOP_K: constexpr,
    COLUMNS: constexpr,
) -> None:
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    x = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        mine = tl.load(indices + row * indices_stride + choice) < on_device
        weight = tl.load(routes + row * routes_stride + TOP_K + choice)
        # Masking by `mine` would make each load wait for another.
        product = tl.load(products + row * products_stride + choice * WIDTH + column, inside, 0.0)
        x += tl.where(mine, product * weight, 0.0)
    if norm is not None:
        others = sum_terms(terms, strides, factors, row, column, inside)
        gains = tl.load(norm + column, inside)
    if results is not None:
        if answered is not None:
            _await(answered, ticket)
        x += tl.load(results + row * WIDTH + column, inside, 0.0, volatile=True)
    tl.store(out + row * out_stride + column, x, inside)
    if norm is not None:
        at = row * normed_stride + column
        write_normed(others + x * factor, gains, eps, WIDTH, total, normed, at, inside)


def collect(
    products: Tensor,
    routes: Tensor,
    indices: Tensor,
    on_device: int,
    mailbox: Mailbox | None,
    ticket: int,
    out: Tensor,
    then: NormedSum | None = None,
) -> None:
    rows, top_k, width = products.shape
    answered = mailbox.answered if mailbox else None
    if answered is not None and rows > FEW_ROWS:  # so many programs polling would choke the link
        _await[(1,)](answered, ticket, num_warps=1)
        answered = None
    fused: tuple[object, ...] = (None,) * 9
    columns = power_of_two(width) if then else _COLUMNS
    if then:
        terms, factors, factor, total, norm, eps, normed = then
        strides = tuple(term.stride(0) for term in terms)
        fused = (tuple(terms), strides, factors, factor, total, norm, eps, normed, normed.stride(0))
    _collect[rows, ceil_div(width, columns)](
        *(products, products.stride(0), routes, routes.stride(0), indices, indices.stride(0)),
        *(on_device, answered, mailbox and mailbox.results, ticket),
        *(out, out.stride(0), *fused, width, top_k, columns),
        num_warps=16 if columns > _COLUMNS else 4,
        launch_pdl=starts_early(out),
    )

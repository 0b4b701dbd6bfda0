"""The kernels in plain torch: what `hybrid-cpu` runs, and what the Triton kernels must match.

Every function writes into tensors that it is given, and a half saturates in place of overflowing.
"""

import time

import torch
from torch import Tensor

from runtime import _native
from runtime.backends.common.formats import FORMATS, codebook_of
from runtime.backends.common.hardware import select_kernels
from runtime.backends.common.slices import BLOCK
from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.memory import Cache, Fetch, Lists, Mailbox, NormedSum, Packed, Partials
from runtime.backends.gpu.spec import LARGEST_HALF, HeadPart, Store
from runtime.backends.gpu.torch_ops.caches import cached_parts, turned
from runtime.backends.gpu.torch_ops.caches import compress as compress
from runtime.backends.gpu.torch_ops.caches import rotate as rotate
from runtime.backends.gpu.torch_ops.caches import write_cache as write_cache
from runtime.backends.gpu.torch_ops.gates import activate as activate
from runtime.backends.gpu.torch_ops.gates import expert_scores, write_routes
from runtime.backends.gpu.torch_ops.recurrent import convolve as convolve
from runtime.backends.gpu.torch_ops.recurrent import delta_net as delta_net
from runtime.backends.gpu.torch_ops.recurrent import state_space as state_space
from runtime.backends.gpu.torch_ops.sparse import attend_listed as attend_listed
from runtime.backends.gpu.torch_ops.sparse import choose as choose
from runtime.backends.gpu.torch_ops.sparse import index_scores as index_scores
from runtime.backends.gpu.torch_ops.streams import mix_streams as mix_streams
from runtime.graph import ops


def _write(out: Tensor, values: Tensor) -> None:
    is_half = out.dtype is torch.float16
    out.copy_(values.clamp(-LARGEST_HALF, LARGEST_HALF) if is_half else values)


def _floats(weight: Packed) -> Tensor:
    """`[matrices, rows, columns]`"""
    layout = (FORMATS[weight.type], weight.columns, weight.skipped, codebook_of(weight.type))
    packed = weight.data.cpu().contiguous().numpy()
    rows = torch.from_numpy(_native.unpack(select_kernels(), *layout, packed))
    stack = rows.view(len(packed), -1, rows.shape[1])[:, : weight.rows, : weight.columns]
    return stack.to(weight.data.device)


def _normalized(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x
    pieces = torch.unflatten(x, -1, (-1, weight.shape[-1]))
    return (pieces * (pieces.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).flatten(-2)


def embed(table: Packed, step: Inputs, out: Tensor) -> None:
    out.copy_(_floats(table)[0, step.tokens])


def combine(
    terms: list[Tensor],
    factors: tuple[float, ...],
    picks: Inputs | None,
    total: Tensor | None,
    norm: Tensor | None,
    eps: float,
    out: Tensor,
) -> None:
    """Adds the terms, into `total` too, and normalises. With `picks`, only its output rows."""
    x = torch.stack([t.float() * factor for t, factor in zip(terms, factors, strict=True)]).sum(0)
    x = x[picks.outputs] if picks else x
    if total is not None:
        total.copy_(x)
    _write(out, _normalized(x, norm, eps))


def hyper_weights(
    op: ops.HyperWeights, streams: Tensor, weights: list[Tensor], out: Tensor
) -> None:
    """The list follows the op's fields."""
    (projection, scales, bias), x, n = weights, streams.float(), op.count
    products = x @ projection.T * (x.square().mean(1, keepdim=True) + op.norm_eps).rsqrt()
    logits = products * scales.repeat_interleave(torch.tensor(op.runs, device=x.device)) + bias
    out[:, :n] = logits[:, :n].sigmoid() + op.eps
    if op.width > n:
        matrix = logits[:, 2 * n :].reshape(-1, n, n).softmax(2) + op.eps
        for axis in ((1, 2) * op.iterations)[:-1]:
            matrix /= matrix.sum(axis, keepdim=True) + op.eps
        out[:, n:] = torch.cat([2 * logits[:, n : 2 * n].sigmoid(), matrix.flatten(1)], 1)


def _multiply(
    x: Tensor,
    stack: Tensor,
    gates: Tensor | None,
    picks: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    store: Store,
) -> None:
    if picks is None:
        picks = torch.arange(len(stack), device=x.device).expand(len(x), -1)
    for index, matrix in enumerate(stack):
        where = picks == index
        values = x[where].float() @ matrix.float().T
        if gates is not None:
            values *= torch.nn.functional.silu(x[where].float() @ gates[index].float().T)
        values += 0 if bias is None else bias
        held = out[where]
        if store is Store.ADD:
            values += held
        elif store is Store.GATE:
            values *= torch.nn.functional.silu(held.float())
        _write(held, values)
        out[where] = held


def gemv(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    store: Store,
    bias: Tensor | None = None,
    picks: Tensor | None = None,
    gate: Packed | None = None,
) -> None:
    """`x[row, i]` by matrix `i`, or by matrix `picks[row, i]` if the stack has it.

    `gate` is a stack of the same type and shape, whose product's SiLU scales this one.
    """
    _multiply(x, _floats(weight), _floats(gate) if gate else None, picks, bias, out, store)


def _picks_of(lists: Lists | None, x: Tensor) -> Tensor | None:
    if not lists:
        return None
    picks = torch.full(x.shape[:2], -1, device=x.device)
    for matrix in range(lists.choices.shape[1]):
        picks.view(-1)[lists.choices[: int(lists.lengths[matrix]), matrix]] = matrix
    return picks


def packed_gemm(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    store: Store,
    bias: Tensor | None = None,
    lists: Lists | None = None,
    gate: Packed | None = None,
    partials: Partials | None = None,
) -> None:
    """As `gemv`, but in halves, and with `lists` each matrix by the choices in its list."""
    gates = _floats(gate).half() if gate else None
    _multiply(x.half(), _floats(weight).half(), gates, _picks_of(lists, x), bias, out, store)


def unpack(weight: Packed, scratch: Tensor) -> Tensor:
    """`[matrices, columns, rows]` halves, which may be padded."""
    values = _floats(weight).transpose(1, 2)
    return scratch[: 2 * values.numel()].view(torch.float16).view(values.shape).copy_(values)


def gemm(
    x: Tensor,
    unpacked: Tensor,
    out: Tensor,
    store: Store,
    bias: Tensor | None = None,
    lists: Lists | None = None,
) -> None:
    """As `packed_gemm`, by what `unpack` gave."""
    _multiply(x.half(), unpacked.transpose(1, 2), None, _picks_of(lists, x), bias, out, store)


def place_heads(
    step: Inputs,
    query: HeadPart,
    first: HeadPart | None,
    second: HeadPart | None,
    rope: ops.Rope | None,
    frequencies: Tensor | None,
    out: Tensor,
    cache: Cache,
) -> None:
    """Normalises and turns each part. The query goes to `out`, and any others to the cache."""

    def ready(part: HeadPart) -> Tensor:
        x = _normalized(part.source.float(), part.norm, part.eps)
        if not (part.turned and rope and frequencies is not None):
            return x
        return turned(x, rope, step.positions[:, None, None] * frequencies)

    _write(out, ready(query))
    if first and second:
        write_cache(step, [ready(first), ready(second)], cache)


def _cached(cache: Cache, pages: Tensor, length: int) -> Tensor:
    """A sequence's `[tokens, heads, width]` floats."""
    positions, page = torch.arange(length, device=pages.device), _native.PAGE_TOKENS
    slots = pages[positions // page] * page + positions % page
    cached = cache.values[slots].float()
    if cache.scales is not None:
        cached *= cache.scales[slots].repeat_interleave(BLOCK, 2)
    return cached


def attend(
    step: Inputs,
    query: Tensor,
    second_query: Tensor | None,
    cache: Cache,
    scale: float,
    scratch: Tensor,
    out: Tensor,
    window: int = 0,
    sinks: Tensor | None = None,
) -> None:
    """With `second_query`, or with no second part, all parts are keys and the first the value.

    `out` may be `query`.
    """
    offsets = step.offsets.tolist()
    for sequence, past in enumerate(step.past.tolist()):
        rows = slice(offsets[sequence], offsets[sequence + 1])
        positions = torch.arange(past + rows.stop - rows.start, device=query.device)
        cached = _cached(cache, step.pages[sequence], len(positions))
        if window:  # the pages behind it may now be anyone's, or never have been written
            cached[: max(0, past - window + 1)] = 0
        cached = cached.repeat_interleave(query.shape[1] // cached.shape[1], 1)
        first, second = cached_parts(cache, cached)
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), first)
        if second_query is not None:
            scores += torch.einsum("qhd,khd->hqk", second_query[rows].float(), second)
        ages = positions[past:, None] - positions
        scores = (scores * scale).masked_fill(
            (ages < 0) | (ages >= (window or len(positions))), -torch.inf
        )
        weights = scores.softmax(2)
        if sinks is not None:
            weights *= (scores.logsumexp(2, keepdim=True) - sinks[:, None, None]).sigmoid()
        values = second if second_query is None and cache.widths[1] else first
        out[rows] = torch.einsum("hqk,khd->qhd", weights, values)


def expand_latents(cache: Cache, pages: Tensor, weights: Tensor, out: Tensor) -> None:
    """A sequence's latents by `[heads, latent, width]` halves, into `[heads, tokens, width]`.

    Any further columns of `out` take the cache's second part.
    """
    latents, second = cached_parts(cache, _cached(cache, pages, out.shape[1])[:, 0])
    _write(out[:, :, : weights.shape[2]], latents @ weights.float())
    if out.shape[2] > weights.shape[2]:
        out[:, :, weights.shape[2] :] = second


def attend_expanded(
    query: Tensor,
    second_query: Tensor | None,
    keys: Tensor,
    values: Tensor,
    scale: float,
    out: Tensor,
) -> None:
    """A sequence's last rows attend to what `expand_latents` gave."""
    whole = query if second_query is None else torch.cat([query, second_query], 2)
    scores = whole.float().transpose(0, 1) @ keys.float().mT * scale
    is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(keys.shape[1] - len(query) + 1)
    weights = scores.masked_fill(is_later, -torch.inf).softmax(2)
    out.copy_((weights @ values.float()).transpose(0, 1))


def route(
    logits: Tensor,
    rule: ops.Route,
    bias: Tensor | None,
    residency_of: Tensor,
    picks: Tensor,
    live: Tensor,
    routes: Tensor,
    indices: Tensor,
) -> None:
    """Writes experts and then weights, and their residency indices. `picks` counts live rows.

    The choices of other rows are `NOWHERE`.
    """
    scores = expert_scores(logits, rule)
    merit = torch.unflatten(scores if bias is None else scores + bias, 1, (rule.groups, -1))
    groups = merit.topk(min(rule.group_rank, merit.shape[2])).values.sum(2)
    dropped = torch.ones_like(groups, dtype=torch.bool)
    dropped.scatter_(1, groups.topk(rule.groups_used).indices, False)
    chosen = merit.masked_fill(dropped[:, :, None], -torch.inf).flatten(1).topk(rule.top_k).indices
    write_routes(scores, chosen, rule, residency_of, picks, live, routes, indices)


def list_choices(indices: Tensor, lists: Tensor, lengths: Tensor) -> None:
    """Column `i` of `lists` takes `row * top_k + choice` for each choice of index `i`."""
    for index in range(lists.shape[1]):
        (choices,) = (indices.flatten() == index).nonzero(as_tuple=True)
        lists[: len(choices), index], lengths[index] = choices, len(choices)


def post(
    x: Tensor,
    routes: Tensor,
    indices: Tensor,
    on_device: int,
    mailbox: Mailbox,
    ticket: int,
    fetch: Fetch | None = None,
) -> None:
    """Sends the rows to the CPU, with expert -1 for the choices that the device has.

    With `fetch`, the device takes some of a single row's absent choices too. Their index turns -1.
    """
    experts, weights = routes.chunk(2, 1)
    if fetch:
        (absent,) = (indices[0] >= on_device).nonzero(as_tuple=True)
        count = (len(absent) + 1) * (2 * fetch.share + 1) // (2 * indices.shape[1] + 2)
        going = absent.flip(0)[:count]
        fetch.places.fill_(-1)[0, going] = torch.arange(len(going)).to(fetch.places)
        indices[0, going] = -1
    taken = indices < on_device
    left = torch.cat([experts.masked_fill(taken, -1), weights.masked_fill(taken, 0)], 1)
    mailbox.inputs[: x.numel()] = x.flatten()
    mailbox.routes[: left.numel()] = left.flatten()
    mailbox.posted[: len(x)] = ticket


def post_guesses(routes: Tensor, indices: Tensor, on_device: int, words: Tensor) -> None:
    """Sends the absent among a row's first choices, as cpp/program/expert_guesses.h has them."""
    (absent,) = (indices[0, : len(words)] >= on_device).nonzero(as_tuple=True)
    sent = routes.new_full(words.shape, -1)
    sent[: len(absent)] = routes[0, absent] + 1
    words.copy_(sent)


def fetch_experts(
    sources: list[Tensor], routes: Tensor, places: Tensor, targets: list[Tensor]
) -> None:
    """Copies a single row's choices to their places, from `[experts, bytes]` in host memory."""
    for expert, place in zip(routes[0].tolist(), places[0].tolist(), strict=False):
        for source, target in zip(sources, targets, strict=True):
            if place >= 0:
                target[place] = source[int(expert)]


def gather_experts(sources: list[Tensor], experts: Tensor, targets: list[Tensor]) -> None:
    """Fills the targets with these experts in turn, from `[experts, bytes]` in host memory."""
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source[experts.cpu()])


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
    """The weighted sum of the device's products, and of the CPU's answer once that has come."""
    weighted = products * routes[:, indices.shape[1] :, None]
    out.copy_(weighted.masked_fill((indices >= on_device)[:, :, None], 0).sum(1))
    if mailbox:
        while mailbox.answered < ticket:
            time.sleep(0)
        out += mailbox.results[: out.numel()].view(out.shape).to(out.device)
    if then:
        terms, factors = [*then.terms, out], (*then.factors, then.factor)
        combine(terms, factors, None, then.total, then.norm, then.eps, then.out)

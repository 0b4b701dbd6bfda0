"""The gated delta net in plain torch: one update for a decoded token, chunkwise for more."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.memory import States
from runtime.backends.gpu.spec import DELTA_ROWS, LARGEST_HALF
from runtime.graph import ops

_CHUNK, _CHUNK_BY_CHANNEL = 64, 32
_LEAST_LOG_DECAY = -60.0  # keeps the sums within a chunk precise


class _Tokens(NamedTuple):
    """Each is `[heads, tokens, width]`; the rate is one wide, and so may the decay be."""

    query: Tensor
    key: Tensor
    value: Tensor
    rate: Tensor
    log_decay: Tensor


def delta_net(
    step: Inputs,
    op: ops.DeltaNet,
    inputs: list[Tensor],
    weights: list[Tensor],
    states: States,
    out: Tensor,
) -> None:
    """The lists follow the op's fields. A step of single tokens can be recorded."""
    net, slots = _Net(op, *weights), step.states.view(-1, 2).long()
    if step.longest == 1:
        out.copy_(net.decode(inputs, states, slots, step.past))
        return
    (single,) = (step.offsets.diff() == 1).nonzero(as_tuple=True)
    if len(single):
        rows = step.offsets[single].long()
        results = net.decode([x[rows] for x in inputs], states, slots[single], step.past[single])
        out[rows] = results.to(out.dtype)

    offsets = step.offsets.tolist()
    sequences = zip(offsets, offsets[1:], step.past.tolist(), slots.tolist(), strict=False)
    for start, stop, past, (source, target) in sequences:
        if stop - start == 1:
            continue
        history, matrix = (s[source] if past else torch.zeros_like(s[source]) for s in states)
        for first in range(start, stop, DELTA_ROWS):
            piece = slice(first, min(stop, first + DELTA_ROWS))
            out[piece], history, matrix = net.prefill([x[piece] for x in inputs], history, matrix)
        states.histories[target], states.matrices[target] = history, matrix


class _Net(NamedTuple):
    op: ops.DeltaNet
    convolution: Tensor
    decay_scale: Tensor
    decay_bias: Tensor
    norm: Tensor

    def decode(self, inputs: list[Tensor], states: States, slots: Tensor, past: Tensor) -> Tensor:
        """A row for each sequence."""
        source, target = slots.unbind(1)
        history = states.histories[source].masked_fill_((past == 0).view(-1, 1, 1), 0)
        span = torch.cat([history, torch.cat(inputs[:3], 1)[:, None]], 1)
        states.histories.index_copy_(0, target, span[:, 1:])
        tokens = self._tokens((span * self.convolution.T).sum(1), *inputs[4:])
        query, key, value, rate, log_decay = (x.transpose(0, 1) for x in tokens)

        matrix = states.matrices[source].masked_fill_((past == 0).view(-1, 1, 1, 1), 0)
        matrix *= log_decay.exp()[..., None]
        change = (value - (matrix * key[..., None]).sum(2)) * rate
        matrix.addcmul_(key[..., None], change[:, :, None])
        states.matrices.index_copy_(0, target, matrix)
        return self._gated((matrix * query[..., None]).sum(2), inputs[3])

    def prefill(
        self, inputs: list[Tensor], history: Tensor, matrix: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One sequence's results, and its history and matrix after them."""
        count = len(inputs[0])
        span = torch.cat([history, torch.cat(inputs[:3], 1)])
        convolved = (span.unfold(0, self.op.taps, 1) * self.convolution).sum(2)
        reads, matrix = _chunkwise(self._tokens(convolved, *inputs[4:]), matrix)
        return self._gated(reads.transpose(0, 1)[:count], inputs[3]), span[count:], matrix

    def _tokens(self, convolved: Tensor, rate: Tensor, decay: Tensor) -> _Tokens:
        op, count, group = self.op, len(convolved), self.op.heads // self.op.key_heads
        keyed, value = functional.silu(convolved).tensor_split([2 * op.key.width], 1)
        keyed = keyed.reshape(count, 2, op.key_heads, op.key_width)
        keyed = keyed * (keyed.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        copies = torch.stack([keyed] * group, 2 if op.tiled else 3).flatten(2, 3)
        logits, scale = (
            (decay + self.decay_bias).view(count, op.heads, -1),
            self.decay_scale[:, None],
        )
        if op.decay_bound:
            log_decay = op.decay_bound * (-scale * logits).sigmoid()
        else:
            log_decay = scale * functional.softplus(logits)
        parts = (
            copies[:, 0] * op.key_width**-0.5,
            copies[:, 1],
            value.reshape(count, op.heads, -1),
            rate.sigmoid()[..., None],
            log_decay.clamp(min=_LEAST_LOG_DECAY),
        )
        return _Tokens(*(part.transpose(0, 1) for part in parts))

    def _gated(self, reads: Tensor, gate: Tensor) -> Tensor:
        normed = reads * (reads.square().mean(2, keepdim=True) + self.op.eps).rsqrt() * self.norm
        opened = functional.silu(gate) if self.op.gate_function == "silu" else gate.sigmoid()
        return (normed.flatten(1) * opened).clamp(-LARGEST_HALF, LARGEST_HALF)


def _chunkwise(tokens: _Tokens, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """What each query reads, padded to whole chunks, and the last matrix.

    A token's change depends linearly on the earlier changes in its chunk and on the matrix that
    the chunk starts from. So one triangular system for each chunk gives all its changes as
    `own - recall @ matrix`, and only the matrix has to pass from chunk to chunk.
    """
    size = _CHUNK if tokens.log_decay.shape[2] == 1 else _CHUNK_BY_CHANNEL
    # A padding token neither decays nor writes.
    padded = (functional.pad(x, (0, 0, 0, -x.shape[1] % size)) for x in tokens)
    query, key, value, rate, log_decay = (x.reshape(len(x), -1, size, x.shape[2]) for x in padded)
    logs = log_decay.cumsum(2)
    since_start, until_end = logs.exp(), (logs[:, :, -1:] - logs).exp()
    recalled, asked = _decayed_products(torch.stack([key, query]), key, logs)
    own, recall = torch.linalg.solve_triangular(
        recalled * rate,
        torch.cat([value, key * since_start], 3) * rate,
        upper=False,
        unitriangular=True,
    ).split([value.shape[3], key.shape[3]], 3)

    starts, changes, written = [], [], (key * until_end).mT
    for chunk in range(key.shape[1]):
        starts.append(matrix)
        changes.append(own[:, chunk] - recall[:, chunk] @ matrix)
        matrix = matrix * since_start[:, chunk, -1:].mT + written[:, chunk] @ changes[-1]
    reads = query * since_start @ torch.stack(starts, 1)
    reads += asked @ torch.stack(changes, 1)
    return reads.flatten(1, 2), matrix


def _decayed_products(readers: Tensor, key: Tensor, logs: Tensor) -> Tensor:
    """Each reader of a chunk times each key up to its own, as that has decayed since."""
    if logs.shape[3] == 1:
        return readers @ key.mT * (logs - logs.mT).clamp(max=0).exp().tril()
    # A key at a time: as a product of two factors, one for each token, the decay would overflow.
    products = readers.new_zeros(*readers.shape[:-1], key.shape[2])
    for i in range(key.shape[2]):
        decayed = key[:, :, i, None] * (logs[:, :, i:] - logs[:, :, i, None]).exp()
        products[..., i:, i] = (readers[..., i:, :] * decayed).sum(-1)
    return products

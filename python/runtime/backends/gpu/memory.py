"""Device memory, and the shapes that kernels see in it."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from runtime import _native
from runtime.backends.common.formats import FORMATS, codebook_of
from runtime.backends.common.slices import PANEL, Slice, whole_panels
from runtime.backends.gpu.sizes import ALIGNMENT


@dataclass(frozen=True, eq=False, repr=False)
class Form:
    """The fields of a Form in cpp/quant/forms.h, with enums as their numbers."""

    coding: int
    bits: int
    zero: int
    superblock: int
    group: int
    scale: int
    multiplier: int
    multiplier_bits: int
    step: int
    offset: int
    divisor: int
    minimum: int
    minimum_bits: int
    flag_bits: int
    shift: int
    spare_bits: int
    indices: int
    index_high_bits: int
    signs: int
    octet_sign_bits: int
    block_multiplier_bits: int
    header_bytes: int
    block_bytes: int
    bf16_scales: int

    def __repr__(self) -> str:
        """Triton puts this in the names of functions and of cached kernels."""
        return "_".join(map(str, astuple(self))).replace("-", "m")


@cache
def form_of(type_name: str) -> Form:
    return Form(**_native.form_of(FORMATS[type_name]))


@dataclass(frozen=True)
class Packed:
    """A stack of matrices in the layout that the CPU uses."""

    data: Tensor  # [matrices, bytes]
    type: str
    rows: int
    columns: int
    skipped: int  # columns of the first superblock that lie before the slice
    codebook: Tensor | None

    @property
    def panel_bytes(self) -> int:
        return self.data.shape[1] * PANEL // whole_panels(self.rows)

    def holding(self, data: Tensor) -> Packed:
        return replace(self, data=data)

    def row_range(self, start: int, stop: int) -> Packed:
        """`start` is the first row of a panel."""
        first, end = (whole_panels(row) // PANEL * self.panel_bytes for row in (start, stop))
        return replace(self, data=self.data[:, first:end], rows=stop - start)


@dataclass(frozen=True)
class Cache:
    """`[slots, heads, width]` halves, or bytes under one of `scales` for every 32."""

    values: Tensor
    scales: Tensor | None
    widths: tuple[int, int]  # each part is padded to a multiple of 32
    period: int = 1


class States(NamedTuple):
    """Each is `[slots, ...]` floats, in the shapes of `StateSlots`."""

    histories: Tensor
    matrices: Tensor
    journal: Tensor


class Lists(NamedTuple):
    """The choices of each matrix in a stack, as `list_choices` writes them."""

    choices: Tensor  # a column for each matrix
    lengths: Tensor
    mean: int  # of the lengths, if the router favours no expert

    def part(self, start: int, stop: int) -> Lists:
        return Lists(self.choices[:, start:stop], self.lengths[start:stop], self.mean)


class ExpertRows(NamedTuple):
    """The `[row, choice]`s whose index is in `span`, and each expert's biases for them."""

    routes: Tensor
    indices: Tensor
    span: range
    gate_bias: Tensor | None
    up_bias: Tensor | None


class Partials(NamedTuple):
    """Where the programs that share a sum meet."""

    sums: Tensor  # floats
    arrivals: Tensor  # counters, which are zero between kernels


class Mailbox(NamedTuple):
    """As cpp/program/expert_queue.h describes it."""

    posted: Tensor
    answered: Tensor
    inputs: Tensor
    routes: Tensor
    results: Tensor
    guesses: Tensor  # [layer, word]


class Fetch(NamedTuple):
    """How a single row's absent experts are shared with the CPU.

    The link is taken to read (share + 1/2) / (top_k + 1) of the bytes that both read in a second.
    Of n experts it gets n + 1 times that, rounded down, at which the later of the two ends soonest.
    They are the last of the choices, since the CPU may have fetched the first on a guess.
    """

    share: int  # that the device takes if all `top_k` are absent
    places: Tensor  # for each choice, where its expert is copied to, or -1


class NormedSum(NamedTuple):
    """What `combine` takes, less the term that the experts give, which has `factor`."""

    terms: list[Tensor]
    factors: tuple[float, ...]
    factor: float
    total: Tensor | None
    norm: Tensor
    eps: float
    out: Tensor


class Arena:
    """One allocation of the planned size. Nothing is taken from it once the model is loaded."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self.used = 0
        self._codebooks: dict[str, Tensor] = {}

    def take(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        start, self.used = self.used, self.used + -(-nbytes // ALIGNMENT) * ALIGNMENT
        return self._memory[start : start + nbytes].view(dtype).view(shape)

    def copy_of(self, source: Tensor) -> Tensor:
        return self.take(*source.shape, dtype=source.dtype).copy_(source)

    def packed(self, part: Slice, count: int, room: Arena) -> Packed:
        """`count` matrices like the slice's, in `room`."""
        matrices, rows, columns, skipped = part.shape
        data, name = room.take(count, part.nbytes // matrices), part.weight.type
        return Packed(data, name, rows, columns, skipped, self.codebook(name))

    def codebook(self, type_name: str) -> Tensor | None:
        if type_name not in self._codebooks and (tables := codebook_of(type_name)):
            words = torch.from_numpy(_native.codebook_words(tables))
            self._codebooks[type_name] = self.copy_of(words)
        return self._codebooks.get(type_name)

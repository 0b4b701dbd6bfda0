"""A GPU program described without allocating it, so that memory is planned first.

An instruction's arguments may stand for memory that does not exist yet (`Rows`, `Stack`, `Vector`,
`CachePages`, `StateSlots`, `Shared`), or be lists or `HeadPart`s of such.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, ClassVar, Literal, NamedTuple

from runtime._native import MAX_DRAFTED
from runtime.backends.common.pools import per_token
from runtime.backends.common.slices import BLOCK, Slice, padded, whole_panels
from runtime.graph import Weight, ops

FEW_ROWS = 64  # the largest recorded decode; no experts are streamed for so few
RECORDED_PROMPTS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)  # rows, with their padding
MAX_RECORDINGS = 24  # all of those, and every size of decode at two depths
NOWHERE = 1 << 30  # the residency index of a padding row's choices
LARGEST_HALF = 65504.0  # at which activations saturate
SPARSE_FLOATS = 16 << 20  # that an indexer may allocate

Element = Literal["float16", "float32", "int32"]


class Store(IntEnum):
    """How a product meets what its output already holds."""

    SET = 0
    ADD = 1
    GATE = 2  # silu(held) * product


class Shared(Enum):
    STEP = auto()  # the step's `Inputs`, for the pool of the instruction's widest window
    WHOLE_STEP = auto()  # and for the pool without one
    SCRATCH = auto()  # bytes that last for one instruction


@dataclass(frozen=True, eq=False)
class Buffer:
    width: int
    element: Element
    on_outputs: bool  # a row for each output, or else for each token

    @property
    def row_bytes(self) -> int:
        return padded(self.width) * (2 if self.element == "float16" else 4)


@dataclass(frozen=True)
class Rows:
    """Columns of a buffer, as `[rows, width]`, or with `heads` as `[rows, heads, width]`."""

    buffer: Buffer
    start: int
    width: int
    heads: int = 0
    head_stride: int = 0

    def columns(self, start: int, width: int) -> Rows:
        return replace(self, start=self.start + start, width=width)

    def by_head(self, heads: int = 1) -> Rows:
        width = self.width // heads
        return replace(self, width=width, heads=heads, head_stride=width)


@dataclass(frozen=True)
class Stack:
    """Weights of one type and one input width, packed one below the other."""

    weights: tuple[Weight, ...]

    @property
    def slices(self) -> list[Slice]:
        return [Slice.of(weight, 0) for weight in self.weights]

    @property
    def first_rows(self) -> list[int]:
        return [0, *accumulate(whole_panels(len(part.rows)) for part in self.slices[:-1])]

    @property
    def rows(self) -> int:
        return self.first_rows[-1] + len(self.slices[-1].rows)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.slices)


@dataclass(frozen=True)
class Vector:
    """A norm's weight, a bias, or RoPE's frequencies."""

    source: Weight | ops.Rope

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape if isinstance(self.source, Weight) else (self.source.width // 2,)

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class CachePages:
    """Each head of a token is two parts, as in `ops.Cache`. The second may be empty."""

    heads: int
    widths: tuple[int, int]
    window: int = 0
    period: int = 1
    can_quantize: bool = True

    @property
    def width(self) -> int:
        return sum(map(padded, self.widths))

    def bytes_per_token(self, quantized: bool) -> int:
        head = (
            self.width + 2 * self.width // BLOCK
            if quantized and self.can_quantize
            else 2 * self.width
        )
        return per_token(self.heads * head, self.period)


@dataclass(frozen=True)
class StateSlots:
    """What a recurrent op remembers of each sequence."""

    op: ops.DeltaNet | ops.StateSpace | ops.Convolve

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of one slot's convolution inputs, its matrices, and its guesses' inputs to those.

        The convolution's are those of the last known tokens, and then of the guesses.
        """
        op = self.op
        if isinstance(op, ops.Convolve):
            return [(op.remembered + MAX_DRAFTED, op.width), (0,), (0,)]
        kept = op.key.width + op.width + op.heads
        if isinstance(op, ops.StateSpace):
            matrices = (op.groups, op.heads // op.groups, op.key_width, op.value_width)
            return [(0,), matrices, (MAX_DRAFTED, kept)]
        return [
            (op.taps - 1 + MAX_DRAFTED, op.convolution.rows),
            (op.heads, op.key_width, op.value_width),
            (MAX_DRAFTED, kept + op.decay.width),
        ]

    @property
    def slot_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))


class HeadPart(NamedTuple):
    """`[rows, heads, width]` values on their way to attention."""

    source: Any
    norm: Any  # each head's weight, or None
    eps: float
    turned: bool


@dataclass(frozen=True)
class Instruction:
    # Whether a recording can run it on a padded prompt: it reads none of the step on the host.
    records_prompts: ClassVar[bool] = True
    follows_streaming: ClassVar[bool] = False  # so that it differs from one long step to the next

    @property
    def arguments(self) -> list[Any]:
        return list(vars(self).values())

    def leaves(self) -> Iterator[Any]:
        pending = self.arguments
        while pending:
            argument = pending.pop()
            if isinstance(argument, list | HeadPart):
                pending += argument
            else:
                yield argument


@dataclass(frozen=True)
class Head(Instruction):
    """Gives a step's result, a few rows at a time: `x` times the weight, or else `x` itself."""

    x: Rows
    weight: Stack | None = None
    bias: Vector | None = None
    update: list[Any] = field(default_factory=list)  # an adapter's input, stack and picks

    @property
    def width(self) -> int:
        return self.weight.rows if self.weight else self.x.width


@dataclass
class GpuProgramSpec:
    body: list[Instruction] = field(default_factory=list)
    head: Head = field(init=False)
    result_scale: float = 1.0
    result_cap: float = 0.0  # of the scaled result
    experts: list[ops.Experts] = field(default_factory=list)  # an index here is a "layer"
    experts_on_outputs: list[bool] = field(default_factory=list)
    embedding_width: int = 0
    adapter_count: int = 0
    outputs: dict[str, Rows] = field(default_factory=dict)  # besides the head's
    # Written before a step: the graph's inputs, and each token's or each output's adapter.
    inputs: dict[str, Rows] = field(default_factory=dict)
    picks: dict[bool, Rows] = field(default_factory=dict)
    # The most that a step in plain torch allocates for itself: for each row, and besides.
    temporary_row_bytes: int = 0
    temporary_bytes: int = 0
    reads_whole_tables: bool = False  # so that a step costs by the width of its page tables

    @cached_property
    def records_prompts(self) -> bool:
        return all(instruction.records_prompts for instruction in self.body)

    @cached_property
    def pieces(self) -> dict[range, bool]:
        """Runs of the body, and whether a step that streams experts can replay each."""
        runs = groupby(range(len(self.body)), lambda index: not self.body[index].follows_streaming)
        listed = ((list(run), is_fixed) for is_fixed, run in runs)
        return {range(run[0], run[-1] + 1): is_fixed for run, is_fixed in listed}

    def allow_temporaries(self, floats: int = 0, row_floats: int = 0) -> None:
        self.temporary_bytes = max(self.temporary_bytes, 4 * floats)
        self.temporary_row_bytes = max(self.temporary_row_bytes, 4 * row_floats)

    @property
    def _steps(self) -> list[Instruction]:
        """With the reading of the later outputs, which keeps them until the end."""
        return [*self.body, self.head, *map(Head, self.outputs.values())]

    def every(self, kind: type[Any]) -> list[Any]:
        leaves = (leaf for step in self._steps for leaf in step.leaves())
        return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, kind)))

    def lay_out_buffers(self) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset and the size of them all, in bytes for each row of a chunk."""
        lives = {rows.buffer: [0, 0] for rows in (*self.inputs.values(), *self.picks.values())}
        for index, instruction in enumerate(self._steps):
            for buffer in (leaf.buffer for leaf in instruction.leaves() if isinstance(leaf, Rows)):
                lives.setdefault(buffer, [index, index])[1] = index

        offsets: dict[Buffer, int] = {}
        alive: list[Buffer] = []
        for buffer, (first, _) in lives.items():
            alive = sorted((b for b in alive if lives[b][1] >= first), key=offsets.__getitem__)
            offset = 0
            for other in alive:
                if offset + buffer.row_bytes <= offsets[other]:
                    break
                offset = offsets[other] + other.row_bytes
            offsets[buffer] = offset
            alive.append(buffer)
        return offsets, max(offset + buffer.row_bytes for buffer, offset in offsets.items())

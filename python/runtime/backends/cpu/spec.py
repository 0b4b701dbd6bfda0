"""A native program described without allocating it, so that memory is planned first.

A `Call` is a native constructor with its arguments. Those may stand for memory that does not
exist yet (`Buffer`, `Slice`, `Vector`, `CachePages`, `States`), or be lists of such, or
further calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from runtime import _native
from runtime._native import Encoding, RowSet
from runtime.backends.common.pools import per_token
from runtime.backends.common.slices import Slice, padded
from runtime.graph import Weight
from runtime.graph.graph import EVERY_ROW
from runtime.graph.ops import Op
from runtime.graph.passes.tensor_parallel import CacheShare


@dataclass(eq=False)
class Buffer:
    """Rows of activations in one team's memory."""

    team: int
    width: int
    row_set: RowSet = RowSet.TOKENS
    rows_per_token: int = 1
    rows_per_segment: int = 0  # of the context: an indexer's scores, or encoded latents
    rows_per_worker: int = 0  # of its team, for attention's partial results
    can_encode: frozenset[Encoding] = frozenset()  # what its writer makes besides floats
    encodings: set[Encoding] = field(default_factory=set)
    replica_of: Op | None = None  # before sharding, if other teams may hold the same values
    lookback: int = EVERY_ROW  # of its writer

    def capacity(self, chunk: int, context: int, workers: int) -> int:
        segments = -(-context // _native.SEGMENT_TOKENS)
        rows = self.rows_per_token * chunk + self.rows_per_segment * segments
        return max(1, rows + self.rows_per_worker * workers)

    @property
    def row_bytes(self) -> int:
        line = 64
        return sum(_native.encoded_bytes(e, padded(self.width)) + line for e in self.encodings)


@dataclass(frozen=True)
class Vector:
    """A norm's weight or a bias, as floats; empty without a weight."""

    weight: Weight | None


@dataclass(eq=False)
class CachePages:
    team: int
    heads: int
    width: int
    sixteen_bits: _native.CacheType  # the form that its readers take fastest
    content: CacheShare
    window: int = 0
    period: int = 1
    can_quantize: bool = True

    def stored_as(self, asked: _native.CacheType) -> _native.CacheType:
        quantized = self.can_quantize and asked is _native.CacheType.Q8_0
        return asked if quantized else self.sixteen_bits

    def bytes_per_token(self, asked: _native.CacheType) -> int:
        return per_token(
            self.heads * _native.cache_bytes(self.stored_as(asked), self.width), self.period
        )


@dataclass(frozen=True, eq=False)
class States:
    """What one recurrent op remembers of each sequence."""

    team: int
    slot_bytes: int


class Call:
    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self.make = make
        self.arguments = arguments

    def leaves(self) -> Iterator[Any]:
        pending = list(reversed(self.arguments))
        while pending:
            argument = pending.pop()
            if isinstance(argument, Call | list):
                pending += reversed(argument.arguments if isinstance(argument, Call) else argument)
            else:
                yield argument


@dataclass(eq=False)
class Task:
    label: str
    team: int
    call: Call
    memory: list[Buffer | CachePages]  # all that it reads or writes
    writes: list[Buffer]
    changes: list[Buffer | CachePages] = field(default_factory=list)  # those, a cache or in place
    lookback: int = EVERY_ROW

    @property
    def reads_other_teams(self) -> bool:
        return any(m.team != self.team for m in self.memory)


@dataclass(frozen=True)
class ExpertShard:
    """One team's part of a layer's experts. Only those that the routes name are read."""

    phase: int
    call: Call
    inputs: Buffer
    routes: Buffer  # each row's experts, then their weights
    stacks: tuple[Slice, ...]


class Output(NamedTuple):
    parts: list[Buffer]  # side by side
    scale: float
    cap: float = 0.0


@dataclass
class Ports:
    """Buffers that Python writes before a step, or reads after it. Each team has its own copy."""

    inputs: dict[str, list[Buffer]] = field(default_factory=dict)
    embeddings: list[Buffer] = field(default_factory=list)
    lookups: list[Buffer] = field(default_factory=list)  # of other tables: zero for embedded rows
    adapters: dict[tuple[int, RowSet], Buffer] = field(default_factory=dict)  # by team and rows
    # None for a first output that the program writes straight into the array that it returns.
    outputs: dict[str, Output | None] = field(default_factory=dict)

    @property
    def written(self) -> list[Buffer]:
        named = (buffer for copies in self.inputs.values() for buffer in copies)
        return [*named, *self.embeddings, *self.lookups, *self.adapters.values()]

    @property
    def read(self) -> list[Buffer]:
        return [buffer for output in self.outputs.values() if output for buffer in output.parts]


class CpuProgramSpec:
    """Tasks in phases. A task runs in the first phase after all that it reads is written."""

    def __init__(self, deterministic: bool = False) -> None:
        self.deterministic = deterministic  # no path may depend on the number of rows
        self.phases: list[list[Task]] = []
        self.slices: dict[Slice, None] = {}
        self.caches: dict[CachePages, None] = {}
        self.states: list[States] = []
        self.experts: list[ExpertShard] = []
        self.ports = Ports()
        self._written_in: dict[Buffer | CachePages, int] = {}

    def given(self, buffer: Buffer) -> Buffer:
        """Notes that the buffer is written before the first phase."""
        self._written_in[buffer] = -1
        return buffer

    def add(self, label: str, team: int, call: Call, *writes: Buffer | CachePages) -> int:
        leaves = list(call.leaves())
        memory = [leaf for leaf in leaves if isinstance(leaf, Buffer | CachePages)]
        phase = 1 + max((self._written_in[m] for m in memory if m not in writes), default=-1)
        if phase == len(self.phases):
            self.phases.append([])
        buffers = [written for written in writes if isinstance(written, Buffer)]
        self.phases[phase].append(Task(label, team, call, memory, buffers, [*writes]))
        for written in writes:
            self._written_in[written] = max(phase, self._written_in.get(written, 0))
        self.slices |= {leaf: None for leaf in leaves if isinstance(leaf, Slice)}
        self.caches |= {leaf: None for leaf in leaves if isinstance(leaf, CachePages)}
        self.states += [leaf for leaf in leaves if isinstance(leaf, States)]
        return phase

    def amend(self, label: str, call: Call, buffer: Buffer) -> None:
        """Adds a task that changes a buffer in place, before anything else reads it."""
        self._written_in[buffer] = phase = self.add(label, buffer.team, call)
        self.phases[phase][-1].changes.append(buffer)

    def insert_after(self, tasks: Mapping[int, list[Task]]) -> None:
        """Adds a phase after each of these. Nothing can be added to the spec afterwards."""
        for phase in sorted(tasks, reverse=True):
            self.phases.insert(phase + 1, tasks[phase])
        self.experts = [
            replace(shard, phase=shard.phase + sum(phase < shard.phase for phase in tasks))
            for shard in self.experts
        ]

    def tiers(self) -> list[int]:
        """The tasks' lookbacks, rising, but for that of every row."""
        return sorted({task.lookback for phase in self.phases for task in phase} - {EVERY_ROW})

    def labels(self) -> list[str]:
        """For each phase, the kinds of its tasks."""
        return [" + ".join(sorted({task.label for task in phase})) for phase in self.phases]

    def meetings(self, teams: int) -> list[int]:
        """For each phase, the shortest equal runs of teams within which its tasks read.

        Gathers and merges of choices are left out, and meet all teams in the steps that need them.
        """
        runs, lengths = [n for n in range(1, teams + 1) if teams % n == 0], []
        when_needed = (_native.Gather, _native.MergeChoices)
        for phase in self.phases:
            tasks = (task for task in phase if task.call.make not in when_needed)
            pairs = {(task.team, m.team) for task in tasks for m in task.memory}
            lengths.append(next(n for n in runs if all(a // n == b // n for a, b in pairs)))
        return lengths

    def share_buffers(self, teams: int) -> dict[Buffer, Buffer]:
        """For each buffer, the one whose memory it uses: the first of its shape that is free.

        Another team may still be reading a buffer until the two next meet.
        """
        meetings = self.meetings(teams)

        @cache
        def before_next_meeting(phase: int, a: int, b: int) -> int:
            later = range(phase + 1, len(meetings))
            return next((i for i in later if a // meetings[i] == b // meetings[i]), later.stop) - 1

        lives = {buffer: [0, 0] for buffer in self.ports.written}
        for index, phase in enumerate(self.phases):
            for task in phase:
                for buffer in (m for m in task.memory if isinstance(m, Buffer)):
                    life = lives.setdefault(buffer, [index, index])
                    life[1] = max(life[1], before_next_meeting(index, buffer.team, task.team))
        for buffer in self.ports.read:
            lives[buffer][1] = len(self.phases)

        owners: dict[Buffer, Buffer] = {}
        busy_until: dict[object, dict[Buffer, int]] = {}
        for b, (first, last) in lives.items():
            rows = (b.row_set, b.rows_per_token, b.rows_per_segment, b.rows_per_worker)
            shape = (b.team, b.width, rows)
            alike = busy_until.setdefault((shape, frozenset(b.encodings)), {})
            owners[b] = next((owner for owner, end in alike.items() if end < first), b)
            alike[owners[b]] = last
        return owners

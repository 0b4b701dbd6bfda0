"""The slots that hold recurrent layers' states, and the snapshots among them.

A state cannot be wound back, so cached pages serve a text only as far as a snapshot does. Taking
one copies nothing: a sequence leaves its slot behind, and its next step reads that slot and writes
another.

The longest unused snapshot goes first. But one that a conversation has passed goes before all
others unless it lies at a turn, so a tool loop of any length needs the same few slots.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from runtime.engine.cache.tables import FreeList

# A snapshot is taken this far before a prompt's end. The next turn often differs from there on,
# since templates drop the markers that opened the reasoning, and so does a regenerated reply.
PROMPT_TAIL = 8


@dataclass(eq=False, slots=True)
class Snapshot:
    scope: str
    tokens: list[int]
    index: int  # of its slot
    readers: int = 0
    at_turn: bool = False
    discarded: bool = False  # set before its slot is given to another


@dataclass(eq=False, slots=True)
class Track:
    """A running sequence's state: in `source` until a step has put it in `slot`."""

    scope: str
    source: Snapshot | None
    tail: int  # the length of its prompt, less PROMPT_TAIL
    # The lengths ahead at which a step must end for a snapshot, and whether each is at a turn.
    stops: dict[int, bool] = field(default_factory=dict)
    turns: list[Snapshot] = field(default_factory=list)  # those that it has made or relied on
    slot: int | None = None


class StatePool:
    """A track holds two slots at most, so half as many tracks as slots can be open."""

    def __init__(self, count: int, min_gap: int) -> None:
        """A snapshot costs a step, so a turn fewer than `min_gap` tokens after one gets none."""
        self._min_gap = min_gap
        self.max_tracks = count // 2
        self._free = FreeList(count)
        self._snapshots: OrderedDict[Snapshot, None] = OrderedDict()  # longest unused first

    def latest(self, tokens: list[int], scope: str) -> Snapshot | None:
        """The snapshot of the longest start of `tokens`."""
        fitting = self._starts_of(tokens, scope)
        return max(fitting, key=lambda snapshot: len(snapshot.tokens), default=None)

    def newest(self, count: int) -> list[Snapshot]:
        return list(self._snapshots)[-count:]

    def open(
        self,
        scope: str,
        source: Snapshot | None,
        tokens: list[int],
        turns: Collection[int],
        parting: int,
    ) -> Track:
        """`parting` is where the text leaves an earlier one: a third may leave it there."""
        start, tail = len(source.tokens) if source else 0, len(tokens) - PROMPT_TAIL
        track = Track(scope, source and self._read(source), tail)
        if tail > start:
            track.stops[tail] = False
        if start + self._min_gap <= parting < tail:
            track.stops[parting] = parting < max(turns, default=tail)  # or inside a tool loop
        last = start
        for turn in sorted(min(turn, tail) for turn in turns):
            if turn in track.stops or turn >= last + self._min_gap:
                track.stops[last := turn] = True
            elif last == start and (earlier := self.latest(tokens[: max(turn, 0)], scope)):
                self._keep_as_turn(track, earlier)
        return track

    def slots(self, track: Track) -> tuple[int, int]:
        """What its next step reads and writes."""
        if track.slot is None:
            track.slot = self._allocate()
        return track.source.index if track.source else track.slot, track.slot

    def commit(self, track: Track, tokens: list[int], length: int) -> None:
        """Records that a step has taken the track to `length` of its tokens."""
        self._leave_source(track)
        if length in track.stops:
            track.source = self._read(self._freeze(track, tokens[:length]))
            if track.stops.pop(length):
                self._keep_as_turn(track, track.source)

    def discard(self, track: Track) -> None:
        """Its latest step went wrong, so its slot must not become a snapshot."""
        if track.slot is not None:
            self._free.give_back(track.slot)
        track.slot = None

    def release(self, track: Track, tokens: list[int]) -> None:
        """`tokens` are those computed, whose state stays as a snapshot."""
        self._leave_source(track)
        if track.slot is not None:
            for passed in self._starts_of(tokens[: max(0, track.tail - 1)], track.scope):
                if not passed.at_turn:
                    self._snapshots.move_to_end(passed, last=False)
            self._freeze(track, tokens)

    def _starts_of(self, tokens: list[int], scope: str) -> list[Snapshot]:
        return [
            snapshot
            for snapshot in self._snapshots
            if snapshot.scope == scope and snapshot.tokens == tokens[: len(snapshot.tokens)]
        ]

    def _keep_as_turn(self, track: Track, snapshot: Snapshot) -> None:
        snapshot.at_turn = True
        self._snapshots.move_to_end(snapshot)
        track.turns.append(snapshot)

    def _read(self, snapshot: Snapshot) -> Snapshot:
        self._snapshots.move_to_end(snapshot)
        snapshot.readers += 1
        return snapshot

    def _leave_source(self, track: Track) -> None:
        if track.source:
            track.source.readers -= 1
        track.source = None

    def _freeze(self, track: Track, tokens: list[int]) -> Snapshot:
        assert track.slot is not None
        snapshot, track.slot = Snapshot(track.scope, tokens, track.slot), None
        if (twin := self.latest(tokens, track.scope)) and len(twin.tokens) == len(tokens):
            self._free.give_back(snapshot.index)
            self._snapshots.move_to_end(twin)
            return twin
        self._snapshots[snapshot] = None
        return snapshot

    def _allocate(self) -> int:
        if self._free:
            return self._free.take()
        oldest = next(snapshot for snapshot in self._snapshots if not snapshot.readers)
        del self._snapshots[oldest]
        oldest.discarded = True
        return oldest.index

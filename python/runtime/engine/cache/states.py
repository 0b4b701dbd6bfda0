"""The slots that hold recurrent layers' states, and the snapshots among them.

A state cannot be wound back, so cached pages serve a text only as far as a snapshot does. Taking
one copies nothing: a sequence leaves its slot behind, and its next step reads that slot and writes
another.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

from runtime.engine.cache.tables import FreeList

# A snapshot is taken this far before a prompt's end. The next turn often differs from there on,
# since templates drop the markers that opened the reasoning, and so does a regenerated reply.
PROMPT_TAIL = 8


@dataclass(eq=False, slots=True)
class Snapshot:
    scope: str
    tokens: list[int]
    slot: int
    readers: int = 0


@dataclass(eq=False, slots=True)
class Track:
    """A running sequence's state: in `source` until a step has put it in `slot`."""

    scope: str
    source: Snapshot | None
    stops: set[int]  # the lengths ahead at which a step must end, for a snapshot
    slot: int | None = None


class StatePool:
    """A track holds two slots at most, so half as many tracks as slots can be open."""

    def __init__(self, count: int) -> None:
        self.max_tracks = count // 2
        self._free = FreeList(count)
        self._snapshots: OrderedDict[Snapshot, None] = OrderedDict()  # longest unused first

    def latest(self, tokens: list[int], scope: str) -> Snapshot | None:
        """The snapshot of the longest start of `tokens`."""
        fitting = (
            snapshot
            for snapshot in self._snapshots
            if snapshot.scope == scope and snapshot.tokens == tokens[: len(snapshot.tokens)]
        )
        return max(fitting, key=lambda snapshot: len(snapshot.tokens), default=None)

    def open(self, scope: str, source: Snapshot | None, stops: set[int]) -> Track:
        return Track(scope, source and self._read(source), stops)

    def slots(self, track: Track) -> tuple[int, int]:
        """What its next step reads and writes."""
        if track.slot is None:
            track.slot = self._allocate()
        return track.source.slot if track.source else track.slot, track.slot

    def commit(self, track: Track, tokens: list[int], length: int) -> None:
        """Records that a step has taken the track to `length` of its tokens."""
        self._leave_source(track)
        if length in track.stops:
            track.stops.remove(length)
            track.source = self._read(self._freeze(track, tokens[:length]))

    def release(self, track: Track, tokens: list[int]) -> None:
        """`tokens` are those computed, whose state stays as a snapshot."""
        self._leave_source(track)
        if track.slot is not None:
            self._freeze(track, tokens)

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
            self._free.give_back(snapshot.slot)
            self._snapshots.move_to_end(twin)
            return twin
        self._snapshots[snapshot] = None
        return snapshot

    def _allocate(self) -> int:
        if self._free:
            return self._free.take()
        oldest = next(snapshot for snapshot in self._snapshots if not snapshot.readers)
        del self._snapshots[oldest]
        return oldest.slot

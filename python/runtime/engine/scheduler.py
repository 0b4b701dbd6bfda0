"""Decides which tokens each step computes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from runtime.engine.batching import SequenceChunk
from runtime.engine.cache.disk import DiskCache
from runtime.engine.cache.pages import Match, PagePool, common_length
from runtime.engine.cache.states import Snapshot, StatePool, Track
from runtime.engine.cache.tables import PageTable
from runtime.graph.weight import Floats

# Beside running streams a prefill gets this fraction of a chunk, so that they keep moving.
_PREFILL_DIVISOR = 4


@dataclass(eq=False, slots=True)
class Sequence:
    """All that the scheduler knows of a request."""

    tokens: list[int]  # the prompt, then the reply so far
    next_logits: int  # the first position whose logits are still needed, so no cache can serve it
    scope: str = ""
    adapter: int = 0
    embeddings: Floats | None = None  # in place of the prompt
    turns: Collection[int] = ()  # as in its request
    cached_tokens: int | None = None  # what the cache held when it first ran
    restoring: bool = False  # the disk may hold its next page, so it gets no rows yet
    restored: Iterator[int] | None = None  # the reading of those pages, once it has begun
    disk_limit: int | None = None  # where such a reading has failed
    track: Track | None = None  # while it runs on a model with recurrent layers
    seeds: tuple[int, Floats] | None = None  # for an MTP head: a position, and its last rows
    paused: bool = False
    ended: bool = False


class Scheduler:
    """A running sequence is owed pages for all its tokens; they are taken as it reaches them.

    The oldest running sequence is never preempted and any one fits the pool, so all finish.
    Window pools only limit how many run at once.
    With `disk`, which is given each table that is released, sequences start as `restoring`.
    With `states`, they start only from a snapshot.
    """

    def __init__(
        self,
        pool: PagePool,
        max_rows: int,
        max_sequences: int,
        disk: DiskCache | None = None,
        states: StatePool | None = None,
    ) -> None:
        self.pool = pool
        self.states = states
        self.running: dict[Sequence, PageTable] = {}  # oldest first
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._max_rows = max_rows
        self._disk = disk
        tracks = states.max_tracks if states else max_rows
        self._max_sequences = min(max_sequences, max_rows, tracks, pool.max_tables(max_rows))

    @property
    def backlog(self) -> int:
        """Sequences that want to run, beyond those that free slots will take."""
        wanting = sum(not sequence.paused for sequence in self.waiting)
        return wanting - (self._max_sequences - len(self.running))

    @property
    def has_work(self) -> bool:
        return any(not sequence.paused for sequence in (*self.running, *self.waiting))

    def plan(self) -> dict[Sequence, SequenceChunk]:
        for sequence in [s for s in self.running if s.paused]:
            self.suspend(sequence)
        while self._spare_pages() < 0:
            self.suspend(next(reversed(self.running)))
            self.preemptions += 1
        if self.waiting:
            self._admit()
        return {sequence: self._chunk(sequence, rows) for sequence, rows in self._share_rows()}

    def add_draft(
        self, sequence: Sequence, chunk: SequenceChunk, draft: list[int]
    ) -> SequenceChunk:
        """A planned decode, followed by as much of the draft as nobody else needs pages for."""
        table, stop = self.running[sequence], chunk.past + len(chunk.tokens)
        room = (len(table.pages) + self._spare_pages()) * self.pool.size - stop
        draft = draft[:room]
        self.pool.reserve(table, stop + len(draft))
        tokens, outputs, pages = chunk.tokens + draft, chunk.outputs + len(draft), table.filled
        return chunk._replace(tokens=tokens, pages=pages, outputs=outputs, drafted=len(draft))

    def commit(self, sequence: Sequence, tokens: list[int]) -> None:
        table = self.running[sequence]
        self.pool.commit(table, tokens)
        self.pool.trim(table)
        if self.states and sequence.track and not sequence.restoring:
            self.states.commit(sequence.track, sequence.tokens, table.length)
        sequence.next_logits = max(sequence.next_logits, table.length)

    def spoil(self, sequence: Sequence) -> None:
        """In place of `commit`, for a sequence that is to end: nothing of its step is kept."""
        if self.states and sequence.track:
            self.states.discard(sequence.track)

    def drop_ended(self) -> None:
        for sequence in [s for s in self.running if s.ended]:
            self._release(sequence)
        if self.waiting:
            self.waiting = [sequence for sequence in self.waiting if not sequence.ended]

    def suspend(self, sequence: Sequence) -> None:
        """Its pages stay cached, so it resumes with whatever is left of them."""
        self._release(sequence)
        self.waiting.insert(0, sequence)

    def restart(self, pool: PagePool, states: StatePool | None) -> list[Sequence]:
        """With an empty cache. Gives those that were running, which now wait before the rest."""
        if self._disk:
            self._disk.abandon()
        self.waiting[:0] = stopped = list(self.running)
        self.pool, self.states, self.running = pool, states, {}
        return stopped

    def adopt_state(self, sequence: Sequence) -> None:
        """Its slot now holds the state after its table's tokens, though no step put it there."""
        assert self.states and sequence.track
        tokens = sequence.tokens[: self.running[sequence].length]
        self.states.release(sequence.track, tokens)
        self._open_track(sequence, self.states.latest(tokens, sequence.scope), 0)

    def save_states(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            match = self.pool.match(snapshot.tokens, snapshot.scope)
            if self._disk and match.length == len(snapshot.tokens):
                self._disk.save(snapshot.scope, match.path, snapshot)

    def _release(self, sequence: Sequence) -> None:
        table = self.running.pop(sequence)
        if self._disk:
            self._disk.save(sequence.scope, table.pages[: table.length // self.pool.size])
        self.pool.release(table)
        if self.states and sequence.track:
            self.states.release(sequence.track, sequence.tokens[: table.length])
            if self._disk:
                self.save_states(sequence.track.turns)

    def _open_track(self, sequence: Sequence, source: Snapshot | None, cached: int) -> None:
        if self.states:
            scope, tokens = sequence.scope, sequence.tokens
            sequence.track = self.states.open(scope, source, tokens, sequence.turns, cached)

    def _spare_pages(self) -> int:
        spare = self.pool.available
        for sequence, table in self.running.items():
            spare -= max(0, self.pool.pages_for(len(sequence.tokens)) - len(table.pages))
        return spare

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) == self._max_sequences:
                return
            if sequence.paused or self._prefix_is_coming(sequence):
                continue
            match, snapshot, cached = self._match(sequence)
            length = len(sequence.tokens)
            if self.pool.pages_for(length) - self.pool.shared(match) > self._spare_pages():
                return  # nobody overtakes, or a long prompt might wait for ever
            self.running[sequence] = table = self.pool.open(match, [cached, length])
            self.waiting.remove(sequence)
            self._open_track(sequence, snapshot, cached)
            sequence.restoring, sequence.restored = self._disk is not None, None
            if sequence.cached_tokens is None:
                sequence.cached_tokens = table.length

    def _match(self, sequence: Sequence) -> tuple[Match, Snapshot | None, int]:
        """Where it can start, and how many of its tokens the first pool alone would serve."""
        match = self.pool.match(sequence.tokens[: sequence.next_logits], sequence.scope)
        cached, snapshot = match.known, None
        while self.states:  # a snapshot is of no use where its window is gone
            snapshot = self.states.latest(sequence.tokens[: match.length], sequence.scope)
            start = snapshot.tokens if snapshot else []
            match = self.pool.match(start, sequence.scope)
            if match.length == len(start):
                break
        return match, snapshot, cached

    def _prefix_is_coming(self, sequence: Sequence) -> bool:
        """Whether a running prefill is about to compute a page or more that this one can reuse."""
        if self.states:
            return any(self._await_snapshot(sequence, other) for other in self.running)
        for other, table in self.running.items():
            end = table.length + self.pool.size
            if end <= min(len(other.tokens), sequence.next_logits) and (
                other.scope == sequence.scope and other.tokens[:end] == sequence.tokens[:end]
            ):
                return True
        return False

    def _await_snapshot(self, sequence: Sequence, other: Sequence) -> bool:
        """Has `other` take a snapshot where the two part, if that is worth waiting for."""
        assert other.track
        if other.scope != sequence.scope or not other.track.stops:
            return False
        usable = sequence.tokens[: min(sequence.next_logits, max(other.track.stops))]
        shared = common_length(other.tokens, usable)
        if shared >= self.running[other].length + self.pool.size:
            other.track.stops[shared] = True
        return shared in other.track.stops

    def _share_rows(self) -> list[tuple[Sequence, int]]:
        """A row for each decode. Half the rest for the oldest prefill, then shortest first."""
        pending = {s: _next_stop(s) - t.length for s, t in self.running.items() if not s.restoring}
        rows = {sequence: 1 for sequence, count in pending.items() if count == 1}
        if prefills := [sequence for sequence in pending if sequence not in rows]:
            budget = self._max_rows - len(rows)
            if rows:
                budget = min(budget, max(1, self._max_rows // _PREFILL_DIVISOR))
            rows[prefills[0]] = min(pending[prefills[0]], (budget + 1) // 2)
            budget -= rows[prefills[0]]
            for sequence in sorted(prefills, key=pending.__getitem__):
                given = rows.get(sequence, 0)
                if more := min(pending[sequence] - given, budget):
                    rows[sequence] = given + more
                    budget -= more
        return list(rows.items())

    def _chunk(self, sequence: Sequence, rows: int) -> SequenceChunk:
        table = self.running[sequence]
        start, stop = table.length, table.length + rows
        self.pool.reserve(table, stop)
        outputs = max(0, stop - sequence.next_logits)
        return SequenceChunk(
            sequence.tokens[start:stop],
            start,
            table.filled,
            outputs,
            states=self.states.slots(sequence.track) if self.states and sequence.track else None,
            adapter=sequence.adapter,
            embeddings=None if sequence.embeddings is None else sequence.embeddings[start:stop],
            first_read=table.first_read,
        )


def _next_stop(sequence: Sequence) -> int:
    return min(sequence.track.stops if sequence.track else (), default=len(sequence.tokens))

"""Drafts from the model's own multi-token-prediction (MTP) head.

The head's row at a position takes the token there and the model's hidden state, the seed, from
the position before. So its keys depend on the same tokens as the model's do, and live in the same
pages: whatever shares, keeps or restores a page does so for both.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from time import perf_counter

import numpy as np

from runtime.engine.batching import SequenceChunk
from runtime.engine.scheduler import Sequence
from runtime.engine.speculation.backlog import Backlog, Rows, batch_of
from runtime.engine.speculation.joint_pages import JointPages
from runtime.engine.speculation.odds import CONFIDENCE_PRIORS, Guess, Odds, best_rate, kind_of
from runtime.graph import Batch
from runtime.graph.backend import HeadBackend, PortablePages
from runtime.graph.weight import Floats

_MAX_CHAIN = 7
_CHAINED = len(CONFIDENCE_PRIORS)  # the first kind of a guess that follows another
_FIRST_PAUSE, _MAX_PAUSE = 2, 128  # in steps, between tries while the head does not pay


class Head:
    """Owns the head's back end. If `forced`, it guesses at every step, whatever that promises."""

    def __init__(self, model: PortablePages, backend: HeadBackend, *, forced: bool = False) -> None:
        self.forced = forced
        self.backend, self._backlog = backend, Backlog(backend, model.page_size)
        self.pages = JointPages(model, backend, self._backlog.flush)
        self.odds = Odds(CONFIDENCE_PRIORS * 2)  # of first guesses, and then of chained ones
        self._unmade = Odds([0.7] * 2)  # likewise, before the head has given its confidence
        self._step_seconds = 0.0
        self._pause, self._wait = _FIRST_PAUSE, 0
        self._made: dict[Sequence, tuple[int, list[Guess]]] = {}  # after so many tokens

    def follow(self, chunks: Mapping[Sequence, SequenceChunk], batch: Batch) -> None:
        """Takes the seeds of a batch that the model has just computed."""
        edges, pasts = batch.offsets.tolist(), batch.past.tolist()
        counts = [1 + chunk.drafted for chunk in chunks.values()]  # a guess may follow any of these
        rows = [
            row for n, end in zip(counts, edges[1:], strict=True) for row in range(end - n, end)
        ]
        seeds, first, befores = self.backend.seeds(batch, rows), 0, []
        decodes = len(rows) == edges[-1] and batch.embedded is None
        self._backlog.flush(but=chunks if decodes else ())
        for index, (sequence, count) in enumerate(zip(chunks, counts, strict=True)):
            past, start, stop = pasts[index], edges[index], edges[index + 1]
            own, before = seeds[first : (first := first + count)], _seed(sequence, past - 1)
            befores.append(np.zeros_like(own[0]) if before is None else before)
            sequence.seeds = past + stop - start - count, own
            if decodes:
                pages, tokens = batch.pages[..., index, :], batch.tokens[start:stop].tolist()
                shifted = [befores[-1], *own[:-1]]
                self._backlog.add(sequence, Rows(past, pages, tokens, shifted, sequence.scope))
        if not decodes:
            self.backend.follow(replace(batch, scopes=[s.scope for s in chunks]), np.array(befores))

    def guess(
        self,
        chunks: Mapping[Sequence, SequenceChunk],
        room: Mapping[Sequence, int],
        rivals: Mapping[Sequence, list[float]],
        plain_seconds: float,
        row_cost: float,
    ) -> dict[Sequence, list[Guess]]:
        """For the sequences where it promises more than the `rivals`, the chances of free guesses.

        Verifying a guess costs `row_cost` of the time that an accepted one saves.
        """
        if self._made and all(s in room and len(s.tokens) == n for s, (n, _) in self._made.items()):
            return {s: made[: room[s]] for s, (_, made) in self._made.items()}  # asked again
        self._score()
        price = row_cost + self._step_seconds / plain_seconds
        promise = best_rate(self._unmade.reaches([(0, 0), (0, 1), (0, 1)]), price)
        pays = self.forced or promise > 1
        self._wait -= 1
        if not pays and self._wait > 0:
            return {}
        last = {
            s: Rows(len(s.tokens) - 1, chunks[s].pages, s.tokens[-1:], [seed], s.scope)
            for s, most in islice(room.items(), self.backend.chunk)
            if most
            and (not pays or promise >= best_rate(rivals.get(s, []), row_cost))
            and (seed := _seed(s, len(s.tokens) - 2)) is not None
        }
        if not last:
            return {}
        if not pays:
            self._wait, self._pause = self._pause, min(2 * self._pause, _MAX_PAUSE)
        self._backlog.flush(but=chunks)
        guesses = self._chain(dict(zip(last, self._backlog.take(last), strict=True)), room, price)
        self._made = {sequence: (len(sequence.tokens), made) for sequence, made in guesses.items()}
        return guesses

    def close(self) -> None:
        self._made = {}
        self.backend.close()

    def _score(self) -> None:
        for sequence, (length, guesses) in self._made.items():
            truth = sequence.tokens[length:]
            self.odds.score(guesses, truth)
            self._unmade.score([(token, int(kind >= _CHAINED)) for token, kind in guesses], truth)
            if truth and guesses[0][0] == truth[0]:
                self._pause = max(_FIRST_PAUSE, self._pause // 4)
                self._wait = min(self._wait, self._pause)
        self._made = {}

    def _chain(
        self, rows: dict[Sequence, Rows], room: Mapping[Sequence, int], price: float
    ) -> dict[Sequence, list[Guess]]:
        """Each step of the head adds a guess to all the drafts that are worth lengthening."""
        guesses: dict[Sequence, list[Guess]] = {sequence: [] for sequence in rows}
        while rows:
            started, going_on = perf_counter(), {}
            guessed = self.backend.guess(batch_of(list(rows.values())))
            for (sequence, own), token, confidence, seed in zip(
                rows.items(), *guessed, strict=True
            ):
                made = guesses[sequence]
                made.append((token, kind_of(confidence) + _CHAINED * bool(made)))
                reaches, position = self.odds.reaches(made), own.past + len(own.tokens)
                rate = (1 + sum(reaches)) / (1 + len(made) * price)
                has_page = position % self.pages.page_size > 0  # the next is not the sequence's yet
                has_room = len(made) < min(room[sequence], _MAX_CHAIN)
                if has_page and has_room and reaches[-1] * self._unmade.chances[1] > price * rate:
                    going_on[sequence] = Rows(position, own.pages, [token], [seed], own.scope)
            rows = going_on
            seconds, before = perf_counter() - started, self._step_seconds
            self._step_seconds = min(seconds, before + (min(seconds, 2 * before) - before) / 4)
            self._step_seconds = self._step_seconds or seconds
        return guesses


def _seed(sequence: Sequence, position: int) -> Floats | None:
    """None before the text, and where the cache has served the position."""
    if sequence.seeds is None:
        return None
    first, rows = sequence.seeds
    return rows[position - first] if first <= position < first + len(rows) else None

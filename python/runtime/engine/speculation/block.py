"""Drafts from a head that guesses a block of tokens in one step, as DSpark does.

Its row at a position comes from the model's hidden states there. So it depends on the same tokens
as the model's keys do, and lives in the same pages, like an MTP head's.
"""

from collections.abc import Mapping
from itertools import count
from time import perf_counter

import numpy as np

from runtime.engine.batching import SequenceChunk, build_batch
from runtime.engine.scheduler import Sequence
from runtime.engine.speculation.joint_pages import JointPages
from runtime.engine.speculation.odds import CONFIDENCE_PRIORS, Guess, Odds, best_rate, kind_of
from runtime.graph import Batch
from runtime.graph.backend import BlockHeadBackend, PortablePages

_FIRST_PAUSE, _MAX_PAUSE = 2, 128  # in steps, between tries while the head does not pay


class BlockHead:
    """Stands in for a `Head`, whose methods it has."""

    def __init__(
        self, model: PortablePages, backend: BlockHeadBackend, *, forced: bool = False
    ) -> None:
        self.forced, self._backend = forced, backend
        self.pages = JointPages(model, backend, lambda: None)
        self.odds = Odds(CONFIDENCE_PRIORS)
        self._by_place = Odds([0.7] * backend.block)  # before the head has given its confidence
        self._seconds = 0.0
        self._pause, self._wait = _FIRST_PAUSE, 0
        self._made: dict[tuple[Sequence, int], list[Guess]] = {}  # after so many tokens

    def follow(self, _: Mapping[Sequence, SequenceChunk], batch: Batch) -> None:
        self._backend.note(batch)

    def guess(
        self,
        chunks: Mapping[Sequence, SequenceChunk],
        room: Mapping[Sequence, int],
        rivals: Mapping[Sequence, list[float]],
        plain_seconds: float,
        row_cost: float,
    ) -> dict[Sequence, list[Guess]]:
        if not self._made or any(s not in room or len(s.tokens) != n for s, n in self._made):
            self._score()
            usual = self._by_place.reaches([(0, place) for place in range(self._backend.block)])
            promise = best_rate(usual, row_cost, self._seconds / plain_seconds)
            wanting = [sequence for sequence, most in room.items() if most]
            if self.forced or promise > 1:
                best = max(promise, 1)
                wanting = [s for s in wanting if best >= best_rate(rivals.get(s, []), row_cost)]
            elif not (wanting and self._tries_again()):
                return {}
            if wanting := wanting[: self._backend.chunk // self._backend.block]:
                self._guess({sequence: chunks[sequence] for sequence in wanting})
        return {s: guesses[: room[s]] for (s, _), guesses in self._made.items()}

    def close(self) -> None:
        self._made = {}
        self._backend.close()

    def _tries_again(self) -> bool:
        self._wait -= 1
        if self._wait > 0:
            return False
        self._wait, self._pause = self._pause, min(2 * self._pause, _MAX_PAUSE)
        return True

    def _score(self) -> None:
        for (sequence, length), guesses in self._made.items():
            truth, tokens = sequence.tokens[length:], [token for token, _ in guesses]
            self.odds.score(guesses, truth)
            self._by_place.score(list(zip(tokens, count())), truth)
            if truth[:1] == tokens[:1]:
                self._pause, self._wait = _FIRST_PAUSE, 0
        self._made = {}

    def _guess(self, chunks: dict[Sequence, SequenceChunk]) -> None:
        started = perf_counter()
        logits, confidences = self._backend.blocks(self._batch(chunks))
        blocks = zip(chunks, logits.argmax(axis=2).tolist(), confidences.tolist(), strict=True)
        for sequence, tokens, chances in blocks:
            guesses = zip(tokens, map(kind_of, chances), strict=True)
            self._made[sequence, len(sequence.tokens)] = list(guesses)
        seconds = perf_counter() - started
        self._seconds = min(seconds, 1.25 * self._seconds) or seconds  # a stall is forgotten

    def _batch(self, chunks: dict[Sequence, SequenceChunk]) -> Batch:
        """A block may run into a page that its sequence does not have yet.

        Its own rows go in a cache that outlasts no step, so any page will do that no other block
        is in. Likewise a window's oldest row may be in a page that was let go one token ago: at
        worst that costs a guess.
        """
        size, fillers = self.pages.page_size, [self._backend.filler] * (self._backend.block - 1)
        pool = [each.window for each in self.pages.pools].index(self._backend.window)
        pasts = [len(sequence.tokens) - 1 for sequence in chunks]
        tables = [
            np.pad(chunk.pages[:, : past // size + 1], ((0, 0), (0, 1)))
            for chunk, past in zip(chunks.values(), pasts, strict=True)
        ]
        taken = {int(table[pool, -2]) for table in tables}
        spare = (page for page in range(self.pages.pools[pool].pages) if page not in taken)
        for table, page in zip(tables, spare, strict=False):
            table[pool, -1] = page
        return build_batch(
            [
                SequenceChunk([sequence.tokens[-1], *fillers], past, table, 1 + len(fillers))
                for sequence, past, table in zip(chunks, pasts, tables, strict=True)
            ]
        )

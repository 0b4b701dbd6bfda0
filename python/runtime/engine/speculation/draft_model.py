"""Drafts from a smaller model with the same vocabulary, which always takes its likeliest token."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from runtime.engine.batching import SequenceChunk, build_batch
from runtime.engine.cache.pages import PagePool
from runtime.engine.cache.tables import FreeList, PageTable
from runtime.engine.speculation.odds import CONFIDENCE_PRIORS, Guess, Odds, kind_of
from runtime.errors import ModelError
from runtime.graph.backend import Backend, PartlyFailedError, likeliest

_FIRST_PAUSE, _MAX_PAUSE = 16, 512  # in tokens, between tries while drafting does not pay
_MAX_DIFFERENCE = 0.02  # of a vocabulary: sizes of one family differ in padding and in markers


def check_vocabularies(ours: Sequence[str], drafts: Sequence[str]) -> None:
    same = sum(a == b for a, b in zip(ours, drafts, strict=False))
    if same < (1 - _MAX_DIFFERENCE) * len(ours):
        raise ModelError(
            f"the draft model has another vocabulary: it shares {same} of the model's "
            f"{len(ours)} tokens"
        )


class _FullError(Exception):
    """The draft model's cache has no room for a sequence, which then goes without guesses."""


class DraftModel:
    """Implements `Drafter`, and owns the back end. Guesses stay below `vocab_size`."""

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self.backend = backend
        self.pool = PagePool(backend)
        # Of a recurrent model's slots: one for a sequence's tokens, and one for its guesses.
        self.slot_pairs = FreeList(backend.state_count // 2)
        self.step_seconds = 0.0  # for one guess, lately
        self._vocab_size = min(vocab_size, backend.vocab_size)

    def follow(self, scope: str) -> "_Follower":
        return _Follower(self, scope)

    def close(self) -> None:
        self.backend.close()

    def run(
        self,
        table: PageTable,
        past: int,
        tokens: list[int],
        predict: bool,
        states: tuple[int, int] | None,
    ) -> Guess | None:
        """Computes the tokens without committing them. Raises _FullError if they do not fit."""
        stop = past + len(tokens)
        if stop > self.backend.context or not self.pool.can_reserve(table, stop):
            raise _FullError
        self.pool.reserve(table, stop)
        known = [token if 0 <= token < self._vocab_size else 0 for token in tokens]
        chunk = SequenceChunk(
            known, past, table.filled, predict, states=states, first_read=table.first_read
        )
        started = time.perf_counter()
        logits = self.backend.step(build_batch([chunk]))
        if not predict:
            return None
        token, confidence = likeliest(logits[0, : self._vocab_size])
        if len(tokens) <= 2:
            seconds, before = time.perf_counter() - started, self.step_seconds
            self.step_seconds = (
                before + (min(seconds, 2 * before) - before) / 4 if before else seconds
            )
        return token, kind_of(confidence)


class _Follower:
    def __init__(self, model: DraftModel, scope: str) -> None:
        self.odds = Odds(CONFIDENCE_PRIORS)
        self._model = model
        self._scope = scope
        self._table: PageTable | None = None
        self._pair: int | None = None
        self._ahead: list[int] = []  # guesses computed after the table's end
        self._usual_chance = 0.7  # of a guess that has not been made yet
        self._pause = _FIRST_PAUSE
        self._next_try = 0

    def guess(
        self, tokens: list[int], most: int, token_seconds: float, row_cost: float
    ) -> list[Guess]:
        price = self._model.step_seconds / token_seconds + row_cost  # of a guess, in tokens
        pays = self._usual_chance > price
        if not most or not (pays or len(tokens) >= self._next_try):
            return []
        guesses: list[Guess] = []
        reach = 1.0
        with suppress(_FullError, PartlyFailedError):
            table, guess = self._catch_up(tokens)
            while guess:
                guesses.append(guess)
                token, kind = guess
                chance = self.odds.chances[kind]
                self._usual_chance += (chance - self._usual_chance) / 8
                reach *= chance
                if len(guesses) == most or reach * self._usual_chance <= price:
                    break
                past = table.length + len(self._ahead)
                slots = self._slots(bool(self._ahead), True)
                following = self._model.run(table, past, [token], True, slots)
                self._ahead.append(token)
                guess = following
        if guesses:
            self._pause = _FIRST_PAUSE if pays else min(2 * self._pause, _MAX_PAUSE)
            self._next_try = len(tokens) + self._pause
        return guesses

    def close(self) -> None:
        if self._table:
            self._model.pool.release(self._table)
        if self._pair is not None:
            self._model.slot_pairs.give_back(self._pair)

    def _slots(self, from_guess: bool, to_guess: bool) -> tuple[int, int] | None:
        if self._pair is None:
            return None
        return 2 * self._pair + from_guess, 2 * self._pair + to_guess

    def _catch_up(self, tokens: list[int]) -> tuple[PageTable, Guess | None]:
        """Computes one chunk of what is new, and guesses if that reaches the end."""
        pool, is_recurrent = self._model.pool, self._model.backend.state_count > 0
        if self._table is None:
            match = pool.match([] if is_recurrent else tokens[:-1], self._scope)
            if not pool.can_open(match) or (is_recurrent and not self._model.slot_pairs):
                raise _FullError
            self._table = pool.open(match, [match.known, len(tokens)])
            self._pair = self._model.slot_pairs.take() if is_recurrent else None
        table = self._table
        if not is_recurrent:  # or the right guesses are computed again
            pairs = zip(self._ahead, tokens[table.length : -1], strict=False)
            pool.commit(table, [token for token, _ in takewhile(lambda p: p[0] == p[1], pairs)])
        self._ahead = []
        new = tokens[table.length : table.length + self._model.backend.chunk]
        is_last = table.length + len(new) == len(tokens)
        guess = self._model.run(table, table.length, new, is_last, self._slots(False, False))
        pool.commit(table, new)
        return table, guess

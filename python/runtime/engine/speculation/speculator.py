"""Decides how many guessed tokens a decode step verifies. `Sampler.verify` does the verifying."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from runtime.engine.batching import SequenceChunk
from runtime.engine.scheduler import Sequence
from runtime.engine.speculation.block import BlockHead
from runtime.engine.speculation.head import Head
from runtime.engine.speculation.odds import Guess, Odds, best_rate
from runtime.engine.speculation.step_costs import StepCosts
from runtime.graph.backend import MAX_DRAFT

_MIN_SPEEDUP = 1.04  # expected; below this the estimates' errors outweigh the gain


class Guesser(Protocol):
    """Follows one sequence."""

    odds: Odds

    def guess(
        self, tokens: list[int], most: int, token_seconds: float, row_cost: float
    ) -> list[Guess]:
        """What may follow `tokens`, which only ever grow.

        An accepted guess saves `token_seconds`, and verifying one costs `row_cost` of that.
        """

    def close(self) -> None: ...


class Drafter(Protocol):
    def follow(self, scope: str) -> Guesser:
        """Only guessers of one scope may share cached work."""

    def close(self) -> None: ...


class _Followed(NamedTuple):
    guesser: Guesser
    length: int
    guesses: list[Guess]  # for the tokens after `length`


class _Offer(NamedTuple):
    guesses: list[Guess]
    reaches: list[float]


class Speculator:
    """Only the thread that takes the step calls it."""

    def __init__(
        self,
        drafter: Drafter | None,
        costs: StepCosts,
        max_draft: int = MAX_DRAFT,
        head: Head | BlockHead | None = None,
    ) -> None:
        self.head = head
        self.max_draft = max_draft
        self.costs = costs
        self._drafter = drafter
        self._followed: dict[Sequence, _Followed] = {}

    def draft(
        self, chunks: Mapping[Sequence, SequenceChunk], room: Mapping[Sequence, int], rows: int
    ) -> dict[Sequence, list[int]]:
        """The drafts, of `rows` tokens at most, that promise the most tokens a second.

        `room` has every sequence of the step, and the longest draft that it can use.
        """
        count = len(room)
        offers = self._offers(chunks, {s: min(n, rows, self.max_draft) for s, n in room.items()})
        ranked = [
            (reach, sequence, token)
            for sequence, (guesses, reaches) in offers.items()
            for (token, _), reach in zip(guesses, reaches, strict=True)
            if reach >= _MIN_SPEEDUP - 1
        ]
        ranked.sort(key=lambda item: -item[0])  # stable, so each draft stays in order

        expected, best, best_rows = float(count), count * _MIN_SPEEDUP, 0
        for taken, (reach, _, _) in enumerate(ranked[:rows], 1):
            expected += reach
            if (rate := expected / self.costs.relative(count, count + taken)) > best:
                best, best_rows = rate, taken
        drafts: dict[Sequence, list[int]] = {}
        for _, sequence, token in ranked[:best_rows]:
            drafts.setdefault(sequence, []).append(token)
        if self.head and self.head.forced:
            left_out = [s for s, (guesses, _) in offers.items() if guesses and s not in drafts]
            drafts |= {s: [offers[s].guesses[0][0]] for s in left_out[: rows - best_rows]}
        return drafts

    def close(self) -> None:
        self._followed.clear()
        if self._drafter:
            self._drafter.close()
        if self.head:
            self.head.close()

    def _offers(
        self, chunks: Mapping[Sequence, SequenceChunk], room: dict[Sequence, int]
    ) -> dict[Sequence, _Offer]:
        """Each sequence's guesses, from the source whose guesses promise more tokens."""
        for gone in [sequence for sequence in self._followed if sequence not in room]:
            self._followed.pop(gone).guesser.close()
        count, offers = len(room), {}
        if drafter := self._drafter:
            row_cost = self._row_cost(count, 4)
            for sequence, most in room.items():
                guesser, _, guesses = self._guess(drafter, sequence, most, count, row_cost)
                offers[sequence] = _Offer(guesses, guesser.odds.reaches(guesses))
        if head := self.head:
            row_cost = self._row_cost(count, 2)  # its drafts are shorter, and first rows cheaper
            rivals = {sequence: offer.reaches for sequence, offer in offers.items()}
            made = head.guess(chunks, room, rivals, self.costs.plain_seconds, row_cost)
            for sequence, guesses in made.items():
                reaches = head.odds.reaches(guesses)
                if best_rate(reaches, row_cost) >= best_rate(rivals.get(sequence, []), row_cost):
                    offers[sequence] = _Offer(guesses, reaches)
        return offers

    def _row_cost(self, sequences: int, guesses: int) -> float:
        """Of each of so many more rows, as a share of the time that one token takes."""
        return sequences * (self.costs.relative(sequences, sequences + guesses) - 1) / guesses

    def _guess(
        self, drafter: Drafter, sequence: Sequence, most: int, count: int, row_cost: float
    ) -> _Followed:
        tokens = sequence.tokens
        if last := self._followed.get(sequence):
            if last.length == len(tokens):  # asked again, with no step in between
                return last._replace(guesses=last.guesses[:most])
            guesser = last.guesser
            guesser.odds.score(last.guesses, tokens[last.length :])
        else:
            guesser = drafter.follow(sequence.scope)
        self._followed[sequence] = _Followed(guesser, len(tokens), [])  # in case it fails
        guesses = guesser.guess(tokens, most, self.costs.plain_seconds / count, row_cost)
        self._followed[sequence] = _Followed(guesser, len(tokens), guesses)
        return self._followed[sequence]

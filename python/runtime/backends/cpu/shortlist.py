"""A shorter output matrix for drafts, of which a large vocabulary's would be most of the bytes.

Tokenizers number their commonest tokens first, so it starts as the first rows. Its second half
then gives way to the panels of the tokens that texts use. Others are never guessed.

Each cache scope has panels of its own there, so that no user's text shows in another's speed.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from runtime import _native
from runtime.backends.common.slices import BLOCK, PANEL, Slice, whole_panels
from runtime.graph import Graph, Weight, ops
from runtime.graph.weight import Bytes, Floats

LEAST_ROWS, _MOST_ROWS = 8192, 32768
_SHARE = 3  # a row for so many tokens
_MAX_SCOPES = 256  # whose panels are remembered
_IDLE_GUESSES = 64  # after which a scope gives up its places


def with_shortlist(head: Graph, lent: Container[Weight]) -> Graph:
    """As it is, unless its output matrix is the model's and is much longer."""
    logits = head.outputs["logits"]
    if not isinstance(logits, ops.Linear) or logits.bias or logits.weight not in lent:
        return head
    whole, rows = logits.weight, min(_MOST_ROWS, logits.width // _SHARE // BLOCK * BLOCK)
    if rows < LEAST_ROWS:
        return head
    short = Weight(f"{whole.name}:shortlist", (rows, whole.columns), whole.type, whole.read)
    return Graph(head.outputs | {"logits": replace(logits, weight=short)}, head.context_length)


class Shortlist:
    """Copies packed panels from the `whole` matrix to the `short` one, longest unused first.

    The scopes that are guessing divide its second half equally.
    """

    def __init__(
        self, whole: Weight, short: Weight, packed: Mapping[Slice, _native.Matrix]
    ) -> None:
        self._sources, self._targets = (list(_panels(weight, packed)) for weight in (whole, short))
        self._last_token = whole.rows - 1
        self._panels = list(range(short.rows // PANEL))  # that each place holds
        self._free = range(len(self._panels) // 2, len(self._panels))
        self._used: dict[str, dict[int, None]] = {}  # each scope's panels, the latest last
        self._shares: dict[str, range] = {}
        self._places: dict[str, dict[int, int]] = {}  # in each share, by panel, in the same order
        self._guesses = 0
        self._last_guess: dict[str, int] = {}

    def token(self, row: int) -> int:
        return min(self._panels[row // PANEL] * PANEL + row % PANEL, self._last_token)

    def admit(self, scope: str, tokens: list[int]) -> None:
        used, places = self._used_by(scope), self._places.get(scope)
        for panel in dict.fromkeys([t // PANEL for t in tokens if t // PANEL >= self._free.start]):
            del used[panel if panel in used else next(iter(used))]
            used[panel] = None
            if places:
                if (place := places.pop(panel, None)) is None:
                    self._copy(panel, place := places.pop(next(iter(places))))
                places[panel] = place

    def prepare(self, scopes: Sequence[str]) -> None:
        """Before a guess for these."""
        self._guesses += 1
        latest = self._last_guess | dict.fromkeys(scopes, self._guesses)
        self._last_guess = {s: at for s, at in latest.items() if at > self._guesses - _IDLE_GUESSES}
        if self._last_guess.keys() == self._shares.keys():
            return
        # All is copied anew, so that the time does not tell what lay there.
        size, self._shares, self._places = len(self._free) // len(self._last_guess), {}, {}
        for index, scope in enumerate(self._last_guess):
            share = self._shares[scope] = self._free[index * size : (index + 1) * size]
            panels = list(self._used_by(scope))[len(self._free) - size :]
            self._places[scope] = dict(zip(panels, share, strict=True))
            for panel, place in self._places[scope].items():
                self._copy(panel, place)

    def hide_others(self, scope: str, logits: Floats) -> None:
        if (share := self._shares[scope]) != self._free:
            logits[self._free.start * PANEL : share.start * PANEL] = -np.inf
            logits[share.stop * PANEL :] = -np.inf

    def _used_by(self, scope: str) -> dict[int, None]:
        self._used[scope] = self._used.pop(scope, {}) or dict.fromkeys(reversed(self._free))
        if len(self._used) > _MAX_SCOPES:
            del self._used[next(iter(self._used))]
        return self._used[scope]

    def _copy(self, panel: int, place: int) -> None:
        _panel(self._targets, place)[:] = _panel(self._sources, panel)
        self._panels[place] = panel


def _panels(weight: Weight, packed: Mapping[Slice, _native.Matrix]) -> Iterator[tuple[int, Bytes]]:
    """Each shard's first panel, and its `[panel, byte]`."""
    for part in (part for part in packed if part.weight is weight):
        count = whole_panels(len(part.rows)) // PANEL
        yield part.rows.start // PANEL, _native.packed_view(packed[part]).reshape(count, -1)


def _panel(shards: list[tuple[int, Bytes]], number: int) -> Bytes:
    first, data = next(shard for shard in shards if 0 <= number - shard[0] < len(shard[1]))
    return data[number - first, :]

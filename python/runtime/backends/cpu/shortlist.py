"""A shorter output matrix for drafts, of which a large vocabulary's would be most of the bytes.

Tokenizers number their commonest tokens first, so it starts as the first rows. Its second half
then gives way to the panels of the tokens that texts use. Others are never guessed.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime import _native
from runtime.backends.common.slices import BLOCK, PANEL, Slice, whole_panels
from runtime.graph import Graph, Weight, ops
from runtime.graph.weight import Bytes

LEAST_ROWS, _MOST_ROWS = 8192, 32768
_SHARE = 3  # a row for so many tokens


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
    """Copies packed panels from the `whole` matrix to the `short` one, longest unused first."""

    def __init__(
        self, whole: Weight, short: Weight, packed: Mapping[Slice, _native.Matrix]
    ) -> None:
        self._sources, self._targets = (list(_panels(weight, packed)) for weight in (whole, short))
        self._last_token = whole.rows - 1
        self._panels = list(range(short.rows // PANEL))  # that each place holds
        self._fixed_rows = short.rows // 2
        places = range(self._fixed_rows // PANEL, len(self._panels))
        self._places = {place: place for place in reversed(places)}  # by panel

    def token(self, row: int) -> int:
        return min(self._panels[row // PANEL] * PANEL + row % PANEL, self._last_token)

    def admit(self, tokens: NDArray[np.int32]) -> None:
        for panel in dict.fromkeys([t // PANEL for t in tokens.tolist() if t >= self._fixed_rows]):
            if (place := self._places.pop(panel, None)) is None:
                place = self._places.pop(next(iter(self._places)))
                _panel(self._targets, place)[:] = _panel(self._sources, panel)
                self._panels[place] = panel
            self._places[panel] = place


def _panels(weight: Weight, packed: Mapping[Slice, _native.Matrix]) -> Iterator[tuple[int, Bytes]]:
    """Each shard's first panel, and its `[panel, byte]`."""
    for part in (part for part in packed if part.weight is weight):
        count = whole_panels(len(part.rows)) // PANEL
        yield part.rows.start // PANEL, _native.packed_view(packed[part]).reshape(count, -1)


def _panel(shards: list[tuple[int, Bytes]], number: int) -> Bytes:
    first, data = next(shard for shard in shards if 0 <= number - shard[0] < len(shard[1]))
    return data[number - first, :]

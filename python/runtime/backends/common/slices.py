"""The parts of weights that are packed, and the blocks that they are cut at."""

from __future__ import annotations

from dataclasses import dataclass

from runtime import _native
from runtime.backends.common.formats import format_of
from runtime.graph import Weight
from runtime.graph.weight import BLOCK as BLOCK
from runtime.graph.weight_parts import WeightPart

PANEL = 16  # rows that a packed matrix interleaves


def whole_panels(rows: int) -> int:
    return -(-rows // PANEL) * PANEL


def padded(columns: int) -> int:
    return -(-columns // BLOCK) * BLOCK


@dataclass(frozen=True)
class Slice:
    """Part of a weight, packed in one team's memory. A 2-D weight is a stack of one matrix."""

    weight: Weight
    team: int
    matrices: range
    rows: range
    columns: range

    @classmethod
    def of(cls, weight: Weight, team: int) -> Slice:
        index = tuple(map(range, weight.shape))
        if isinstance(weight, WeightPart):
            index, weight = weight.index, weight.whole
        return cls(weight, team, index[0] if len(index) > 2 else range(1), *index[-2:])

    @property
    def format(self) -> _native.Format:
        return format_of(self.weight)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Matrices, rows, columns, and the columns skipped in the first source block."""
        skipped = self.columns.start % self.format.source_columns
        return len(self.matrices), len(self.rows), len(self.columns), skipped

    @property
    def nbytes(self) -> int:
        return self.format.packed_bytes(*self.shape)

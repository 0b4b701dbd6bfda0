"""The parts of weights that shards hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runtime.graph.weight import Bytes, Weight


@dataclass(frozen=True, eq=False)
class WeightPart(Weight):
    """Reads as floats, since a cut may fall inside a block. Back ends pack it from `whole`."""

    whole: Weight
    index: tuple[range, ...]  # along each axis of `whole`


def part_of(weight: Weight, axis: int, cut: range) -> Weight:
    if len(cut) == weight.shape[axis]:
        return weight
    index = [range(size) for size in weight.shape]
    index[axis] = cut
    columns = slice(index[-1].start, index[-1].stop)

    def read(start: int, stop: int) -> Bytes:
        rows = np.arange(weight.rows).reshape(weight.shape[:-1])[np.ix_(*index[:-1])]
        return _read_rows(weight, np.ravel(rows)[start:stop], columns)

    return WeightPart(weight.name, tuple(map(len, index)), "F32", read, weight, tuple(index))


def rows_of(weight: Weight, runs: Sequence[range]) -> Weight:
    """These rows of a small matrix, one run below the other."""
    rows = np.concatenate(runs)
    shape, every_column = (len(rows), weight.columns), slice(None)
    return Weight(
        weight.name, shape, "F32", lambda a, b: _read_rows(weight, rows[a:b], every_column)
    )


def _read_rows(weight: Weight, rows: np.ndarray, columns: slice) -> Bytes:
    first = int(rows.min())
    span = weight.read_floats(first, int(rows.max()) + 1)
    return np.ascontiguousarray(span[rows - first, columns]).view(np.uint8)

"""Lazy rearrangements of tensors, which leave quantized blocks as they are."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from runtime.errors import ModelError
from runtime.graph.weight import (
    CACHING,
    ONE_OF_MANY,
    Bytes,
    Floats,
    Place,
    Placed,
    Weight,
    block_size,
    lead_bytes,
)

_BYTES_PER_PIECE = 8 << 20
_MAX_THREADS = 8  # more only queue for the interpreter's lock


def pieces(weight: Weight) -> Iterator[Bytes]:
    """All of a tensor, a few megabytes at a time."""
    step = max(1, _BYTES_PER_PIECE // weight.row_bytes)
    for start in range(0, weight.rows, step):
        yield weight.read(start, min(start + step, weight.rows))


def as_float32(source: Weight) -> Weight:
    if source.type == "F32":
        return source

    def convert(start: int, stop: int) -> Bytes:
        return source.read_floats(start, stop).view(np.uint8)

    return computed(source.name, source.shape, "F32", convert, _BYTES_PER_PIECE // 4)


def computed(
    name: str, shape: tuple[int, ...], type_name: str, make: Callable[[int, int], Bytes], task: int
) -> Weight:
    """Rows come from `make(start, stop)`, on several threads and about `task` values at a time."""
    layout = Weight(name, shape, type_name, make)
    step = max(1, task // layout.columns)

    def read(start: int, stop: int) -> Bytes:
        if 0 < stop - start <= step:
            return make(start, stop)
        rows = np.empty((stop - start, layout.row_bytes), np.uint8)

        def fill(first: int) -> None:
            rows[first : first + step] = make(start + first, min(start + first + step, stop))

        if ONE_OF_MANY.get():
            for first in range(0, len(rows), step):
                fill(first)
            return rows
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        with ThreadPoolExecutor(threads, "compute", CACHING.set, (CACHING.get(),)) as pool:
            list(pool.map(fill, range(0, len(rows), step)))
        return rows

    return replace(layout, read=read)


def piecewise(layout: Weight, piece_rows: int, read: Callable[[int, int, int], Bytes]) -> Weight:
    """`layout`, with its rows coming from equal pieces: `read(piece, start, stop)`."""

    def read_rows(start: int, stop: int) -> Bytes:
        piece, first = divmod(start, piece_rows)
        if start < stop and first + stop - start <= piece_rows:
            return read(piece, first, first + stop - start)
        rows = np.empty((stop - start, layout.row_bytes), np.uint8)
        done = 0
        while done < len(rows):
            count = min(piece_rows - first, len(rows) - done)
            rows[done : done + count] = read(piece, first, first + count)
            piece, first, done = piece + 1, 0, done + count
        return rows

    return replace(layout, read=read_rows)


class _Runs(Placed):
    """Equal runs of other tensors' rows. `origin` gives a run's tensor and its first row there."""

    def __init__(
        self, layout: Weight, run_rows: int, origin: Callable[[int], tuple[Weight, int]]
    ) -> None:
        def read(run: int, start: int, stop: int) -> Bytes:
            source, first = origin(run)
            return source.read(first + start, first + stop)

        self._read = piecewise(layout, run_rows, read).read
        self._run_rows, self._origin = run_rows, origin

    def __call__(self, start: int, stop: int) -> Bytes:
        return self._read(start, stop)

    def place(self, start: int, stop: int) -> Place | None:
        run, within = divmod(start, self._run_rows)
        if within + stop - start > self._run_rows:
            return None
        source, first = self._origin(run)
        return source.place(first + within, first + within + stop - start)


def reshaped(weight: Weight, *leading: int) -> Weight:
    """The same rows under other leading axes."""
    if math.prod(leading) != weight.rows:
        expected = (*leading, weight.columns)
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, expected {expected}")
    return replace(weight, shape=(*leading, weight.columns))


def refolded(weight: Weight, *shape: int) -> Weight:
    """The values of a small tensor in F32, in the same order under another shape."""
    if math.prod(shape) != math.prod(weight.shape):
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, expected {shape}")

    def read(start: int, stop: int) -> Bytes:
        return weight.floats().reshape(-1, shape[-1])[start:stop].view(np.uint8)

    return Weight(weight.name, shape, "F32", read)


@cache
def constant(value: float, length: int) -> Weight:
    """A vector that no file holds."""
    row = np.full((1, length), value, np.float32).view(np.uint8)
    return Weight(f"constant {value:g}", (length,), "F32", lambda start, stop: row[start:stop])


def stacked(name: str, parts: Sequence[Weight]) -> Weight:
    """`parts` along a new first axis."""
    first = parts[0]
    for part in parts:
        if (part.shape, part.type) != (first.shape, first.type):
            raise ModelError(f"tensors {first.name} and {part.name} differ in shape or type")
    layout = replace(first, name=name, shape=(len(parts), *first.shape))
    return replace(layout, read=_Runs(layout, first.rows, lambda run: (parts[run], 0)))


def concatenated(name: str, parts: Sequence[Weight]) -> Weight:
    """The rows of all the parts, as one matrix."""
    first = parts[0]
    for part in parts:
        if (part.columns, part.type) != (first.columns, first.type):
            raise ModelError(f"tensors {first.name} and {part.name} differ in shape or type")
    rows = _Concatenation(parts, np.cumsum([0, *(part.rows for part in parts)]))
    return Weight(name, (int(rows.edges[-1]), first.columns), first.type, rows)


@dataclass(frozen=True)
class _Concatenation:
    parts: Sequence[Weight]
    edges: NDArray[np.int64]

    def __call__(self, start: int, stop: int) -> Bytes:
        spans = (np.clip([start, stop], a, b) - a for a, b in pairwise(self.edges))
        pieces = zip(self.parts, spans, strict=True)
        return np.vstack([part.read(int(a), int(b)) for part, (a, b) in pieces if a < b])

    def gather(self, rows: NDArray[np.int64]) -> Bytes:
        found = np.empty((len(rows), self.parts[0].row_bytes), np.uint8)
        for part, places, own in self._by_part(rows):
            found[places] = part.pick(own)
        return found

    def announce(self, rows: NDArray[np.int64]) -> None:
        for part, _, own in self._by_part(rows):
            part.announce(own)

    def _by_part(
        self, rows: NDArray[np.int64]
    ) -> Iterator[tuple[Weight, NDArray[np.bool_], NDArray[np.int64]]]:
        owners = self.edges.searchsorted(rows, side="right") - 1
        for owner in set(owners.tolist()):
            places = owners == owner
            yield self.parts[owner], places, rows[places] - self.edges[owner]


def mapped(weight: Weight, change: Callable[[Floats], Floats], columns: int = 0) -> Weight:
    """A small tensor in F32, with `change` applied to its rows, which may alter their length."""

    def read(start: int, stop: int) -> Bytes:
        rows = change(weight.read_floats(start, stop))
        return np.ascontiguousarray(rows, np.float32).view(np.uint8)

    return Weight(weight.name, (*weight.shape[:-1], columns or weight.columns), "F32", read)


def picked(weight: Weight, order: NDArray[np.intp]) -> Weight:
    """These rows of each matrix, or these values of a vector."""
    if len(weight.shape) == 1:
        return mapped(weight, lambda values: values[:, order], len(order))
    height = weight.shape[-2]

    def read(matrix: int, start: int, stop: int) -> Bytes:
        wanted = matrix * height + order[start:stop]
        first = int(wanted.min())
        return weight.read(first, int(wanted.max()) + 1)[wanted - first]

    shape = (*weight.shape[:-2], len(order), weight.columns)
    return piecewise(replace(weight, shape=shape), len(order), read)


def picked_columns(weight: Weight, order: NDArray[np.intp]) -> Weight:
    """Each row cut into as many equal runs of whole blocks as `order` has, in that order."""
    if weight.columns % (len(order) * block_size(weight.type)[0]):
        raise ModelError(f"the blocks of tensor {weight.name} do not lie within {len(order)} heads")

    def read(start: int, stop: int) -> Bytes:
        scales, blocks = np.hsplit(weight.read(start, stop), [lead_bytes(weight.type)])
        runs = blocks.reshape(stop - start, len(order), -1).take(order, axis=1)
        return np.hstack([scales, runs.reshape(stop - start, -1)])

    return replace(weight, read=read)


def grouped_rows(weight: Weight, sizes: Sequence[int], groups: int) -> list[NDArray[np.intp]]:
    """The rows of each part, in a matrix that repeats parts of these sizes `groups` times."""
    height, expected = weight.shape[-2:][0], groups * sum(sizes)
    if height != expected or min(sizes) < 1:
        raise ModelError(f"tensor {weight.name} has {height} rows, expected {expected}")
    parts = np.split(np.arange(height).reshape(groups, -1), np.cumsum(sizes[:-1]), axis=1)
    return [part.ravel() for part in parts]


def split(weight: Weight, sizes: dict[str, int], groups: int = 1) -> dict[str, Weight]:
    """Cuts each matrix of `weight` between rows, or a vector between values, into named parts.

    With `groups`, the parts repeat that many times, and each gathers its rows from all.
    """
    if len(weight.shape) == 1 or groups > 1:
        parts = zip(sizes, grouped_rows(weight, list(sizes.values()), groups), strict=True)
        return {name: replace(picked(weight, rows), name=name) for name, rows in parts}
    height = weight.shape[-2]
    if sum(sizes.values()) != height or min(sizes.values()) < 1:
        raise ModelError(f"tensor {weight.name} has {height} rows, expected {sum(sizes.values())}")

    def part(name: str, first: int, count: int) -> Weight:
        layout = replace(weight, name=name, shape=(*weight.shape[:-2], count, weight.columns))
        runs = _Runs(layout, count, lambda matrix: (weight, matrix * height + first))
        return replace(layout, read=runs)

    firsts = np.cumsum([0, *sizes.values()]).tolist()
    return {name: part(name, firsts[i], count) for i, (name, count) in enumerate(sizes.items())}


def pairs_made_adjacent(weight: Weight, heads: int, rotated: int) -> Weight:
    """Moves RoPE's pairs from (i, i + rotated / 2) to (2i, 2i + 1) in each head's last rows."""
    if len(weight.shape) == 1:
        return _as_vector(pairs_made_adjacent(_as_column(weight), heads, rotated))
    height = weight.rows // heads
    if weight.rows % heads or rotated % 2 or rotated > height:
        raise ModelError(f"tensor {weight.name} of shape {weight.shape} is not {heads} heads")
    plain = height - rotated

    def read(start: int, stop: int) -> Bytes:
        order = np.arange(height)
        order[plain:] = order[plain:].reshape(2, -1).T.ravel()
        first, last = start - start % height, stop + -stop % height
        wanted = np.arange(start - first, stop - first)
        return weight.read(first, last)[wanted - wanted % height + order[wanted % height]]

    return replace(weight, read=read)


def _as_column(vector: Weight) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        return vector.floats()[start:stop, None].view(np.uint8)

    return Weight(vector.name, (vector.columns, 1), "F32", read)


def _as_vector(column: Weight) -> Weight:
    def read(start: int, stop: int) -> Bytes:
        return column.read(0, column.rows).reshape(1, -1)[start:stop]

    return Weight(column.name, (column.rows,), column.type, read)

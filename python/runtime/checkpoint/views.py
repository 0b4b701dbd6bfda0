"""Lazy rearrangements of whole rows, which leave quantized blocks as they are."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from runtime.errors import ModelError
from runtime.graph.weight import Bytes, Weight

_MAX_THREADS = 8  # more only queue for the interpreter's lock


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

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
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


def reshaped(weight: Weight, *leading: int) -> Weight:
    """The same rows under other leading axes."""
    if math.prod(leading) != weight.rows:
        expected = (*leading, weight.columns)
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, expected {expected}")
    return replace(weight, shape=(*leading, weight.columns))


def stacked(name: str, parts: Sequence[Weight]) -> Weight:
    """`parts` along a new first axis."""
    first = parts[0]
    for part in parts:
        if (part.shape, part.type) != (first.shape, first.type):
            raise ModelError(f"tensors {first.name} and {part.name} differ in shape or type")
    layout = replace(first, name=name, shape=(len(parts), *first.shape))
    return piecewise(layout, first.rows, lambda piece, start, stop: parts[piece].read(start, stop))


def split(weight: Weight, sizes: dict[str, int]) -> dict[str, Weight]:
    """Cuts each matrix of `weight` between rows, or a vector between values, into named parts."""
    if len(weight.shape) == 1:
        parts = split(_as_column(weight), sizes)
        return {name: _as_vector(part) for name, part in parts.items()}
    height = weight.shape[-2]
    if sum(sizes.values()) != height or min(sizes.values()) < 1:
        raise ModelError(f"tensor {weight.name} has {height} rows, expected {sum(sizes.values())}")

    def part(name: str, first: int, count: int) -> Weight:
        def read(matrix: int, start: int, stop: int) -> Bytes:
            return weight.read(matrix * height + first + start, matrix * height + first + stop)

        shape = (*weight.shape[:-2], count, weight.columns)
        return piecewise(replace(weight, name=name, shape=shape), count, read)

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

"""Cuts slices of weights into pieces, each of which one thread reads and packs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from runtime import _native
from runtime.backends.common.mappings import Mappings
from runtime.backends.common.slices import BLOCK, Slice
from runtime.graph.weight import Bytes, Weight

PIECE_BYTES = 3 << 20  # a reader's own buffer holds 4 MiB


class Target(NamedTuple):
    team: int
    matrix: _native.Matrix
    source_bytes: slice  # of each row


@dataclass(frozen=True)
class Band:
    """The same rows of some of a weight's matrices. Slices that differ in columns share a read."""

    weight: Weight
    matrices: range
    rows: range
    first_row: int  # in the targets
    targets: list[Target]
    nbytes: int  # of one matrix
    mappings: Mappings

    @property
    def depth(self) -> int:
        """The matrices that one piece may have."""
        is_whole = len(self.rows) == self.weight.shape[-2]
        return max(1, PIECE_BYTES // self.nbytes) if is_whole else 1

    def pieces(self, wanted: range) -> Iterator["Piece"]:
        """`wanted` counts from the band's first matrix."""
        depth = self.depth
        return (Piece(self, at, min(depth, wanted.stop - at)) for at in wanted[::depth])


class Piece(NamedTuple):
    band: Band
    first: int
    matrices: int

    @property
    def team(self) -> int:
        return self.band.targets[self.first % len(self.band.targets)].team

    @property
    def nbytes(self) -> int:
        return self.matrices * self.band.nbytes

    def load(self, join: Callable[[int], None]) -> None:
        """`join` moves the thread to a team, so that pages are first touched on their own node."""
        band, height = self.band, len(self.band.rows)
        start = band.matrices[self.first] * band.weight.shape[-2] + band.rows.start
        turn = self.first % len(band.targets)

        def pack(rows: Bytes) -> None:
            stack = rows.reshape(self.matrices, height, -1)
            for team, matrix, columns in band.targets[turn:] + band.targets[:turn]:
                join(team)
                _native.pack(matrix, self.first, band.first_row, stack[:, :, columns])

        join(self.team)
        band.mappings.use(band.weight, start, start + self.matrices * height, pack)


def bands_of(parts: Iterable[tuple[Slice, _native.Matrix]], mappings: Mappings) -> list[Band]:
    alike: dict[tuple[Weight, range, range], list[Target]] = defaultdict(list)
    for part, matrix in parts:
        target = Target(part.team, matrix, source_bytes(part))
        alike[part.weight, part.matrices, part.rows].append(target)
    bands = []
    for (weight, matrices, rows), targets in alike.items():
        count = -(-len(rows) * weight.row_bytes // PIECE_BYTES)
        height = -(-len(rows) // (count * BLOCK)) * BLOCK
        for first in range(0, len(rows), height):
            own = rows[first : first + height]
            nbytes = len(own) * weight.row_bytes
            bands.append(Band(weight, matrices, own, first, targets, nbytes, mappings))
    return bands


def source_bytes(part: Slice) -> slice:
    columns, size = part.format.source_columns, part.format.source_bytes
    first, end = part.columns.start // columns * size, -(-part.columns.stop // columns) * size
    if lead := part.format.source_lead_bytes:  # a row's scale comes before its blocks
        return slice(0, lead + end)
    return slice(first, end)

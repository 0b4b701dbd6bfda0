"""Where packed weights live in host memory, and which of them are loaded."""

from collections.abc import Iterable

from runtime import _native
from runtime.backends.common import loading
from runtime.backends.common.formats import codebook_of
from runtime.backends.common.hardware import ANY_NODE, node_of, start_pool
from runtime.backends.common.slices import Slice
from runtime.machine import Machine, Team
from runtime.progress import Progress


class WeightStore:
    """Owns the pool that packs weights, and each team's arena. Calls must not overlap."""

    def __init__(self, machine: Machine, teams: list[Team]) -> None:
        self.pool = start_pool(machine, teams)
        self.arenas = [_native.Arena(node_of(team)) for team in teams]
        self._matrices: dict[Slice, _native.Matrix] = {}
        self._missing: dict[Slice, set[int]] = {}

    def matrix(self, part: Slice) -> _native.Matrix:
        """A slice's place in its team's arena. It takes no memory until it is loaded."""
        if part not in self._matrices:
            self._matrices[part] = _reserve(part, self.arenas[part.team])
            self._missing[part] = set(part.matrices)
        return self._matrices[part]

    def missing(self, part: Slice) -> set[int]:
        """The matrices of a stack that are not loaded."""
        self.matrix(part)
        return self._missing[part]

    def load(
        self, parts: Iterable[Slice], progress: Progress | None = None, only: set[int] | None = None
    ) -> None:
        """Loads what these slices lack: of each stack, `only` those matrices."""
        runs = [
            (part, run)
            for part in dict.fromkeys(parts)
            for run in _runs(self.missing(part) if only is None else self.missing(part) & only)
        ]
        loading.load_weights(self.pool, self._matrices, runs, progress)
        for part, run in runs:
            self._missing[part].difference_update(run)

    def packed_once(self, part: Slice) -> _native.Matrix:
        """A loaded copy whose memory goes with it, on its way to a device."""
        matrix = _reserve(part, _native.Arena(ANY_NODE))
        loading.load_weights(self.pool, {part: matrix}, [(part, part.matrices)], None)
        return matrix


def _reserve(part: Slice, arena: _native.Arena) -> _native.Matrix:
    return _native.Matrix(arena, part.format, *part.shape, codebook_of(part.weight.type))


def _runs(numbers: set[int]) -> list[range]:
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    stops = sorted(n + 1 for n in numbers if n + 1 not in numbers)
    return list(map(range, starts, stops))

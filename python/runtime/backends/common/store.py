"""Where packed weights live in host memory, and which of them are loaded."""

from collections.abc import Iterable

from runtime import _native
from runtime.backends.common.disk import USABLE_SHARE, choose_caching
from runtime.backends.common.formats import codebook_of
from runtime.backends.common.hardware import ANY_NODE, node_of, start_pool
from runtime.backends.common.loading import Band, bands_of
from runtime.backends.common.mappings import Mappings
from runtime.backends.common.readers import Job, Readers
from runtime.backends.common.slices import Slice
from runtime.graph import Weight
from runtime.machine import Machine, Team
from runtime.progress import Progress


class WeightStore:
    """Owns the pool, the readers and each team's arena. Calls must not overlap.

    `weights` are all that will be read. They decide whether the page cache keeps their files.
    """

    def __init__(self, machine: Machine, teams: list[Team], weights: Iterable[Weight] = ()) -> None:
        self.pool = start_pool(machine, teams)
        self.arenas = [_native.Arena(node_of(team)) for team in teams]
        self.readers = Readers(teams)
        self.readers.caching = choose_caching(list(dict.fromkeys(weights)), machine)
        self._teams, self._may_map = teams, not machine.limit
        self._confined = [_native.Arena(node_of(team), confined=True) for team in teams]
        self._reserved = [0] * len(teams)
        self._matrices: dict[Slice, _native.Matrix] = {}
        self._loaded: set[Slice] = set()

    def matrix(self, part: Slice) -> _native.Matrix:
        """A slice's place on its team's node. It takes no memory until it is loaded."""
        if part not in self._matrices:
            self._matrices[part] = reserve(part, self._arena_for(part.team, part.nbytes))
        return self._matrices[part]

    def mappings(self) -> Mappings:
        """For one load. Its files are unmapped when it is dropped."""
        return Mappings(self._may_map)

    def slots(self, team: int, count: int, nbytes: int) -> _native.Slots:
        return _native.Slots(self._arena_for(team, count * nbytes), count, nbytes)

    def share_slots(self, part: Slice, slots: _native.Slots, offset: int) -> None:
        """Gives a stack no place of its own, but `offset` in whichever slots it is moved to."""
        codebook = codebook_of(part.weight.type)
        self._matrices[part] = slots.matrix(offset, part.format, *part.shape, codebook)

    def load(self, parts: Iterable[Slice], progress: Progress | None = None) -> None:
        wanted = {part: self.matrix(part) for part in parts if part not in self._loaded}
        self._read(bands_of(wanted.items(), self.mappings()), progress)
        self._loaded.update(wanted)

    def packed_once(self, part: Slice) -> _native.Matrix:
        """A loaded copy whose memory goes with it, on its way to a device."""
        matrix = reserve(part, _native.Arena(ANY_NODE))
        self._read(bands_of([(part, matrix)], self.mappings()), None)
        return matrix

    def _arena_for(self, team: int, nbytes: int) -> _native.Arena:
        """Cached files make way on the node, unless it could not hold the weights even so.

        A confined page that finds no room is fatal.
        """
        self._reserved[team] += nbytes
        fits = self._reserved[team] <= USABLE_SHARE * self._teams[team].available_memory
        return (self._confined if fits else self.arenas)[team]

    def _read(self, bands: list[Band], progress: Progress | None) -> None:
        job = Job(piece for band in bands for piece in band.pieces(range(len(band.matrices))))
        if total := sum(piece.nbytes for piece in job.waiting):
            self.readers.run(
                job, lambda: progress("Loading", job.bytes_done, total) if progress else None
            )


def reserve(part: Slice, arena: _native.Arena) -> _native.Matrix:
    return _native.Matrix(arena, part.format, *part.shape, codebook_of(part.weight.type))

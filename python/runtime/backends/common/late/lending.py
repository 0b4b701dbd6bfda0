"""Lends a step the experts that are in the page cache but not packed yet."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from runtime import _native
from runtime.backends.common.loading import source_bytes
from runtime.backends.common.mappings import Mappings
from runtime.backends.common.slices import Slice
from runtime.errors import ModelError
from runtime.graph.weight import Mappable

# Steps that take an expert from its file. By then the slower reads have cost about as much as
# packing it, so a server that is never idle still loads the experts that it uses.
MAX_LOANS = 32
_SECONDS_TRUSTED = 10.0  # for which an expert that was cached is taken to be still


class _Source(NamedTuple):
    """One weight's experts."""

    file: Mappable
    mapping: _native.FileMapping
    offsets: list[int]
    nbytes: int  # of one


class Lender:
    """Of one layer. It lends nothing unless every matrix lies in a file as the packers take it."""

    def __init__(
        self, mappings: Mappings, stacks: Sequence[Slice], matrices: Sequence[_native.Matrix]
    ) -> None:
        sources = {part.weight: _source_of(part, mappings) for part in stacks}
        self._sources = list(filter(None, sources.values())) if all(sources.values()) else []
        self._loans = [0] * len(stacks[0].matrices)
        self._mappings, self._trusted_until = mappings, [0.0] * len(self._loans)
        self._step, self._answers = 0, dict[int, bool]()
        for part, matrix in zip(stacks, matrices, strict=True):
            if self._sources and (source := sources[part.weight]):
                stride = part.weight.row_bytes
                columns = range(stride)[source_bytes(part)]
                first = part.rows.start * stride + columns.start
                offsets = [offset + first for offset in source.offsets]
                _native.lend(matrix, source.mapping, offsets, stride, len(columns))

    def can_lend(self, expert: int) -> bool:
        if not self._sources or self._loans[expert] >= MAX_LOANS:
            return False
        if (now := time.monotonic()) >= self._trusted_until[expert]:
            with suppress(RuntimeError):  # which a read will report
                if all(s.mapping.is_cached(s.offsets[expert], s.nbytes) for s in self._sources):
                    self._trusted_until[expert] = now + _SECONDS_TRUSTED
        return now < self._trusted_until[expert]

    def lend(self, experts: list[int], step: int) -> list[int]:
        """Those of them that can be. All the shards of a step get one answer, and count once."""
        if step != self._step:
            self._step, self._answers = step, {}
            if not all(self._mappings.of(source.file) for source in self._sources):
                self._sources = []
        for expert in experts:
            if expert not in self._answers:
                self._answers[expert] = is_lent = self.can_lend(expert)
                self._loans[expert] += is_lent
        return [expert for expert in experts if self._answers[expert]]

    def fault_of(self, expert: int) -> ModelError | None:
        """After a step: why what it read of this expert may not have been the file's bytes."""
        try:
            for source in self._sources:
                with source.file.reporting():
                    source.mapping.check(source.offsets[expert], source.nbytes)
        except ModelError as error:
            return error
        return None


def _source_of(part: Slice, mappings: Mappings) -> _Source | None:
    weight, height = part.weight, part.weight.shape[-2]
    places = [weight.place(index * height, (index + 1) * height) for index in part.matrices]
    files = {place and place.file for place in places}
    if len(files) > 1 or not (file := files.pop()) or not (mapping := mappings.of(file)):
        return None
    offsets = [place.offset for place in places if place]
    return _Source(file, mapping, offsets, height * weight.row_bytes)

"""Uses the bytes of weights where the page cache has them, without a copy."""

from collections.abc import Callable
from contextlib import suppress

from runtime import _native
from runtime.graph.weight import CACHING, Bytes, Mappable, Weight


class Mappings:
    """Maps each file at its first use. Whatever goes wrong here is left for a read to report.

    Mapped pages count as the process's own, so there are none unless `is_allowed`.
    """

    def __init__(self, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self._files: dict[Mappable, _native.FileMapping | None] = {}

    def of(self, file: Mappable) -> _native.FileMapping | None:
        if self._is_allowed and file not in self._files:
            return self._files.setdefault(file, file.map())
        return self._files.get(file)

    def use(self, weight: Weight, start: int, stop: int, use: Callable[[Bytes], None]) -> None:
        """Calls `use` with these rows, and again if the first were not the file's."""
        if (place := weight.place(start, stop)) and (mapping := self.of(place.file)):
            span = place.offset, (stop - start) * weight.row_bytes
            with suppress(RuntimeError):
                if mapping.is_cached(*span):
                    use(mapping.view(*span))
                    mapping.check(*span)
                    return mapping.release(*span, CACHING.get())
        return use(weight.read(start, stop))

    def are_sound(self) -> bool:
        """Whether all that was read from them so far was the files' own bytes."""
        return not self._unsound()

    def drop_unsound(self) -> None:
        for file in self._unsound():
            self._drop(file)

    def close(self) -> None:
        self._is_allowed = False
        for file in list(self._files):
            self._drop(file)

    def _unsound(self) -> list[Mappable]:
        unsound = []
        for file, mapping in list(self._files.items()):
            try:
                if mapping:
                    mapping.check(0, file.size)
            except RuntimeError:
                unsound.append(file)
        return unsound

    def _drop(self, file: Mappable) -> None:
        if mapping := self._files[file]:
            mapping.close()
        self._files[file] = None

"""Writing a file under a temporary name, so that only a whole one ever has its own."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from runtime.errors import ModelError


@dataclass(frozen=True)
class PartialFile:
    target: Path
    path: Path
    file: BinaryIO  # appends, after whatever an earlier attempt left

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def expect_room(self, total: int) -> None:
        needed, free = total - self.size, shutil.disk_usage(self.path).free
        if needed > free:
            raise ModelError(f"{needed:,} bytes of disk are needed, but only {free:,} are free")

    def finish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.path.replace(self.target)

    def is_in_place(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.file.fileno()), self.path.stat())
        return False


@contextmanager
def partial_file(target: Path, *, resumable: bool = False) -> Iterator[PartialFile]:
    """Waits for any other process that is writing `target`. Unfinished work is removed."""
    path = target.with_name(target.name + ".partial")
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            partial = PartialFile(target, path, file)
            if not partial.is_in_place():  # the lock's last holder renamed or removed it
                continue
            try:
                yield partial
            finally:
                if partial.is_in_place() and not (resumable and partial.size):
                    path.unlink()
            return

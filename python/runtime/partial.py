"""Writing a file or folder under a temporary name, so that only a whole one ever has its own."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from runtime.errors import ModelError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def expect_room(place: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(place).free):
        raise ModelError(f"{needed:,} bytes of disk are needed, but only {free:,} are free")


@dataclass(frozen=True)
class PartialFile:
    target: Path
    path: Path
    file: BinaryIO  # appends, after whatever an earlier attempt left

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def expect_room(self, total: int) -> None:
        expect_room(self.path, total - self.size)

    def finish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.path.replace(self.target)

    def is_in_place(self) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.file.fileno()), self.path.stat())
        return False


def partial_path(target: Path) -> Path:
    return target.with_name(target.name + ".partial")


def _lock(file: BinaryIO) -> None:
    """Goes on without a lock where there are none, as on some mounts of Lustre and NFS."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


@contextmanager
def partial_file(target: Path) -> Iterator[PartialFile]:
    """Waits for any other process that is writing `target`. Unfinished work is removed."""
    path = partial_path(target)
    while True:
        with path.open("ab") as file:
            _lock(file)
            partial = PartialFile(target, path, file)
            if not partial.is_in_place():  # the lock's last holder renamed or removed it
                continue
            try:
                yield partial
            finally:
                if partial.is_in_place():
                    path.unlink()
            return


@contextmanager
def partial_folder(target: Path) -> Iterator[Path]:
    """A folder that becomes `target` if all goes well. It replaces nothing but an empty one."""
    target = target.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ModelError("the output exists already; name a new or empty folder")
    with tempfile.TemporaryDirectory(".partial", f"{target.name}.", target.parent) as private:
        (folder := Path(private) / target.name).mkdir()  # with the usual permissions
        yield folder
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        folder.replace(target)

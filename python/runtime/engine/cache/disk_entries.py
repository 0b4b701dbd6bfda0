"""The folder of the disk cache: one checksummed file for each page, of any model.

Processes share it without locks. A file appears whole, by a rename, and never changes; any file
may vanish at any time. Its modification time is its last use. Nothing is synced, since the
checksum also catches what a power cut leaves.
"""

import os
import re
import shutil
import struct
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import xxhash

from runtime.graph.weight import Bytes

VERSION = 1
_MAGIC = b"HRPREFIX"
_HEADER = struct.Struct("<8sI32sQ16s")  # magic, version, key, and the page's length and XXH3-128
_OURS = re.compile(r"[0-9a-f]{64}\.page|\w+\.page-partial")
_ABANDONED_NS = 60 * 10**9  # a partial file this old has lost its writer
_LEFT_FREE = 1 << 30  # of the disk, or a tenth of a small one
_SWEEPS_PER_FILL = 16


def _header(key: bytes, image: Bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, key, len(image), xxhash.xxh3_128_digest(image.data))


class Entries:
    """Keys are 32 bytes. One thread may read while another writes."""

    def __init__(self, folder: Path, limit: int) -> None:
        """Raises OSError if the folder cannot be made, or made private."""
        self.folder = folder.absolute()
        self._limit = limit
        self._room = 0  # what may be written before the folder is measured again
        self._make_private_folder()

    def has(self, key: bytes) -> bool:
        return os.access(self._path(key), os.R_OK)

    def read(self, key: bytes, image: Bytes) -> bool:
        """Whether `image` now holds the page. A damaged entry is removed, to be written again."""
        with suppress(OSError):
            with self._path(key).open("rb") as file:
                header, length = file.read(_HEADER.size), file.readinto(image.data)
            if length == len(image) and header == _header(key, image):
                return True
            self._path(key).unlink()
        return False

    def peek(self, key: bytes, count: int) -> bytes:
        """The first bytes of what `read` would give, unchecked; none without an entry."""
        with suppress(OSError), self._path(key).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), count, _HEADER.size)
        return b""

    def touch(self, key: bytes, used_ns: int) -> bool:
        """Records a use, and says whether the entry exists."""
        try:
            os.utime(self._path(key), ns=(used_ns, used_ns))
        except FileNotFoundError:
            return False
        return True

    def make_room(self, image: Bytes, used_ns: int) -> bool:
        """For one entry, at the cost only of those last used before `used_ns`."""
        needed = _HEADER.size + len(image)
        if self._room < needed or not self.folder.exists():
            self._make_private_folder()
            self._room = self._sweep(needed, used_ns)
        return self._room >= needed

    def write(self, key: bytes, image: Bytes, used_ns: int) -> None:
        self._room -= _HEADER.size + len(image)
        descriptor, name = tempfile.mkstemp(".page-partial", dir=self.folder)  # for its owner alone
        partial = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_header(key, image))
                file.write(image.data)
            with suppress(FileNotFoundError):  # cleared meanwhile
                partial.replace(self._path(key))
            self.touch(key, used_ns)
        finally:
            partial.unlink(missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()}.page"

    def _make_private_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.folder.stat()
        if status.st_uid != os.geteuid():
            raise OSError("the folder belongs to another user")
        if status.st_mode & 0o077:
            self.folder.chmod(0o700)

    def _sweep(self, needed: int, used_ns: int) -> int:
        """Removes the longest unused entries until there is some room, and says how much."""
        files, now = [], time.time_ns()
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if not _OURS.fullmatch(entry.name) or not entry.is_file():
                    continue
                status = entry.stat()
                if entry.name.endswith("partial") and status.st_mtime_ns < now - _ABANDONED_NS:
                    Path(entry).unlink()
                    continue
                # A date far ahead, from a clock that was wrong, must not keep an entry for ever.
                used = status.st_mtime_ns if status.st_mtime_ns < now + _ABANDONED_NS else 0
                files.append((used, status.st_size, entry.path))
        disk = shutil.disk_usage(self.folder)
        held = sum(size for _, size, _ in files)
        room = min(self._limit - held, disk.free - min(_LEFT_FREE, disk.total // 10))
        wanted = max(needed, (held + room) // _SWEEPS_PER_FILL)
        for used, size, path in sorted(files):
            if room >= wanted or used >= used_ns:
                break
            Path(path).unlink(missing_ok=True)
            room += size
        return min(room, wanted)

"""The prefix cache's second level, which outlives the process.

Only full pages are kept. A page's key is a hash of its tokens and of the key before it, and the
chain starts from everything else that the page depends on, so an entry is either right or unfound.
A window pool has entries of its own, for those pages that were still in memory when it was saved.
"""

import hashlib
import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from runtime.engine.cache.disk_entries import VERSION, Entries
from runtime.engine.cache.tables import Page, WindowPage
from runtime.graph.backend import PortablePages
from runtime.graph.weight import Bytes

_MAX_QUEUED = 256  # texts; behind a slow disk the oldest are dropped
# Each page counts as used a little before the one that it continues, so that ends go first.
_AGE_STEP_NS = 1000


class DiskCache:
    """`identity` names the model and the code. Raises OSError if the folder is unusable."""

    def __init__(self, pages: PortablePages, identity: str, folder: Path, limit: int) -> None:
        self.pages = pages
        layout = [(p.window, size) for p, size in zip(pages.pools, pages.page_bytes, strict=True)]
        self._origin = (VERSION, identity, pages.numerics, pages.page_size, layout)
        self._entries = Entries(folder, limit)
        self._loaded = [np.empty(size, np.uint8) for size in pages.page_bytes]
        self._saved = [np.empty(size, np.uint8) for size in pages.page_bytes]
        self._lock = threading.Lock()
        self._queue: deque[tuple[str, list[Page]]] = deque(maxlen=_MAX_QUEUED)
        self._writer: threading.Thread | None = None  # lives while there is something to write
        self._epoch = 0  # pages queued in an earlier one are void
        self._has_warned = False

    def find(self, scope: str, tokens: list[int], first: int) -> list[bytes]:
        """The keys of the text's pages from number `first` to the last place where it can go on."""
        size, has = self.pages.page_size, self._entries.has
        texts = (tokens[stop - size : stop] for stop in range(size, len(tokens) + 1, size))
        keys = list(takewhile(has, islice(self._keys(scope, texts), first, None)))
        while keys and not all(
            slot < first or has(_in_pool(keys[slot - first], number))
            for number, pool in enumerate(self.pages.pools)
            if pool.window
            for slot in reversed(pool.slots_seen((first + len(keys)) * size, size))
        ):
            keys.pop()
        return keys

    def read(self, key: bytes, pools: list[int]) -> list[Bytes] | None:
        """A page in each of those pools, valid until the next call; None if any is unreadable."""
        if all(self._entries.read(_in_pool(key, pool), self._loaded[pool]) for pool in pools):
            return [self._loaded[pool] for pool in pools]
        return None

    def save(self, scope: str, pages: list[Page]) -> None:
        """Has a text's full pages written in the background, unless they leave memory first."""
        if not pages:
            return
        with self._lock:
            self._queue.append((scope, pages))
            if self._writer is None:
                writer = threading.Thread(target=self._write_queue, name="disk", daemon=False)
                with suppress(RuntimeError):  # no thread can be started, as at exit
                    writer.start()
                    self._writer = writer

    def abandon(self) -> None:
        """Forgets what has not been written, as its memory is about to be reused."""
        with self._lock:
            self._queue.clear()
            self._epoch += 1

    def flush(self) -> None:
        while writer := self._writer:
            writer.join()

    def close(self) -> None:
        """Finishes writing; after an interrupt, only the page in hand."""
        try:
            self.flush()
        finally:
            self.abandon()
            self.flush()

    def _keys(self, scope: str, texts: Iterable[list[int]]) -> Iterator[bytes]:
        key = hashlib.sha256(ascii((self._origin, scope)).encode()).digest()
        for tokens in texts:
            yield (key := hashlib.sha256(key + array("q", tokens).tobytes()).digest())

    def _write_queue(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._writer = None
                    return
                (scope, pages), epoch = self._queue.popleft(), self._epoch
            try:
                self._write(scope, pages, epoch)
            except Exception as error:
                if not self._has_warned:
                    warn_unusable(self._entries.folder, error)
                self._has_warned = True

    def _write(self, scope: str, pages: list[Page], epoch: int) -> None:
        keys, now = self._keys(scope, (page.tokens for page in pages)), time.time_ns()
        missing: list[tuple[Page | WindowPage, int, bytes, int]] = []
        # Those that exist are all marked as used before any is evicted.
        for page, key, used in zip(pages, keys, range(now, 0, -_AGE_STEP_NS), strict=False):
            for pool in range(len(self.pages.pools)):
                part, name = page.windows.get(pool) if pool else page, _in_pool(key, pool)
                if not self._entries.touch(name, used) and part:
                    missing.append((part, pool, name, used))
        for part, pool, key, used in missing:
            image = self._saved[pool]
            if not part.discarded:
                if not self._entries.make_room(image, used):
                    return
                self.pages.read_page(part.index, image, pool)
            # Steps go on meanwhile. A full page never changes, so if it is still there all is well.
            is_gone = part.discarded
            if epoch != self._epoch or (is_gone and not pool):
                return
            if not is_gone:
                self._entries.write(key, image, used)


def _in_pool(key: bytes, pool: int) -> bytes:
    return hashlib.sha256(key + b"pool %d" % pool).digest() if pool else key


def warn_unusable(folder: Path, error: Exception) -> None:
    cause = getattr(error, "strerror", None) or error
    logging.getLogger("runtime").warning("warning: cannot keep prompts in %s: %s", folder, cause)

"""The prefix cache's second level, which outlives the process.

Only full pages are kept. A page's key is a hash of its tokens and of the key before it, and the
chain starts from everything else that the page depends on, so an entry is either right or unfound.
"""

import hashlib
import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from runtime.engine.cache.disk_entries import VERSION, Entries
from runtime.engine.cache.pages import Page
from runtime.graph.backend import PortablePages
from runtime.graph.weight import Bytes

_MAX_QUEUED = 256  # texts; behind a slow disk the oldest are dropped
# Each page counts as used a little before the one that it continues, so that ends go first.
_AGE_STEP_NS = 1000


class DiskCache:
    """`identity` names the model and the code. Raises OSError if the folder is unusable."""

    def __init__(
        self, pages: PortablePages, page_size: int, identity: str, folder: Path, limit: int
    ) -> None:
        self.pages = pages
        self._page_size = page_size
        self._origin = (VERSION, identity, pages.numerics, page_size, pages.page_bytes)
        self._entries = Entries(folder, limit, pages.page_bytes)
        self._loaded = np.empty(pages.page_bytes, np.uint8)
        self._saved = np.empty(pages.page_bytes, np.uint8)
        self._lock = threading.Lock()
        self._queue: deque[tuple[str, list[Page]]] = deque(maxlen=_MAX_QUEUED)
        self._writer: threading.Thread | None = None  # lives while there is something to write
        self._epoch = 0  # pages queued in an earlier one are void
        self._has_warned = False

    def load(self, scope: str, tokens: list[int], first: int) -> Iterator[Bytes]:
        """The text's pages from number `first` on, while the disk has them, in one buffer."""
        size = self._page_size
        texts = (tokens[stop - size : stop] for stop in range(size, len(tokens) + 1, size))
        for key in islice(self._keys(scope, texts), first, None):
            if not self._entries.read(key, self._loaded):
                return
            yield self._loaded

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
        dated = zip(pages, keys, range(now, 0, -_AGE_STEP_NS), strict=False)
        # Those that exist are all marked as used before any is evicted.
        missing = [
            (page, key, used) for page, key, used in dated if not self._entries.touch(key, used)
        ]
        for page, key, used in missing:
            if page.discarded or not self._entries.make_room(used):
                return
            self.pages.read_page(page.index, self._saved)
            # Steps go on meanwhile. A full page never changes, so if it is still there all is well.
            if page.discarded or epoch != self._epoch:
                return
            self._entries.write(key, self._saved, used)


def warn_unusable(folder: Path, error: Exception) -> None:
    cause = getattr(error, "strerror", None) or error
    logging.getLogger("runtime").warning("warning: cannot keep prompts in %s: %s", folder, cause)

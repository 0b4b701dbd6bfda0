"""The prefix cache's second level, which outlives the process.

A page's key is a hash of its tokens and of the key before it, and the chain starts from everything
else that the page depends on, so an entry is either right or unfound.
A window pool has entries of its own, for those pages that were still in memory when it was saved.
Where layers skip rows, such an entry starts with its `serves_from`, and a fuller page replaces it.
A recurrent state is an entry too, keyed as the page that it ends in. Only such a page is kept when
it is not full, under the key of its tokens up to there.
"""

import hashlib
import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, count, islice, takewhile
from pathlib import Path

import numpy as np

from runtime.engine.cache.disk_entries import VERSION, Entries
from runtime.engine.cache.states import Snapshot
from runtime.engine.cache.tables import Page, WindowPage
from runtime.graph.backend import PortablePages
from runtime.graph.graph import EVERY_ROW
from runtime.graph.weight import Bytes

_MAX_QUEUED = 256  # texts; behind a slow disk the oldest are dropped
# Each page counts as used a little before the one that it continues, so that ends go first.
_AGE_STEP_NS = 1000
_LEAD = 8  # bytes of a `serves_from`, little-endian


class DiskCache:
    """`identity` names the model and the code. Raises OSError if the folder is unusable."""

    def __init__(self, pages: PortablePages, identity: str, folder: Path, limit: int) -> None:
        self.pages = pages
        self.state_pool = len(pages.pools) if pages.state_count else None
        layout = ([(p.window, p.lookback) for p in pages.pools], list(pages.page_bytes))
        self._origin = (VERSION, identity, pages.numerics, pages.page_size, layout)
        self._entries = Entries(folder, limit)
        self._leads = [_LEAD * bool(pool.lookback) for pool in pages.pools] + [0]  # and states'
        sizes = list(map(sum, zip(self._leads, pages.page_bytes, strict=False)))
        self._loaded = [np.empty(size, np.uint8) for size in sizes]
        self._saved = [np.empty(size, np.uint8) for size in sizes]
        self._lock = threading.Lock()
        self._queue: deque[tuple[str, list[Page], Snapshot | None]] = deque(maxlen=_MAX_QUEUED)
        self._writer: threading.Thread | None = None  # lives while there is something to write
        self._epoch = 0  # pages queued in an earlier one are void
        self._has_warned = False

    def find(
        self, scope: str, tokens: list[int], start: int, first_read: int = EVERY_ROW
    ) -> tuple[list[bytes], int]:
        """The last place after `start` where the text can go on, and the pages' keys up to it."""
        if start >= len(tokens):
            return [], start
        size, has = self.pages.page_size, self._entries.has
        first = start // size
        chain = islice(self._chain(scope, _in_pages(tokens, size)), first, len(tokens) // size + 1)
        before, keys = next(chain), list(takewhile(has, chain))
        for stop in range(min(len(tokens), (first + len(keys) + 1) * size - 1), start, -1):
            whole, extra = stop // size - first, stop % size
            if extra and self.state_pool is None:
                continue
            last = keys[whole - 1] if whole else before
            last = _key_after(last, tokens[stop - extra : stop]) if extra else last
            if self.state_pool is None or (has(_in_pool(last, self.state_pool)) and has(last)):
                found = keys[:whole] + [last] * bool(extra)
                if self._has_windows(found, first, stop, first_read):
                    return found, stop
        return [], start

    def read(self, key: bytes, pools: list[int], first_read: int = EVERY_ROW) -> list[Bytes] | None:
        """A page in each of those pools, valid until the next call; None if any is of no use."""
        for pool in pools:
            is_read = self._entries.read(_in_pool(key, pool), image := self._loaded[pool])
            if (
                not is_read
                or int.from_bytes(image[: self._leads[pool]].data, "little") > first_read
            ):
                return None
        return [self._loaded[pool][self._leads[pool] :] for pool in pools]

    def save(self, scope: str, pages: list[Page], state: Snapshot | None = None) -> None:
        """Has a text's full pages written in the background, unless they leave memory first.

        With the `state` that they lead to, only that and the last page, which need not be full.
        """
        if not pages:
            return
        with self._lock:
            self._queue.append((scope, pages, state))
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

    def _chain(self, scope: str, texts: Iterable[list[int]]) -> Iterator[bytes]:
        """The key of no text, and then that of each page."""
        origin = hashlib.sha256(ascii((self._origin, scope)).encode()).digest()
        return accumulate(texts, _key_after, initial=origin)

    def _has_windows(self, keys: list[bytes], first: int, stop: int, first_read: int) -> bool:
        return all(
            slot < first or self._serves(keys[slot - first], number, first_read)
            for number, pool in enumerate(self.pages.pools)
            if pool.window
            for slot in reversed(pool.slots_seen(stop, self.pages.page_size))
        )

    def _serves(self, key: bytes, pool: int, first_read: int) -> bool:
        if not self._leads[pool]:
            return self._entries.has(_in_pool(key, pool))
        lead = self._entries.peek(_in_pool(key, pool), _LEAD)
        return len(lead) == _LEAD and int.from_bytes(lead, "little") <= first_read

    def _write_queue(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._writer = None
                    return
                (scope, pages, state), epoch = self._queue.popleft(), self._epoch
            try:
                self._write(scope, pages, state, epoch)
            except Exception as error:
                if not self._has_warned:
                    warn_unusable(self._entries.folder, error)
                self._has_warned = True

    def _write(self, scope: str, pages: list[Page], state: Snapshot | None, epoch: int) -> None:
        texts = (
            _in_pages(state.tokens, self.pages.page_size) if state else (p.tokens for p in pages)
        )
        keys, ages = (
            islice(self._chain(scope, texts), 1, None),
            count(time.time_ns(), -_AGE_STEP_NS),
        )
        wanted = list(zip(pages, keys, ages, strict=False))
        missing: list[tuple[Page | WindowPage | Snapshot, int, bytes, int]] = []
        # Those that exist are all marked as used before any is evicted.
        for page, key, used in wanted[-1:] if state else wanted:
            parts: list[Page | WindowPage | Snapshot | None] = [page]
            parts += [page.windows.get(pool) for pool in range(1, len(self.pages.pools))]
            for pool, part in enumerate([*parts, state] if state else parts):
                is_kept = self._entries.touch(name := _in_pool(key, pool), used)
                if is_kept and isinstance(part, WindowPage):
                    is_kept = self._serves(key, pool, part.serves_from)
                if part and not is_kept:
                    missing.append((part, pool, name, used))
        for part, pool, key, used in missing:
            image = self._saved[pool]
            if not part.discarded:
                if not self._entries.make_room(image, used):
                    return
                if (lead := self._leads[pool]) and isinstance(part, WindowPage):
                    image[:lead] = list(part.serves_from.to_bytes(lead, "little"))
                self.pages.read_page(part.index, image[lead:], pool)
            # Steps go on meanwhile. What is saved never changes: if it is still there, all is well.
            is_gone = part.discarded
            if epoch != self._epoch or (is_gone and not pool):
                return
            if not is_gone:
                self._entries.write(key, image, used)


def _in_pages(tokens: list[int], size: int) -> Iterator[list[int]]:
    return (tokens[start : start + size] for start in range(0, len(tokens), size))


def _key_after(key: bytes, tokens: list[int]) -> bytes:
    return hashlib.sha256(key + array("q", tokens).tobytes()).digest()


def _in_pool(key: bytes, pool: int) -> bytes:
    return hashlib.sha256(key + b"pool %d" % pool).digest() if pool else key


def warn_unusable(folder: Path, error: Exception) -> None:
    cause = getattr(error, "strerror", None) or error
    logging.getLogger("runtime").warning("warning: cannot keep prompts in %s: %s", folder, cause)

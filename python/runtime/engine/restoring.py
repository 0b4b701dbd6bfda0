"""Moves a sequence's next pages from the disk cache into memory."""

from collections.abc import Iterator
from threading import Condition

from runtime.engine.cache.disk import DiskCache
from runtime.engine.scheduler import Scheduler, Sequence


def restore(
    sequence: Sequence, scheduler: Scheduler, disk: DiskCache, lock: Condition
) -> Iterator[int]:
    """Yields the tokens gained with each page. `lock` guards the scheduler, and is free for reads.

    Window layers get only the pages that are seen from the end.
    """
    pool, table = scheduler.pool, scheduler.running[sequence]
    usable = sequence.tokens[: sequence.next_logits][: sequence.disk_limit]
    first = table.length // pool.size
    keys = disk.find(sequence.scope, usable, first)
    if keys:
        with lock:
            pool.skip_windows(table, (first + len(keys)) * pool.size)
    for slot, key in enumerate(keys, first):
        numbers = [0, *(number for number, start in table.held_from.items() if start <= slot)]
        if (images := disk.read(key, numbers)) is None:
            break
        start, stop = table.length, (slot + 1) * pool.size
        with lock:
            pool.reserve(table, stop)
        for number, image in zip(numbers, images, strict=True):
            disk.pages.write_page(int(table.indices[number, slot]), image, number)
        with lock:
            if sequence.cached_tokens == start:  # it has computed nothing yet
                sequence.cached_tokens = stop
            scheduler.commit(sequence, usable[start:stop])
        yield stop - start
    if not all(window.is_whole(table) for window in pool.windows):  # a page was damaged or gone
        with lock:
            sequence.disk_limit = table.length
            if sequence.cached_tokens == table.length:
                sequence.cached_tokens = None
            scheduler.suspend(sequence)

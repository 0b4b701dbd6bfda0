"""Moves a sequence's next pages from the disk cache into memory."""

from collections.abc import Iterator
from threading import Condition

from runtime.engine.cache.disk import DiskCache
from runtime.engine.scheduler import Scheduler, Sequence


def restore(
    sequence: Sequence, scheduler: Scheduler, disk: DiskCache, lock: Condition
) -> Iterator[int]:
    """Yields the tokens gained with each page. `lock` guards the scheduler, and is free for reads.

    Window layers get only the pages that are seen from the end. A recurrent state comes last.
    """
    pool, table = scheduler.pool, scheduler.running[sequence]
    usable = sequence.tokens[: sequence.next_logits][: sequence.disk_limit]
    first = table.length // pool.size
    keys, end = disk.find(sequence.scope, usable, table.length, table.first_read)
    if not keys:
        return
    with lock:
        pool.skip_windows(table, end)
    for slot, key in enumerate(keys, first):
        numbers = [0, *(number for number, start in table.held_from.items() if start <= slot)]
        if (images := disk.read(key, numbers, table.first_read)) is None:
            break
        start, stop = table.length, min(end, (slot + 1) * pool.size)
        with lock:
            pool.reserve(table, stop)
        for number, image in zip(numbers, images, strict=True):
            disk.pages.write_page(int(table.indices[number, slot]), image, number)
        with lock:
            if sequence.cached_tokens == start:  # it has computed nothing yet
                sequence.cached_tokens = stop
            scheduler.commit(sequence, usable[start:stop])
        yield stop - start
    can_go_on = all(window.is_whole(table) for window in pool.windows)
    if can_go_on and scheduler.states:
        can_go_on = table.length == end and _restore_state(
            sequence, scheduler, disk, lock, keys[-1]
        )
    if not can_go_on:  # an entry was damaged or gone
        with lock:
            sequence.disk_limit = min(table.length, end - 1)
            if sequence.cached_tokens == table.length:
                sequence.cached_tokens = None
            scheduler.suspend(sequence)


def _restore_state(
    sequence: Sequence, scheduler: Scheduler, disk: DiskCache, lock: Condition, key: bytes
) -> bool:
    assert scheduler.states and sequence.track and disk.state_pool
    if (images := disk.read(key, [disk.state_pool])) is None:
        return False
    with lock:
        _, slot = scheduler.states.slots(sequence.track)
    disk.pages.write_page(slot, images[0], disk.state_pool)
    with lock:
        scheduler.adopt_state(sequence)
    return True

"""The pool of the layers that have one window.

A sequence holds only the pages that its next token can see. Those behind it stay with the prefix
cache's pages until their room is needed, and a text can go on only from where its whole window is
still there. Upper layers may have skipped the rows that an earlier prompt's end did not need. A
text that ends sooner then goes on from further back, and its pages fill in the others.

Eviction is GreedyDual: an idle page expires at the clock plus its worth, the first to expire goes,
and the clock moves to its time. A window that ends at page boundary k is worth the largest power of
two that divides k, so a text's windows thin out evenly with age. Those at its marks are worth more.
"""

from collections.abc import Callable
from dataclasses import replace

from runtime.engine.cache.tables import FreeList, Page, PageTable, WindowPage
from runtime.graph.backend import Pool

_MIN_MARK_WORTH = 32


class WindowPool:
    """`number` is its place among the back end's pools."""

    def __init__(
        self, number: int, pool: Pool, size: int, copy_page: Callable[[int, int, int], None]
    ) -> None:
        self.number = number
        self.pool = pool
        self._size = size
        self._copy_page = copy_page
        self._free = FreeList(pool.pages)
        self._idle: dict[WindowPage, int] = {}  # and when each expires
        self._clock = 0

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def slots_seen(self, length: int) -> range:
        return self.pool.slots_seen(length, self._size)

    def serves(self, path: list[Page], length: int, first_read: int) -> bool:
        """Whether a text can go on after so many of the path's tokens."""
        sees_none = length + self.pool.lookback <= first_read  # of the rows that may be missing
        pages = (path[slot].windows.get(self.number) for slot in self.slots_seen(length))
        return all(page and (sees_none or page.serves_from <= first_read) for page in pages)

    def is_whole(self, table: PageTable) -> bool:
        """Whether the table holds all that its next token sees."""
        return table.held_from[self.number] <= self.slots_seen(table.length).start

    def hold(self, table: PageTable, slot: int) -> None:
        """The slot's page of this pool, or a new one, unless the table is to skip it."""
        if slot < table.held_from[self.number]:
            return
        page = table.pages[slot]
        if held := page.windows.get(self.number):
            self._idle.pop(held, None)
            held.users += 1
        else:
            held = page.windows[self.number] = WindowPage(self._allocate(), page)
        table.indices[self.number, slot] = held.index

    def commit(self, table: PageTable, slot: int) -> None:
        """The table has just added tokens to the slot."""
        if page := table.pages[slot].windows.get(self.number):
            start = slot * self._size
            page.serves_from = self.pool.serves_from(table.first_read, start, table.length)

    def hand_over(self, table: PageTable, slot: int, page: Page) -> None:
        """For a slot in which a page with the same text has replaced `page`."""
        twin = table.pages[slot]
        if theirs := twin.windows.get(self.number):
            if (ours := page.windows.get(self.number)) and ours.serves_from < theirs.serves_from:
                self._fill_in(theirs, ours)
            self.hold(table, slot)
        elif held := page.windows.pop(self.number, None):
            twin.windows[self.number], held.owner = held, twin

    def slide(self, table: PageTable, length: int) -> None:
        """Lets go of what a sequence of that length no longer sees."""
        self._let_go(table, self.slots_seen(length).start)

    def release(self, table: PageTable) -> None:
        """The whole text counts as used now."""
        self._let_go(table, len(table.pages))
        for slot, page in enumerate(table.pages):
            if self.number in page.windows:
                self._renew(table, slot)

    def forget(self, page: Page) -> None:
        if lost := page.windows.pop(self.number, None):
            lost.discarded = True
            self._idle.pop(lost, None)
            self._free.give_back(lost.index)

    def _fill_in(self, page: WindowPage, fuller: WindowPage) -> None:
        """It keeps its place, which running tables name. The disk must not take it half copied."""
        page.discarded = True
        self._copy_page(fuller.index, page.index, self.number)
        filled = replace(page, serves_from=fuller.serves_from, discarded=False)
        page.owner.windows[self.number] = filled
        if page in self._idle:
            self._idle[filled] = self._idle.pop(page)

    def _let_go(self, table: PageTable, stop: int) -> None:
        first = table.held_from[self.number]
        for slot in range(first, min(stop, len(table.pages))):
            table.pages[slot].windows[self.number].users -= 1
            self._renew(table, slot)
        table.held_from[self.number] = max(first, stop)

    def _renew(self, table: PageTable, slot: int) -> None:
        page, size = table.pages[slot].windows[self.number], self._size
        last_boundary = slot + max(1, self.pool.pages_behind(size))  # from which the slot is seen
        page.worth = max(page.worth, 1 << (slot ^ last_boundary).bit_length() - 1)
        for mark in table.marks:
            # From a page earlier too, since the next text often changes the last few tokens.
            if self.slots_seen(mark - size).start <= slot < self.slots_seen(mark).stop:
                page.worth = max(page.worth, _MIN_MARK_WORTH, (mark - table.start) // size)
        if not page.users:
            self._idle[page] = self._clock + page.worth

    def _allocate(self) -> int:
        if not self._free:
            first = min(self._idle, key=self._idle.__getitem__)
            self._clock = self._idle[first]
            self.forget(first.owner)
        return self._free.take()

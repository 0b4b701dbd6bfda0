"""The pools of cache pages, which are also the prefix cache.

Pages that hold tokens form a tree: the path from the root spells the text that a page continues.
A sequence uses every page on its path. Only full pages have children or more than one user, and
a page with no user stays in the tree until its room is needed. Each scope has a tree of its own.
The tree is made of the first pool's pages, and those of the window pools hang on them.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from weakref import WeakValueDictionary

import numpy as np

from runtime.engine.cache.tables import FreeList, Page, PageTable
from runtime.engine.cache.windows import WindowPool
from runtime.graph.backend import PagedCache

_TOKENS = attrgetter("tokens")


@dataclass(frozen=True, slots=True)
class Match:
    """The longest cached start of a text from which it can go on."""

    root: Page
    path: list[Page]  # the last may hold other tokens after `length`
    length: int
    known: int  # tokens that the first pool holds; more than `length` where a window is gone
    first_read: int  # the text's, as in a batch


class PagePool:
    def __init__(self, backend: PagedCache) -> None:
        self.count = backend.pools[0].pages
        self.size = backend.page_size
        self.windows = [
            WindowPool(number, pool, self.size, backend.copy_page)
            for number, pool in enumerate(backend.pools)
            if pool.window
        ]
        self._copy_page = backend.copy_page
        # A root lasts as long as a page or a table leads to it, since scopes are without number.
        self._roots: WeakValueDictionary[str, Page] = WeakValueDictionary()
        self._free = FreeList(self.count)
        # Longest unused first. Paths are released from the end, so the first is always a leaf.
        self._idle: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def max_tables(self, rows: int) -> int:
        """How many can be open without a window pool running out, in steps of so many rows."""
        pools, chunk = (window.pool for window in self._small()), self.pages_for(rows)
        fitting = ((pool.pages - chunk) // pool.pages_per_sequence(self.size) for pool in pools)
        return min(fitting, default=rows)

    def match(self, tokens: list[int], scope: str = "") -> Match:
        """The text's logits are read from the position after `tokens`."""
        match = self._match_tree(tokens, scope)
        served = self._served(match)
        lookback = max((window.pool.lookback for window in self.windows), default=0)
        lost, rest = match.known - served.length, match.first_read - match.known
        if lost >= self.size and rest < min(lost, lookback):
            # The rows are computed again in any case, so let them serve all that part here.
            return self._served(replace(match, first_read=match.known))
        return served

    def shared(self, match: Match) -> int:
        """How many of its whole pages are in use already."""
        return sum(page.users > 0 for page in match.path[: match.length // self.size])

    def can_open(self, match: Match) -> bool:
        """Whether every pool has room for the match and one page more."""
        return self.available > match.length // self.size - self.shared(match) and all(
            window.available > len(window.slots_seen(match.length)) for window in self._small()
        )

    def can_reserve(self, table: PageTable, length: int) -> bool:
        missing = self.pages_for(length) - len(table.pages)
        return missing <= self.available and all(missing <= w.available for w in self.windows)

    def open(self, match: Match, marks: Iterable[int] = ()) -> PageTable:
        """A table that starts with a match made since the pool last changed."""
        whole, extra = divmod(match.length, self.size)
        indices = np.zeros((1 + len(self.windows), self.count), np.int32)
        table = PageTable(indices, match.root, match.length, list(marks), match.first_read)
        # A text that ends a little sooner goes on from here.
        table.marks += (match.first_read - w.pool.lookback for w in self.windows if w.pool.lookback)
        table.held_from = {w.number: w.slots_seen(match.length).start for w in self.windows}
        table.length = whole * self.size
        for page in match.path[:whole]:
            self._append(table, self._use(page))
        if not extra:
            return table
        source = match.path[-1]
        if not source.users and extra == len(source.tokens):
            self._append(table, self._use(source))
            table.length += extra
            return table
        sources = {0: source.index} | {n: page.index for n, page in source.windows.items()}
        self._append(table, self._allocate())
        for number, index in sources.items():
            if (target := int(indices[number, whole])) != index:  # it may just have been evicted
                self._copy_page(index, target, number)
        self.commit(table, source.tokens[:extra])
        return table

    def reserve(self, table: PageTable, length: int) -> None:
        """Makes room for `length` tokens in all. The caller knows that it is available."""
        while len(table.pages) * self.size < length:
            self._append(table, self._allocate())

    def skip_windows(self, table: PageTable, length: int) -> None:
        """The table is about to be filled to `length`, with only the windows seen from there."""
        last = table.length // self.size
        for window in self.windows:
            window.slide(table, length)
            if last < min(len(table.pages), table.held_from[window.number]):
                window.forget(table.pages[last])  # it would lack the rest of the page

    def commit(self, table: PageTable, tokens: list[int]) -> None:
        """Records that the next positions now hold `tokens`, which others may then reuse."""
        done = 0
        while done < len(tokens):
            slot, filled = divmod(table.length, self.size)
            page = table.pages[slot]
            if page.parent is None:
                page.parent = table.pages[slot - 1] if slot else table.root
            else:
                _unlink(page.parent.children, page)
            added = tokens[done : done + self.size - filled]
            page.tokens += added
            insort(page.parent.children, page, key=_TOKENS)
            table.length += len(added)
            done += len(added)
            for window in self.windows:
                window.commit(table, slot)
            # One page for each text keeps the tree unambiguous.
            if len(page.tokens) == self.size and (twin := _superseding(page)):
                table.pages[slot], table.indices[0, slot] = self._use(twin), twin.index
                for window in self.windows:
                    window.hand_over(table, slot, page)
                self._discard(page)
        for window in self.windows:
            window.slide(table, table.length)

    def trim(self, table: PageTable) -> None:
        """Gives back the pages that were reserved and then not needed."""
        while len(table.pages) > self.pages_for(table.length):
            self._discard(table.pages.pop())

    def release(self, table: PageTable) -> None:
        table.marks.append(table.length)
        for window in self.windows:
            window.release(table)
        for page in reversed(table.pages):
            page.users -= 1
            if page.users:
                continue
            if not page.tokens or (len(page.tokens) < self.size and _superseding(page)):
                self._discard(page)
            else:
                self._idle[page] = None

    def _small(self) -> list[WindowPool]:
        """The others have a page for each of the first pool's, and so never run out."""
        return [window for window in self.windows if window.pool.pages < self.count]

    def _served(self, match: Match) -> Match:
        path, length = match.path, match.length
        while not all(window.serves(path, length, match.first_read) for window in self.windows):
            length = (length - 1) // self.size * self.size
        return replace(match, path=path[: self.pages_for(length)], length=length)

    def _match_tree(self, tokens: list[int], scope: str) -> Match:
        path: list[Page] = []
        parent = root = self._roots.setdefault(scope, Page(-1))
        length = 0
        while length == len(path) * self.size < len(tokens):
            wanted = tokens[length : length + self.size]
            at = bisect_right(parent.children, wanted, key=_TOKENS)
            nearest = parent.children[max(0, at - 1) : at + 1]
            shared = {page: common_length(page.tokens, wanted) for page in nearest}
            if not any(shared.values()):
                break
            path.append(parent := max(shared, key=lambda page: (shared[page], len(page.windows))))
            length += shared[parent]
        return Match(root, path, length, length, len(tokens))

    def _append(self, table: PageTable, page: Page) -> None:
        slot = len(table.pages)
        table.indices[0, slot] = page.index
        table.pages.append(page)
        for window in self.windows:
            window.hold(table, slot)

    def _use(self, page: Page) -> Page:
        self._idle.pop(page, None)
        page.users += 1
        return page

    def _allocate(self) -> Page:
        if not self._free:
            self._discard(self._idle.popitem(last=False)[0])
        return Page(self._free.take())

    def _discard(self, page: Page) -> None:
        page.discarded = True
        if page.parent:
            _unlink(page.parent.children, page)
        for window in self.windows:
            window.forget(page)
        self._free.give_back(page.index)


def _unlink(siblings: list[Page], page: Page) -> None:
    del siblings[siblings.index(page, bisect_left(siblings, page.tokens, key=_TOKENS))]


def _superseding(page: Page) -> Page | None:
    """Another page that holds all that this one does."""
    siblings = page.parent.children if page.parent else []
    at, length = bisect_left(siblings, page.tokens, key=_TOKENS), len(page.tokens)
    nearest = siblings[at : at + 2]  # one of them may be the page itself
    return next((p for p in nearest if p is not page and p.tokens[:length] == page.tokens), None)


def common_length(left: list[int], right: list[int]) -> int:
    if left == right:
        return len(left)
    differences = (i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))

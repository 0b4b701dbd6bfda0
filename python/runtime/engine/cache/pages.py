"""The pool of cache pages, which is also the prefix cache.

Pages that hold tokens form a tree: the path from the root spells the text that a page continues.
A sequence uses every page on its path. Only full pages have children or more than one user, and
a page with no user stays in the tree until its room is needed. Each scope has a tree of its own.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Page:
    index: int
    users: int = 1
    tokens: list[int] = field(default_factory=list)
    parent: Page | None = None  # set with the first token
    children: list[Page] = field(default_factory=list)  # sorted by their tokens
    discarded: bool = False  # set before its memory is given to another


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, of which the first `length` positions are computed."""

    indices: NDArray[np.int32]  # mirrors `pages`, so that a step need not walk them
    root: Page
    pages: list[Page] = field(default_factory=list)
    length: int = 0

    def append(self, page: Page) -> None:
        self.indices[len(self.pages)] = page.index
        self.pages.append(page)


@dataclass(frozen=True, slots=True)
class Match:
    """The longest cached start of a text: whole pages, then `extra` tokens of `partial`."""

    root: Page
    pages: list[Page]
    partial: Page | None
    extra: int


class PagePool:
    def __init__(self, count: int, size: int, copy_page: Callable[[int, int], None]) -> None:
        self.count = count
        self.size = size
        self._copy_page = copy_page
        # A root lasts as long as a page or a table leads to it, since scopes are without number.
        self._roots: WeakValueDictionary[str, Page] = WeakValueDictionary()
        self._free = list(range(count))  # a heap: low pages first keeps resident memory small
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

    def match(self, tokens: list[int], scope: str = "") -> Match:
        pages: list[Page] = []
        parent = root = self._roots.setdefault(scope, Page(-1))
        for start in range(0, len(tokens), self.size):
            wanted = tokens[start : start + self.size]
            at = bisect_right(parent.children, wanted, key=_TOKENS)
            nearest = parent.children[max(0, at - 1) : at + 1]
            shared = {page: common_length(page.tokens, wanted) for page in nearest}
            if not any(shared.values()):
                break
            parent = max(shared, key=shared.__getitem__)
            if shared[parent] < self.size:
                return Match(root, pages, parent, shared[parent])
            pages.append(parent)
        return Match(root, pages, None, 0)

    def open(self, match: Match) -> PageTable:
        """A table that starts with a match made since the pool last changed."""
        indices = np.zeros(self.count, np.int32)
        table = PageTable(indices, match.root, length=len(match.pages) * self.size)
        for page in match.pages:
            table.append(self._use(page))
        if source := match.partial:
            if not source.users and match.extra == len(source.tokens):
                table.append(self._use(source))
                table.length += match.extra
            else:
                table.append(target := self._allocate())
                if target.index != source.index:  # the source itself may just have been evicted
                    self._copy_page(source.index, target.index)
                self.commit(table, source.tokens[: match.extra])
        return table

    def reserve(self, table: PageTable, length: int) -> None:
        """Makes room for `length` tokens in all. The caller knows that it is available."""
        while len(table.pages) * self.size < length:
            table.append(self._allocate())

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
            # One page for each text keeps the tree unambiguous.
            if len(page.tokens) == self.size and (twin := _superseding(page)):
                table.pages[slot], table.indices[slot] = self._use(twin), twin.index
                self._discard(page)

    def trim(self, table: PageTable) -> None:
        """Gives back the pages that were reserved and then not needed."""
        while len(table.pages) > self.pages_for(table.length):
            self._discard(table.pages.pop())

    def release(self, table: PageTable) -> None:
        for page in reversed(table.pages):
            page.users -= 1
            if page.users:
                continue
            if not page.tokens or (len(page.tokens) < self.size and _superseding(page)):
                self._discard(page)
            else:
                self._idle[page] = None

    def _use(self, page: Page) -> Page:
        self._idle.pop(page, None)
        page.users += 1
        return page

    def _allocate(self) -> Page:
        if not self._free:
            self._discard(self._idle.popitem(last=False)[0])
        return Page(heapq.heappop(self._free))

    def _discard(self, page: Page) -> None:
        page.discarded = True
        if page.parent:
            _unlink(page.parent.children, page)
        heapq.heappush(self._free, page.index)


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

"""Pages, and the table that lists one sequence's pages in every pool."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Page:
    """A page of the first pool, which keeps every token."""

    index: int
    users: int = 1
    tokens: list[int] = field(default_factory=list)
    parent: Page | None = None  # set with the first token
    children: list[Page] = field(default_factory=list)  # sorted by their tokens
    discarded: bool = False  # set before its memory is given to another
    windows: dict[int, WindowPage] = field(default_factory=dict)  # by pool; any may be missing


@dataclass(eq=False, slots=True, repr=False)
class WindowPage:
    """The same tokens as its owner, in the layers that have a window."""

    index: int
    owner: Page
    users: int = 1
    serves_from: int = 0  # it lacks rows for a text whose first read position is earlier
    worth: int = 0  # about the pages that its loss would have computed again
    discarded: bool = False


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, of which the first `length` positions are computed."""

    indices: NDArray[np.int32]  # [pools, slots]: mirrors `pages`, so that a step need not walk them
    root: Page
    start: int  # its length when it was opened
    marks: list[int]  # the lengths from which a later text is likely to go on
    first_read: int  # as in a batch
    pages: list[Page] = field(default_factory=list)
    length: int = 0
    held_from: dict[int, int] = field(default_factory=dict)  # a slot, for each window pool

    @property
    def filled(self) -> NDArray[np.int32]:
        return self.indices[:, : len(self.pages)]


class FreeList:
    """The lowest numbers go first, which keeps resident memory small."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._untouched = 0
        self._returned: list[int] = []  # a heap

    def __len__(self) -> int:
        return self._count - self._untouched + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._untouched += 1
        return self._untouched - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._returned, number)

"""The sizes of the cache, which both plans work out alike."""

from bisect import bisect_left
from collections.abc import Callable

from runtime import _native

SHORTEST = 256  # tokens; a default is cut in steps of this, and no further


def pages_for(tokens: int) -> int:
    return -(-tokens // _native.PAGE_TOKENS)


def most_that_fits(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """A number of tokens; `least` if not even that fits."""
    if most <= least or fits(most):
        return most
    sizes = range(least, most, SHORTEST)
    return sizes[max(0, bisect_left(sizes, True, key=lambda size: not fits(size)) - 1)]


def context_text(context: int, capacity: int) -> str:
    return f"context {context}" + f" in a cache of {capacity} tokens" * (capacity > context)

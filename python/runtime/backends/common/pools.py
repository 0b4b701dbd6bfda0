"""The sizes of the cache, which both plans work out alike."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence

from runtime import _native
from runtime.errors import ModelError
from runtime.graph.backend import Pool

SHORTEST = 256  # tokens; a default is cut in steps of this, and no further
# Past texts keep some of their windows, so that others can go on from them: a share of all pages,
# and the room of a few sequences even where only one runs.
_PAGES_PER_KEPT, _MIN_SEQUENCES = 32, 4


def pages_for(tokens: int) -> int:
    return -(-tokens // _native.PAGE_TOKENS)


def rows_per_page(period: int) -> int:
    """Of a cache that has a row for every `period` tokens."""
    return -(-_native.PAGE_TOKENS // period)


def per_token(row_bytes: int, period: int) -> int:
    return -(-row_bytes * rows_per_page(period) // _native.PAGE_TOKENS)


def plan_pools(
    sizes: Mapping[int, int],
    capacity: int,
    chunk: int,
    sequences: int,
    lookbacks: Mapping[int, int] | None = None,
) -> list[Pool]:
    """A pool for all `capacity` tokens, even if no layer uses it, and then one for each window.

    `sizes` has each window's bytes for a token. Where the windows outweigh the rest, as beside
    compressed rows, fewer of them are kept.
    """
    pools = [Pool(0, pages := pages_for(capacity))]
    whole, windowed = sizes.get(0, 0), sum(size for window, size in sizes.items() if window)
    kept = (pages * whole // windowed if 0 < whole < windowed else pages) // _PAGES_PER_KEPT
    for window in sorted(set(sizes) - {0}):
        each = Pool(window, 0).pages_per_sequence(_native.PAGE_TOKENS)
        running = pages_for(chunk) + max(sequences, _MIN_SEQUENCES) * each
        pools.append(Pool(window, min(pages, running + kept), (lookbacks or {}).get(window, 0)))
    return pools


def pool_number(pools: Iterable[Pool], window: int) -> int:
    return [pool.window for pool in pools].index(window)


def check_head_windows(windows: Iterable[int], pools: Iterable[Pool]) -> None:
    if set(windows) - {pool.window for pool in pools}:
        raise ModelError("the MTP head has a window that no layer of the model has")


def shared_pools(stages: Iterable[Iterable[Sequence[int]]]) -> Sequence[Pool]:
    """Every stage's kinds of cache, each with the fewest pages that any has of it."""
    found: dict[int, Pool] = {}
    for pool in (Pool(*numbers) for pools in stages for numbers in pools):
        _, pages, lookback = found.get(pool.window, pool)
        found[pool.window] = Pool(pool.window, min(pages, pool.pages), max(lookback, pool.lookback))
    return sorted(found.values())


def most_that_fits(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """A number of tokens; `least` if not even that fits."""
    if most <= least or fits(most):
        return most
    sizes = range(least, most, SHORTEST)
    return sizes[max(0, bisect_left(sizes, True, key=lambda size: not fits(size)) - 1)]


def context_text(context: int, capacity: int) -> str:
    return f"context {context}" + f" in a cache of {capacity} tokens" * (capacity > context)

"""How fast weights come from their files, and whether the page cache should keep them."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from runtime._native import Caching
from runtime.backends.common.loading import PIECE_BYTES
from runtime.errors import ModelError
from runtime.graph.weight import CACHING, Weight
from runtime.machine import Machine

# Of the memory that is available, which is an estimate, and which caches and buffers need too.
USABLE_SHARE = 0.85
_READS, _AT_ONCE = 12, 4
_SMALL_MODEL = 256 << 20
_CACHED_BYTES_PER_CORE = 0.5e9  # a second, that a core can spare for filling the page cache


def read_rate(weights: Sequence[Weight], caching: Caching = Caching.IGNORE) -> float:
    """Bytes a second, over a few pieces from all over the weights."""

    def read(index: int) -> int:
        weight = weights[index * len(weights) // _READS]
        rows = min(weight.rows, max(1, PIECE_BYTES // weight.row_bytes))
        start = (weight.rows - rows) * index // _READS
        with suppress(ModelError):  # which is for the requests that need those rows
            return weight.read(start, start + rows).nbytes
        return 0

    with ThreadPoolExecutor(_AT_ONCE, "probe", CACHING.set, (caching,)) as threads:
        list(threads.map(read, range(0, _READS, _READS // _AT_ONCE)))  # the buffers' first use
        start = time.perf_counter()
        nbytes = sum(threads.map(read, (i for i in range(_READS) if i % (_READS // _AT_ONCE))))
        return nbytes / (time.perf_counter() - start)


def choose_caching(weights: Sequence[Weight], machine: Machine) -> Caching:
    """A cached file starts sooner next time. That is given up if it would slow this start."""
    nbytes = sum(weight.nbytes for weight in weights)
    if 2 * nbytes > USABLE_SHARE * machine.available_memory:
        return Caching.DROP
    if nbytes < _SMALL_MODEL:
        return Caching.KEEP
    large = [weight for weight in weights if weight.nbytes >= PIECE_BYTES] or weights
    keeps_up = read_rate(large, Caching.BYPASS) <= _CACHED_BYTES_PER_CORE * machine.usable_threads
    return Caching.KEEP if keeps_up else Caching.BYPASS

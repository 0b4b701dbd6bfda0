"""What more rows add to the time of a decode step, learned from the steps themselves."""

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise

_DOUBLINGS = 7  # of the rows; the last growth also serves beyond them
_ROWS_PER_READ = 7  # about how many rows a CPU multiplies while it reads their weights
_DOUBT = 0.25  # in each first estimate, and again in all of them together
_MIN_NOISE = 0.05
_MAX_SURPRISE = 3  # standard deviations: one stalled step must not end all drafting
# A thirtieth of what is known fades every so many steps, so a length given up is tried again.
_FADING_STEPS, _FADING = 64, 1 / 30


class StepCosts:
    """The logarithm of the time is piecewise linear in that of the rows, with a piece for each
    doubling. A Kalman filter fits the pieces.

    Only the ratio of one step's time to the next is used, so neither a growing context nor a busy
    machine is mistaken for the cost of rows. Logarithms are to base 2. The arithmetic is on
    lists, since NumPy's code is slow to fetch after a step has flushed the caches.
    """

    def __init__(self, bytes_read: Callable[[int], float]) -> None:
        """`bytes_read(rows)` gives the first estimate: more rows wake more experts."""
        rows, pieces = [2**i for i in range(_DOUBLINGS + 1)], range(_DOUBLINGS)
        times = [math.hypot(bytes_read(n) / bytes_read(1), n / _ROWS_PER_READ) for n in rows]
        self._growth = self._first_growth = [math.log2(b / a) for a, b in pairwise(times)]
        self._first_covariance = [[_DOUBT**2 * (1 + (i == j)) for j in pieces] for i in pieces]
        self._covariance = self._first_covariance
        self._noise = 2 * _MIN_NOISE  # the usual difference between two like steps
        self._last = (0, 0, 0.0)
        self._steps = 0
        self._sizes_seen: set[int] = set()
        self.plain_seconds = math.inf  # of a step without drafts, lately

    def relative(self, sequences: int, rows: int) -> float:
        """The time of a step of `rows`, as a multiple of that with one row for each sequence."""
        doublings = 0.0
        for piece, share in _crossed(sequences, rows):
            doublings += share * max(0.0, self._growth[piece])
        return 2**doublings

    def observe(self, sequences: int, rows: int, seconds: float) -> None:
        if (size := (rows - 1).bit_length()) not in self._sizes_seen:
            self._sizes_seen.add(size)  # a first step touches memory, or compiles and records
            return
        last_sequences, last_rows, last_seconds = self._last
        self._last = (sequences, rows, seconds)
        if sequences == last_sequences and min(seconds, last_seconds) > 0:
            change = math.log2(seconds / last_seconds)
            if rows == last_rows:
                self._noise += (min(abs(change), 1.0) - self._noise) / 16
            else:
                fewer, more = sorted((last_rows, rows))
                self._learn(_crossed(fewer, more), change if rows == more else -change)
        self._steps += 1
        if self._steps % _FADING_STEPS == 0:
            self._covariance = list(map(_faded, self._covariance, self._first_covariance))
            self._growth = _faded(self._growth, self._first_growth)
        self.plain_seconds = seconds / self.relative(sequences, rows)

    def _learn(self, crossed: list[tuple[int, float]], change: float) -> None:
        spread, error = [0.0] * _DOUBLINGS, change
        for piece, share in crossed:
            spread = _plus(spread, share, self._covariance[piece])
            error -= share * self._growth[piece]
        variance = sum([share * spread[piece] for piece, share in crossed])
        variance += (_MIN_NOISE + self._noise) ** 2
        most = _MAX_SURPRISE * math.sqrt(variance)
        if abs(error) <= most:  # an outlier moves the estimate, but adds no confidence
            self._covariance = [
                _plus(row, -spread[i] / variance, spread) for i, row in enumerate(self._covariance)
            ]
        self._growth = _plus(self._growth, max(-most, min(most, error)) / variance, spread)


def _plus(values: list[float], factor: float, others: list[float]) -> list[float]:
    return [value + factor * others[i] for i, value in enumerate(values)]


def _faded(values: list[float], first: list[float]) -> list[float]:
    return _plus(values, _FADING, _plus(first, -1, values))


@cache
def _crossed(fewer: int, more: int) -> list[tuple[int, float]]:
    """How much of each doubling lies between two numbers of rows."""
    low, high = math.log2(fewer), math.log2(more)
    ends = [*range(1, _DOUBLINGS), math.inf]
    shares = [min(high, end) - max(low, start) for start, end in enumerate(ends)]
    return [(i, share) for i, share in enumerate(shares) if share > 0]

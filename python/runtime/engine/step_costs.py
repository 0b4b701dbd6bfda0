"""What more rows add to the time of a decode step, learned from the steps themselves."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

_DOUBLINGS = 7  # of the rows; the last growth also serves beyond them
_ROWS_PER_READ = 7  # about how many rows a CPU multiplies while it reads their weights
_DOUBT = 0.25  # in each first estimate, and again in all of them together
_LEAST_NOISE = 0.05
_MOST_SURPRISE = 3  # standard deviations: one stalled step must not end all drafting
# A thirtieth of what is known fades every so many steps, so a length given up is tried again.
_FADING_STEPS, _FADING = 64, 1 / 30


class StepCosts:
    """The logarithm of the time is piecewise linear in that of the rows, with a piece for each
    doubling. A Kalman filter fits the pieces.

    Only the ratio of one step's time to the next is used, so neither a growing context nor a busy
    machine is mistaken for the cost of rows. Logarithms are to base 2.
    """

    def __init__(self, bytes_read: Callable[[int], float]) -> None:
        """`bytes_read(rows)` gives the first estimate: more rows wake more experts."""
        rows = 2 ** np.arange(_DOUBLINGS + 1)
        reads = np.array([bytes_read(count) for count in rows.tolist()])
        times = np.hypot(reads / reads[0], rows / _ROWS_PER_READ)
        self._growth = self._first_growth = np.diff(np.log2(times))
        self._covariance = self._first_covariance = _DOUBT**2 * (np.eye(_DOUBLINGS) + 1)
        self._noise = 2 * _LEAST_NOISE  # the usual difference between two like steps
        self._last = (0, 0, 0.0)
        self._steps = 0
        self._sizes_seen: set[int] = set()
        self._pieces: list[float] = self._growth.tolist()  # lists are faster on a cold cache
        self.plain_seconds = math.inf  # of a step without drafts, lately

    def relative(self, sequences: int, rows: int) -> float:
        """The time of a step of `rows`, as a multiple of that with one row for each sequence."""
        return 2 ** sum([share * self._pieces[i] for i, share in _crossed(sequences, rows)])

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
                self._learn(_vector(sequences, rows) - _vector(sequences, last_rows), change)
        self._steps += 1
        if self._steps % _FADING_STEPS == 0:
            self._covariance = self._covariance + _FADING * (
                self._first_covariance - self._covariance
            )
            self._set_growth(self._growth + _FADING * (self._first_growth - self._growth))
        self.plain_seconds = seconds / self.relative(sequences, rows)

    def _learn(self, crossed: NDArray[np.float64], change: float) -> None:
        spread = self._covariance @ crossed
        variance = float(crossed @ spread) + (_LEAST_NOISE + self._noise) ** 2
        error, most = change - float(crossed @ self._growth), _MOST_SURPRISE * math.sqrt(variance)
        if abs(error) <= most:  # an outlier moves the estimate, but adds no confidence
            self._covariance = self._covariance - spread[:, None] * (spread / variance)
        self._set_growth(self._growth + spread * (max(-most, min(most, error)) / variance))

    def _set_growth(self, growth: NDArray[np.float64]) -> None:
        self._growth = growth
        self._pieces = [max(0.0, piece) for piece in growth.tolist()]


@cache
def _crossed(sequences: int, rows: int) -> list[tuple[int, float]]:
    """How much of each doubling lies between a plain step and one of `rows`."""
    low, high = math.log2(sequences), math.log2(rows)
    ends = [*range(1, _DOUBLINGS), math.inf]
    shares = [min(high, end) - max(low, start) for start, end in enumerate(ends)]
    return [(i, share) for i, share in enumerate(shares) if share > 0]


@cache
def _vector(sequences: int, rows: int) -> NDArray[np.float64]:
    shares = dict(_crossed(sequences, rows))
    return np.array([shares.get(i, 0) for i in range(_DOUBLINGS)], np.float64)

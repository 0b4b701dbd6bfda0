"""How a long step divides each layer's absent experts between the link to the device and the CPU.

The link runs ahead, so it works through the whole step, while the CPU pauses from one layer's
answer to the next one's rows. Both are always busy when a layer's copies take as long as its pause
and its arithmetic together. Every layer measures all three, for the layers that are yet to start.
"""

from collections import deque
from dataclasses import dataclass
from statistics import median_low

PROBE_ROWS = 256  # about where the CPU's limit turns from memory to arithmetic
_NEARLY_ALL = 0.92  # past this, sending every row to the CPU costs more than the CPU saves
_USUAL_PAUSE, _USUAL_RATE = 1e-3, 25e9  # seconds, and bytes a second; until they are measured
_SAMPLES = 5  # whose median ignores a kernel's compilation, or a disturbed layer


class _Estimate(deque[float]):
    def __init__(self, guess: float) -> None:
        super().__init__(maxlen=_SAMPLES)
        self._guess = guess

    @property
    def value(self) -> float:
        return median_low(self or [self._guess])


@dataclass(frozen=True)
class _Times:
    rows: int
    cpu: _Estimate  # seconds for a byte of experts
    pause: _Estimate

    def scaled(self, rows: int) -> "_Times":
        growth = (rows + PROBE_ROWS) / (self.rows + PROBE_ROWS)
        return _Times(rows, _Estimate(self.cpu.value * growth), _Estimate(_USUAL_PAUSE))


def _first_guess() -> _Times:
    return _Times(PROBE_ROWS, _Estimate(1 / _USUAL_RATE), _Estimate(_USUAL_PAUSE))


class Balance:
    def __init__(self) -> None:
        self._link = _Estimate(1 / _USUAL_RATE)  # seconds for a byte
        self._times = _first_guess()
        self._known: dict[int, _Times] = {}  # by the bit length of the rows
        self._is_measured = True

    def begin(self, rows: int) -> None:
        if not self._is_measured:  # it streamed everything, perhaps on times that hold no longer
            self._known.pop(self._times.rows.bit_length(), None)
        size, self._is_measured = rows.bit_length(), False
        nearest = min(self._known, key=lambda known: abs(known - size), default=None)
        times = self._known[nearest] if nearest else _first_guess()
        self._times = times if times.rows == rows else times.scaled(rows)

    def share(self, nbytes: int) -> float:
        """To be streamed, of a layer's absent experts of this size."""
        cpu, link = nbytes * self._times.cpu.value, nbytes * self._link.value
        share = (cpu + self._times.pause.value) / (cpu + link)
        return 1.0 if share > _NEARLY_ALL else share

    @property
    def link_rate(self) -> float:
        return 1 / max(self._link.value, 1e-15)

    def note_copy(self, nbytes: int, seconds: float) -> None:
        self._link.append(seconds / nbytes)

    def note_answer(self, nbytes: int, seconds: float) -> None:
        self._times.cpu.append(seconds / nbytes)
        self._known[self._times.rows.bit_length()], self._is_measured = self._times, True

    def note_pause(self, seconds: float | None) -> None:
        """None for one that waited for the link, which shows that the share is too large."""
        pause = self._times.pause
        pause.append(pause.value / 2 if seconds is None else seconds)

"""How a long step divides the absent experts between the link to the device and the CPU.

The link works through the whole step, while the CPU waits during attention. The step is shortest
when the link is only just never idle, so each step's times correct the share for the next.
"""

_LINK_SLACK = 1.06  # a step this much longer than its copies is taken to be waiting for them
_LARGEST_CORRECTION = 0.12  # so that one disturbed step does little harm
_NEARLY_ALL = 0.88  # past this, sending every row to the CPU costs more than the CPU saves
PROBE_ROWS = 256  # about where the CPU's limit turns from memory to arithmetic


class Balance:
    def __init__(self, link_seconds: float, cpu_seconds: float) -> None:
        """The times to stream every absent expert, and to run them all on `PROBE_ROWS` rows."""
        self._link = link_seconds
        self._probe = cpu_seconds
        self._shares: dict[int, float] = {}  # by the bit length of the rows

    def share(self, rows: int) -> float:
        """Of the absent experts, to be streamed."""
        cpu = self._estimate(rows)
        share = self._shares.setdefault(rows.bit_length(), cpu / (cpu + self._link))
        return 1.0 if share > _NEARLY_ALL else share

    def observe(self, rows: int, seconds: float, cpu_seconds: float) -> None:
        """Takes the times of a step that used `share(rows)`."""
        share = self.share(rows)
        cpu = cpu_seconds / (1 - share) if share < 1 else self._estimate(rows)
        correction = (seconds - _LINK_SLACK * share * self._link) / (self._link + cpu)
        correction = max(-_LARGEST_CORRECTION, min(_LARGEST_CORRECTION, correction))
        size = rows.bit_length()
        self._shares[size] = max(0.0, min(1.0, self._shares[size] + correction))

    def _estimate(self, rows: int) -> float:
        return self._probe * (1 + rows / PROBE_ROWS) / 2

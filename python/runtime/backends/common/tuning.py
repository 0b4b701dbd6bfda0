"""Finds how the kernels best move data on this machine, by a trial whose result is kept."""

import itertools
import json
import platform
import re
import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import cache
from hashlib import sha256
from pathlib import Path

from runtime import _native
from runtime.backends.common.formats import FORMATS
from runtime.backends.common.hardware import node_of, select_kernels
from runtime.files import cache_dir
from runtime.machine import Team

VERSION = 5
# A worker's weights in the trial: with its team's, well past any cache.
_MIN_WORKER_BYTES, _MIN_TEAM_BYTES = 32 << 20, 256 << 20
_SHORTLISTED, _FINALISTS, _ROUNDS = 12, 3, 5
# Rounds, and those that a winner may lose. Chance gets a way through either once in 240 at most.
_SHORT_MATCH, _LONG_MATCH = (_ROUNDS, 0), (15, 4)
_MIN_SPEEDUP = 1.02  # over the defaults; anything less is noise
_MAX_SPREAD = 1.25  # of one way's timings, on a machine that is quiet enough
_MAX_SECONDS = 1.0  # of one timing, which should take hundredths; a trial has about 250
_first_model = threading.Lock()


class BusyMachineError(Exception):
    """The same work took too different times for a trial to tell anything, or far too long."""


@dataclass(frozen=True)
class Tuning:
    """The fields of cpp/kernels/tuning.h, none of which changes a result."""

    streams: int = field(default_factory=lambda: _default_streaming()[0])
    stream_distance: int = field(default_factory=lambda: _default_streaming()[1])
    fetch: int = 0
    slab_bytes: int = 20 << 10
    block_rows: int = 128

    def apply(self) -> None:
        _native.set_tuning(*astuple(self))


def tune(pool: _native.Pool, teams: Sequence[Team], weight_bytes: int) -> None:
    """Tunes the process for its first large model, before that loads.

    The trial needs no more memory than the weights are about to take, so a smaller model has none.
    """
    _start_from_defaults()
    workers = [len(team.workers) for team in teams]
    size = max(_MIN_WORKER_BYTES, _MIN_TEAM_BYTES // min(workers))
    if weight_bytes < size * sum(workers) or not _first_model.acquire(blocking=False):
        return
    kernels = select_kernels()
    machine = f"{_cpu_model()}, {kernels.name}, threads {workers}"
    nodes = [node_of(team) for team in teams]
    kept_or_tried(machine, lambda: try_tunings(_native.MatmulTrial(pool, kernels, nodes, size)))


def kept_or_tried(machine: str, trial: Callable[[], Tuning]) -> Tuning:
    """Applies what was kept for `machine`. The trial replaces a missing or unreadable entry.

    A busy machine gets the defaults, and another trial at its next start.
    """
    name = f"tuning/{sha256(machine.encode()).hexdigest()[:16]}.json"
    with suppress(OSError, RuntimeError, ValueError, TypeError, KeyError):
        entry = json.loads((cache_dir() / name).read_bytes())
        if entry["version"] == VERSION:
            kept = Tuning(**entry["tuning"])
            kept.apply()
            return kept
    try:
        found = trial()
    except BusyMachineError:
        Tuning().apply()
        return Tuning()
    found.apply()
    with suppress(OSError, RuntimeError):  # the latter where there is no home folder
        path = cache_dir() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        entry = {"version": VERSION, "machine": machine, "tuning": asdict(found)}
        path.write_text(json.dumps(entry, indent=2) + "\n")
    return found


def try_tunings(trial: _native.MatmulTrial) -> Tuning:
    def timer(*runs: tuple[int, float]) -> Callable[[Tuning], float]:
        def seconds(tuning: Tuning) -> float:
            tuning.apply()
            products = itertools.product(("Q4_K", "Q8_0"), runs)
            taken = sum(trial.seconds(FORMATS[name], *run) for name, run in products)
            if taken > _MAX_SECONDS:
                raise BusyMachineError
            return taken

        return seconds

    streaming = itertools.product((1, 2, 4), (1024, 2048, 3072, 4096, 8192), range(3))
    decode = timer((1, 0.25), (4, 0.125))  # plain, and with guesses
    best = fastest(Tuning(), [Tuning(*way) for way in streaming], decode, _LONG_MATCH)
    slabs = itertools.product((20 << 10, 36 << 10, 72 << 10), (64, 128, 256))
    ways = [replace(best, slab_bytes=size, block_rows=rows) for size, rows in slabs]
    return fastest(best, ways, timer((32, 0.01), (256, 0.002)))


def fastest(
    default: Tuning,
    ways: list[Tuning],
    seconds: Callable[[Tuning], float],
    match: tuple[int, int] = _SHORT_MATCH,
) -> Tuning:
    """Times every way once, the better ones thrice, and then the best few, each beside the default.

    Only neighbours in time are compared, as a shared host's speed drifts, and a way wins a round
    by beating both of its own.
    """
    rounds, losses = match
    _require_steady([seconds(default) for _ in range(_ROUNDS)])
    shortlist = sorted((way for way in ways if way != default), key=seconds)[:_SHORTLISTED]
    again = {way: seconds(way) for way in shortlist}
    finalists = sorted(shortlist[::-1], key=lambda way: again[way] + seconds(way))[:_FINALISTS]
    speedups: dict[Tuning, list[float]] = {way: [] for way in finalists}
    usual = [seconds(default)]
    for way in finalists * rounds:
        own = seconds(way)
        usual.append(seconds(default))
        speedups[way].append(min(usual[-2:]) / own)
    _require_steady(usual)
    sure = {
        way: statistics.median(each) for way, each in speedups.items() if sorted(each)[losses] > 1
    }
    sure[default] = _MIN_SPEEDUP
    return max(sure, key=sure.__getitem__)


def _require_steady(timings: list[float]) -> None:
    """The slowest fifth is let off: even a quiet machine has its interrupts."""
    if sorted(timings)[-1 - len(timings) // 5] > _MAX_SPREAD * min(timings):
        raise BusyMachineError


@cache
def _start_from_defaults() -> None:
    Tuning().apply()


def _default_streaming() -> tuple[int, int]:
    """Streams, and their distance."""
    # Zen 5 reads one long stream an eighth to a half faster than the four that suit others.
    if re.match(r"x86_64 26 \d+ AMD", _cpu_model()):
        return 1, 8192
    # Zen 3's servers gain most in short products, which the trial does not time.
    return 4, 1024 if _cpu_model().startswith("x86_64 25 1 AMD") else 2048


@cache
def _cpu_model() -> str:
    """A home folder may be shared by machines of several kinds."""
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = re.findall(r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", first_cpu, re.M)
    return " ".join([platform.machine(), *fields])

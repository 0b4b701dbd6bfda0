import itertools
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from runtime import _native
from runtime.backends.common.formats import FORMATS
from runtime.backends.common.hardware import ANY_NODE, select_kernels
from runtime.backends.common.tuning import (
    BusyMachineError,
    Tuning,
    fastest,
    kept_or_tried,
    try_tunings,
)

FOUND = Tuning(streams=2, stream_distance=2048, block_rows=64)
CPU_MODEL = "runtime.backends.common.tuning._cpu_model"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CPU_MODEL, lambda: "x86_64 6 207 Intel(R) Xeon(R) Processor")
    yield
    Tuning().apply()


@pytest.mark.parametrize(
    ("model", "streaming"),
    [
        ("x86_64 26 2 AMD EPYC", (1, 8192)),
        ("x86_64 25 1 AMD EPYC 7763", (4, 1024)),
        ("x86_64 25 17 AMD EPYC 9654", (4, 2048)),
    ],
)
def test_a_machine_too_busy_for_a_trial_gets_its_cpus_defaults(model, streaming, monkeypatch):
    monkeypatch.setattr(CPU_MODEL, lambda: model)
    crawling = SimpleNamespace(seconds=lambda *run: 3.0)
    assert kept_or_tried(model, lambda: try_tunings(crawling)) == Tuning(*streaming)


def test_a_machine_is_tried_once():
    assert kept_or_tried("one", lambda: FOUND) == FOUND
    assert kept_or_tried("one", Tuning) == FOUND
    assert kept_or_tried("another", Tuning) == Tuning()


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: "",
        lambda entry: "[]",
        lambda entry: json.dumps(entry | {"version": 1}),
        lambda entry: json.dumps(entry | {"tuning": {"streams": 99}}),
        lambda entry: json.dumps(entry | {"tuning": {"streams": "2"}}),
        lambda entry: json.dumps(entry | {"tuning": {"lanes": 2}}),
    ],
)
def test_an_unreadable_entry_is_replaced(tmp_path, damage):
    kept_or_tried("one", Tuning)
    (path,) = tmp_path.glob("tuning/*.json")
    path.write_text(damage(json.loads(path.read_text())))
    assert kept_or_tried("one", lambda: FOUND) == FOUND
    assert kept_or_tried("one", Tuning) == FOUND


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "tuning").touch()
    assert kept_or_tried("one", lambda: FOUND) == FOUND


@pytest.mark.parametrize(("seconds", "winner"), [(0.9, FOUND), (0.99, Tuning(4, 2048))])
def test_the_default_loses_only_clearly(seconds, winner):
    ways = [FOUND, *(replace(FOUND, stream_distance=distance) for distance in range(8))]
    assert fastest(Tuning(), ways, lambda way: seconds if way == FOUND else 1) == winner


def test_neither_noise_nor_drift_makes_a_winner():
    ways = [replace(FOUND, stream_distance=distance) for distance in range(40)]
    noise = random.Random(0)
    for _ in range(20):
        assert fastest(Tuning(), ways, lambda way: noise.uniform(1, 1.2)) == Tuning()
    falling = itertools.count(1, -0.002)
    assert fastest(Tuning(), ways, lambda way: next(falling)) == Tuning()


@pytest.mark.parametrize("gain", [0, 0.05])
def test_a_small_gain_in_streaming_shows_through_noise(gain, monkeypatch):
    applied, noise, ahead = [], random.Random(0), []
    monkeypatch.setattr(Tuning, "apply", lambda tuning: applied.append(tuning))

    def seconds(format, rows, share):
        return (1 - gain * (applied[-1].stream_distance > 2048)) * noise.gauss(0.01, 0.0005)

    for _ in range(100):
        ahead.append(try_tunings(SimpleNamespace(seconds=seconds)).stream_distance > 2048)
    assert sum(ahead) >= 80 if gain else sum(ahead) <= 2, sum(ahead)


def test_a_busy_machine_keeps_nothing():
    def busy_trial():
        FOUND.apply()
        return fastest(Tuning(), [FOUND], lambda way: next(timings))

    timings = itertools.cycle([1, 2, 3])
    with pytest.raises(BusyMachineError):
        busy_trial()
    assert kept_or_tried("one", busy_trial) == Tuning()
    assert kept_or_tried("one", lambda: FOUND) == FOUND


def test_a_crawling_machine_gives_up_at_once():
    asked = []
    trial = SimpleNamespace(seconds=lambda *run: asked.append(run) or 3.0)
    assert kept_or_tried("emulated", lambda: try_tunings(trial)) == Tuning()
    assert len(asked) == 4  # the products of one timing


def test_the_kernels_take_every_way_that_is_tried():
    class Timeless:
        def seconds(self, format, rows, share):
            return 0.01

    assert try_tunings(Timeless()) == Tuning()


def test_a_trial_refuses_what_it_cannot_time():
    trial = _native.MatmulTrial(_native.Pool([[[]]], False), select_kernels(), [ANY_NODE], 2 << 20)
    assert trial.seconds(FORMATS["Q4_K"], 1, 1) > 0
    for name, rows in [("F16", 1), ("IQ4_NL", 1), ("Q8_0", 513)]:
        with pytest.raises(ValueError, match="a trial"):
            trial.seconds(FORMATS[name], rows, 1)


def test_one_slow_timing_does_not_cost_the_best_way_its_place():
    ways, seen = [replace(FOUND, stream_distance=distance) for distance in range(40)], set()

    def seconds(way):
        is_disturbed = way == ways[0] and way not in seen
        seen.add(way)
        return 1 if way == Tuning() else 0.8 + way.stream_distance / 200 + 0.04 * is_disturbed

    assert fastest(Tuning(), ways, seconds) == ways[0]

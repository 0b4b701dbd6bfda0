"""Experts that are in the page cache compute from there, with the logits of a whole load."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runtime.backends.common.late import lending
from runtime.backends.common.late.cache import ExpertCache
from runtime.checkpoint.stored import WeightFile
from runtime.checkpoint.views import split, stacked
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.graph.backend import PartlyFailedError
from runtime.locate import open_checkpoint
from support.backend_runs import batch_of, feed, opened
from support.on_disk import hold_only, never_idle
from support.random_graphs import Blocks, ending_in
from support.synthetic import write_synthetic
from support.tiny_models import tiny_model
from support.waiting import wait_until

TOKENS = np.random.default_rng(0).integers(0, 60, 200)
CUTS = (1, 2, 5, 30, 195, 196, 197)
SIZES = {"layers": 3, "hidden": 256, "heads": 2, "vocab": 512, "experts": 8, "dense_ff": 256}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("lending") / "model.gguf"
    return write_synthetic(path, "v2-lite", **SIZES, expert_ff=256)


@pytest.fixture
def path(original, tmp_path):
    return shutil.copy(original, tmp_path / "model.gguf")


def graph_of(path):
    return build_graph(open_checkpoint(path))


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gguf", {}),
        ("gguf", {"deterministic": True, "tensor_parallel": 2, "threads": 2}),
        ("gguf", {"device": "hybrid-cpu"}),
        ("qwen3moe", {"tensor_parallel": 2}),
    ],
)
def test_a_cached_file_gives_the_same_bits_with_nothing_loaded(monkeypatch, path, kind, options):
    if kind != "gguf":  # a copy, as the page cache may have dropped some of an older folder
        path = shutil.copytree(tiny_model(kind).folder, path.with_name(kind))
    graph = graph_of(path)
    tokens, cuts = (TOKENS[:7], CUTS[:3]) if "device" in options else (TOKENS, CUTS)
    never_idle(monkeypatch)
    with opened(graph, experts_late=True, **options) as backend:
        lent = feed(backend, tokens, cuts)
        assert backend.load_state().done == 0
    monkeypatch.setattr(lending, "MAX_LOANS", 0)
    with opened(graph, experts_late=True, **options) as backend:
        assert np.array_equal(feed(backend, tokens, cuts), lent)
        assert backend.load_state().done > 0


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(
    "type_name", ["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "MXFP4", "Q4_K", "Q5_K", "Q6_K", "IQ4_KS"]
)
def test_each_way_to_read_a_type_gives_the_same_bits(monkeypatch, tmp_path, type_name, shards):
    """Three shards cut blocks of 256 apart. IQ4_KS has a scale before each row."""

    def in_a_file(name):
        weight = getattr(experts, name)
        (path := tmp_path / name).write_bytes(weight.read(0, weight.rows))
        return WeightFile(path).weight(name, weight.shape, weight.type, 0)

    blocks = Blocks(type_name)
    experts = blocks.experts(blocks.norm(Blocks().embed(256)), 512, 3, 2)
    filed = replace(experts, **{name: in_a_file(name) for name in ("gate", "up", "down")})
    never_idle(monkeypatch)
    with opened(ending_in(experts), tensor_parallel=shards) as whole:
        expected = feed(whole, TOKENS[:60], CUTS[:4])
    with opened(ending_in(filed), tensor_parallel=shards, experts_late=True) as late:
        assert np.array_equal(feed(late, TOKENS[:60], CUTS[:4]), expected)
        assert late.load_state().done == 0


@pytest.mark.parametrize("share", [None, 0])
def test_experts_that_are_used_often_are_packed(monkeypatch, path, share):
    with opened(graph_of(path)) as backend:
        whole = feed(backend, TOKENS[:12], range(1, 12))
    never_idle(monkeypatch)
    monkeypatch.setattr(lending, "MAX_LOANS", 3)
    if share is not None:
        hold_only(monkeypatch, share)
    with opened(graph_of(path), experts_late=True) as backend:
        assert np.array_equal(feed(backend, TOKENS[:12], range(1, 12)), whole)
        assert backend.load_state().done > 0


def test_the_file_is_let_go_once_all_is_loaded(path):
    with opened(graph_of(path), experts_late=True) as backend:
        feed(backend, TOKENS[:1])
        wait_until(lambda: not is_mapped(path))
        state = backend.load_state()
        assert state.done == state.total


def cut_short(path):
    os.truncate(path, 4096)


def write_over(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(os.urandom(1 << 20))


def after_lending(monkeypatch, action):
    """Once: between the first layer's loans and their use."""
    lend, actions = ExpertCache.lend, [action]

    def lend_and_act(*arguments):
        if (answer := lend(*arguments))[0] and actions:
            actions.pop()(*arguments[:2], answer[0])
        return answer

    monkeypatch.setattr(ExpertCache, "lend", lend_and_act)


@pytest.mark.parametrize("change", [cut_short, write_over, Path.unlink])
def test_a_file_that_changes_within_a_step_gives_an_error(monkeypatch, path, change):
    never_idle(monkeypatch)
    with opened(graph_of(path), experts_late=True) as backend:
        after_lending(monkeypatch, lambda *_: change(path))
        for _ in range(2):
            with pytest.raises(PartlyFailedError, match=r"model\.gguf: the file was"):
                feed(backend, TOKENS[:3])
        assert not is_mapped(path)


def test_a_lost_page_fails_only_the_sequences_that_read_it(monkeypatch, path):
    """The file is whole again, and of the same date, by the time that the step checks it."""
    batch = batch_of(*((TOKENS[i : i + 1], 0, [i]) for i in range(8)))
    data, status = path.read_bytes(), path.stat()

    def lose_a_page(cache, layer, experts):
        source = layer.lender._sources[0]
        offset = source.offsets[experts[0]] + source.nbytes // 2
        cut_short(path)
        assert not source.mapping.view(offset, 1)[0]
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    never_idle(monkeypatch)
    with opened(graph_of(path), experts_late=True) as backend:
        after_lending(monkeypatch, lose_a_page)
        with pytest.raises(PartlyFailedError, match="could not be read") as raised:
            backend.step(batch)
        spared, results = sorted({*range(8)} - {*raised.value.errors}), raised.value.results.copy()
        right = backend.step(batch)
    assert spared and np.array_equal(results[spared], right[spared])


def test_a_view_has_a_place_where_its_rows_lie_together(tmp_path):
    (path := tmp_path / "data").write_bytes(data := os.urandom(4096))
    file = WeightFile(path)
    whole = file.weight("w", (2, 6, 4), "F32", 64)
    parts = [file.weight("p", (6, 4), "F32", offset) for offset in (1024, 512)]
    for view in (split(whole, {"a": 2, "b": 4})["b"], stacked("s", parts)):
        height = view.shape[1]
        rows, place = view.read(height + 1, 2 * height), view.place(height + 1, 2 * height)
        assert rows.tobytes() == data[place.offset : place.offset + rows.nbytes]
        assert view.place(height - 1, height + 1) is None
    mapping = file.map()
    cut_short(path)
    with pytest.raises(ModelError, match="the file was changed"), file.reporting():
        mapping.check(0, 1)


@pytest.mark.parametrize("flags", [[], ["-X", "faulthandler"]])
def test_a_bus_error_elsewhere_still_ends_the_process(path, flags):
    program = (
        "import mmap, pathlib, sys; from runtime import _native\n"
        "status = (path := pathlib.Path(sys.argv[1])).stat()\n"
        "source = _native.SourceFile(bytes(path), status.st_size, status.st_mtime_ns)\n"
        "ours, file = _native.FileMapping(source), path.open('r+b')\n"
        "other = mmap.mmap(file.fileno(), 0)\n"
        "file.truncate(0)\n"
        "print(ours.view(0, 1)[0], flush=True)\n"
        "other[0]"
    )
    command = [sys.executable, *flags, "-c", program, path]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=path.parent)
    assert (ended.returncode, ended.stdout) == (-signal.SIGBUS, "0\n")
    assert ("Bus error" in ended.stderr) == bool(flags)

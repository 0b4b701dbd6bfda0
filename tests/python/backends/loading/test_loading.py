"""How a load treats the file."""

import os
import shutil
import subprocess
import threading
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runtime import _native
from runtime.backends.common import loading
from runtime.backends.common.slices import Slice
from runtime.backends.common.store import WeightStore
from runtime.checkpoint.stored import WeightFile
from runtime.checkpoint.views import computed
from runtime.errors import ModelError
from runtime.graph.weight import CACHING
from support.random_graphs import floats

VALUES = np.random.default_rng(0).normal(size=(6, 96, 64))


def quarters(weight):
    """Cut by rows, the second not at a panel's edge, and by columns."""
    every, rows, columns = map(range, weight.shape)
    cuts = [(rows[:40], columns), (rows[40:], columns), (rows, columns[:32]), (rows, columns[32:])]
    return [Slice(weight, index % 2, every, *cut) for index, cut in enumerate(cuts)]


@pytest.fixture
def store(machine_with):
    def make(weights=(), **changes):
        machine = replace(machine_with([1, 1]), **changes)
        return WeightStore(machine, machine.plan_teams(2), weights)

    return make


@pytest.mark.parametrize("piece_bytes", [1, 64 * 256, 2 * 96 * 256])
def test_pieces_pack_what_one_read_would(piece_bytes, store, monkeypatch):
    parts, whole, pieces = quarters(floats(VALUES)), store(), store()
    whole.load(parts)
    monkeypatch.setattr(loading, "PIECE_BYTES", piece_bytes)
    pieces.load(parts)
    for part in parts:
        np.testing.assert_array_equal(
            *(_native.packed_view(s.matrix(part)) for s in (whole, pieces))
        )


def test_rows_are_read_once_and_several_reads_at_a_time(store, monkeypatch):
    source, reads, together = floats(VALUES), [], threading.Barrier(3, timeout=30)

    def read(start, stop):
        reads.append((start, stop))
        together.wait()
        return source.read(start, stop)

    monkeypatch.setattr(loading, "PIECE_BYTES", 2 * 96 * 256)
    store().load(quarters(replace(source, read=read))[2:])
    assert sorted(reads) == [(0, 192), (192, 384), (384, 576)]


def test_a_failed_read_is_raised_and_can_be_tried_again(store):
    source, problems = floats(VALUES), [ModelError("the file changed")]

    def read(start, stop):
        if problems:
            raise problems.pop()
        return source.read(start, stop)

    weights, whole, part = store(), store(), Slice.of(replace(source, read=read), 0)
    with pytest.raises(ModelError, match="changed"):
        weights.load([part])
    for each in (weights, whole):
        each.load([part])
    np.testing.assert_array_equal(*(_native.packed_view(s.matrix(part)) for s in (weights, whole)))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights"
    with path.open("wb") as file:
        file.write(np.random.default_rng(0).bytes((1 << 20) + 77))
        os.fsync(file.fileno())
    return path


def evict(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_a_computed_weight_treats_the_page_cache_as_its_reader_does():
    seen = set()

    def make(start, stop):
        seen.add(CACHING.get())
        return np.zeros((stop - start, 4), np.uint8)

    context = copy_context()
    context.run(CACHING.set, _native.Caching.DROP)
    context.run(computed("w", (8, 1), "F32", make, 2).read, 0, 8)
    assert seen == {_native.Caching.DROP}


@pytest.mark.parametrize("caching", _native.Caching)
def test_every_way_to_read_gives_the_files_bytes(path, caching):
    whole, file, context = path.read_bytes(), WeightFile(path), copy_context()
    context.run(CACHING.set, caching)
    spans = [(0, len(whole)), (1, 0), (4095, 2), (5, 70_000), (8192, 131_072), (len(whole) - 3, 3)]
    for prepare in (lambda path: None, evict):
        prepare(path)
        held = [context.run(file.read, *span) for span in spans]  # no read overwrites another
        assert [data.tobytes() for data in held] == [whole[a : a + n] for a, n in spans]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"new")
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # a clock may not have ticked yet


def replace_by_a_twin(path):
    shutil.copy2(path, twin := path.with_name("twin"))
    twin.replace(path)


def refill(path):
    """With other weights after the same header, and the same size and date."""
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # a clock may not have ticked yet
        with path.open("r+b") as file:
            file.seek(8192)
            file.write(b"\x55" * (status.st_size - 8192))
        os.utime(path, ns=(0, status.st_mtime_ns))


@pytest.mark.parametrize("caching", _native.Caching)
def test_a_file_with_new_permissions_is_still_read(path, caching):
    whole, file, context = path.read_bytes(), WeightFile(path), copy_context()
    context.run(CACHING.set, caching)
    path.chmod(0o400)
    assert context.run(file.read, 5, 70_000).tobytes() == whole[5:70_005]
    path.chmod(0o600)
    assert file.read_each([64], 32).tobytes() == whole[64:96]


def test_a_twin_passes_only_where_inode_numbers_move(path):
    """Samples would miss a twin that differs in a few weights."""
    whole, file = path.read_bytes(), WeightFile(path)
    replace_by_a_twin(path)
    kind = subprocess.check_output(["stat", "--file-system", "--format=%T", path], text=True)
    if kind.startswith(("overlay", "fuse", "exfat", "msdos", "cifs", "smb2", "v9fs")):
        assert file.read(5, 70_000).tobytes() == whole[5:70_005]
    else:
        with pytest.raises(ModelError, match="changed or replaced"):
            file.read(5, 70_000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (overwrite, "changed or replaced"),
        (lambda path: os.truncate(path, 100), "changed or replaced"),
        (refill, "changed or replaced"),
        (lambda path: (replace_by_a_twin(path), refill(path)), "changed or replaced"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "changed or replaced"),
        (Path.unlink, "removed"),
    ],
)
def test_a_file_that_is_no_longer_the_same_is_refused(path, change, message):
    file = WeightFile(path)
    held = file.read(0, 1 << 20)
    before = held.tobytes()
    change(path)
    for read in (lambda: file.read(4096, 1 << 19), lambda: file.read_each([0, 64], 32)):
        with pytest.raises(ModelError, match=f"weights: the file was {message}"):
            read()
    assert held.tobytes() == before


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize(("memory", "stays"), [(1 << 30, True), (48 << 20, False)])
def test_the_file_stays_cached_only_if_there_is_room_for_both(
    memory, stays, is_cached, store, tmp_path
):
    path, size = tmp_path / "weights", 32 << 20
    with path.open("wb") as file:
        file.write(b"\1" * size)
        os.fsync(file.fileno())

    def run(*command):
        return subprocess.run([*command, path], capture_output=True, check=True).stdout.strip()

    if run("stat", "-f", "-c", "%T") == b"tmpfs":
        pytest.skip("files in memory have no other copy")
    weight = WeightFile(path).weight("w", (size // 4096, 1024), "F32", 0)
    if not is_cached:
        evict(path)
    store([weight], available_memory=memory).load([Slice.of(weight, 0)])
    assert (int(run("fincore", "-bno", "RES")) > size // 2) == stays

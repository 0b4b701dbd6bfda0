"""Lookup tables stay in the model's file."""

import os
import shutil
import threading
from dataclasses import replace

import gguf
import numpy as np
import pytest

from runtime.backends.common import tables
from runtime.backends.common.readers import Readers
from runtime.conversion import quantized, save_gguf
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.graph.row_formats import ROW_FORMATS
from runtime.loader import Loader
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from support.backend_runs import batch_of, feed, opened
from support.tiny_deepseek41 import write_folder
from support.tiny_models import tiny_model
from support.watched_experts import Picking

TABLE = "per_layer_token_embd.weight"
TOKENS = np.random.default_rng(0).integers(260, size=70)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("tables") / "packed", packed=True)


@pytest.fixture(scope="module")
def file(folder):
    save_gguf(quantized(open_checkpoint(folder), "q8_0"), path := folder.with_suffix(".gguf"))
    return path


@pytest.mark.parametrize("piece", [1 << 18, 1000])
@pytest.mark.parametrize("source", ["folder", "file"])
def test_rows_are_those_of_the_whole_table(source, piece, request, monkeypatch):
    monkeypatch.setattr(tables, "_VALUES_PER_PIECE", piece)
    graph = build_graph(open_checkpoint(request.getfixturevalue(source)))
    readers, seen = Readers(read_machine().plan_teams(1)), []
    inputs, whole = tables.TableInputs(graph.inputs.values(), 4, readers), graph.tables[0].floats()
    for cuts in [(0, 63), (0, 1)], [(63, 70), (1, 2)]:
        chunks = [
            (TOKENS[a:b], a, pages) for (a, b), pages in zip(cuts, ([3, 0], [1, 2]), strict=True)
        ]
        inputs.step(batch_of(*chunks), seen.append)
        for name, op in graph.inputs.items():
            rows = np.vstack([op.rows(TOKENS)[a:b] for a, b in cuts])
            np.testing.assert_array_equal(seen[-1].inputs[name], whole[rows].reshape(len(rows), -1))


class Spy:
    """Has no way to read a range of rows."""

    def __init__(self, table):
        self.table, self.calls = table, []

    def announce(self, rows):
        self.calls.append("announce")

    def gather(self, rows):
        self.calls.append("gather")
        return self.table.pick(rows)


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu"])
@pytest.mark.parametrize(("name", "count"), [("v4.1", 2), ("gemma4-shared", 1)])
def test_a_step_announces_all_its_rows_and_nothing_loads_a_table(name, count, device, file):
    model = open_checkpoint(file if name == "v4.1" else tiny_model(name).folder)
    table = replace(model.tensors[TABLE], read=(spy := Spy(model.tensors[TABLE])))
    graph = build_graph(replace(model, tensors={**model.tensors, TABLE: table}))
    assert graph.tables == [table] and table not in graph.weights
    with opened(graph, device) as backend:
        spy.calls.clear()  # of any warm-up
        assert np.isfinite(feed(backend, TOKENS[:3])).all()
    assert spy.calls == ["announce"] * count + ["gather"] * count


def test_long_reads_share_the_back_end_s_readers(monkeypatch):
    monkeypatch.setattr(tables, "_VALUES_PER_PIECE", 32)
    model, threads = Picking(), set()
    monkeypatch.setattr(tables, "_fill", lambda _: threads.add(threading.current_thread()))
    with opened(model.graph) as backend:
        for _ in range(5):
            feed(backend, TOKENS % 6)
    assert 0 < len(threads) <= 4 and threading.current_thread() not in threads


def test_quantizing_at_load_leaves_a_table_alone(folder):
    tensors = Loader(model=folder, quantize="q4_0").checkpoint(None).tensors
    assert (tensors["blk.1.engram_kv.weight"].type, tensors[TABLE].type) == ("Q4_0", "F32")


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"GGUF")
    os.utime(path, ns=(1, 1))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.remove, "was removed"),
        (overwrite, "was changed"),
        (lambda p: os.truncate(p, 9), "was changed"),
    ],
)
def test_a_file_that_changes_is_named(file, tmp_path, harm, message):
    path = shutil.copy(file, tmp_path / "mine.gguf")
    with opened(build_graph(open_checkpoint(path))) as backend:
        feed(backend, TOKENS[:2])
        harm(path)
        with pytest.raises(ModelError, match=f"mine.gguf: the file {message}"):
            feed(backend, TOKENS[:2])


@pytest.mark.parametrize("scale", [None, 0.25])
def test_a_gguf_s_fp8_table(scale, tmp_path):
    """Its rows need not be whole blocks."""
    codes = np.random.default_rng(0).integers(127, size=(9, 20), dtype=np.uint8)
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "qwen4exp")
    writer.add_tensor_info(TABLE, codes.shape, np.dtype(np.float32), codes.nbytes, 43)
    if scale:
        writer.add_tensor_info("per_layer_token_embd.scale", (1,), np.dtype(np.float32), 4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in [codes, np.float32([scale])] if scale else [codes]:
        writer.write_tensor_data(values)
    writer.close()
    table, rows = open_checkpoint(path).tensors[TABLE], np.array([8, 0, 8, 3])
    expected = ROW_FORMATS["FP8_128"].levels[codes] * (scale or 1)
    np.testing.assert_array_equal(table.pick_floats(rows), expected[rows])
    np.testing.assert_array_equal(table.floats(), expected)

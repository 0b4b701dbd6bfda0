import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from runtime.checkpoint import Checkpoint
from runtime.conversion import quantized, save_gguf
from runtime.errors import ModelError
from runtime.graph import Weight
from runtime.locate import open_checkpoint
from support.gguf_files import small_llama
from support.tiny_models import tiny_model


def convert(*arguments):
    command = [sys.executable, "-m", "runtime.convert", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def source(tmp_path):
    return open_checkpoint(small_llama().write(tmp_path / "source.gguf"))


@pytest.mark.parametrize("recipe", ["q8_0", "q4_0", "f16", "bf16", "f32"])
def test_every_type_is_what_gguf_makes(recipe, tmp_path):
    original = open_checkpoint(tiny_model("v3").folder)
    save_gguf(quantized(original, recipe), tmp_path / "m.gguf")
    for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors:
        values, expected = original.tensors[tensor.name].floats(), recipe.upper()
        if values.ndim == 1 or "ffn_gate_inp" in tensor.name:
            expected = "F32"
        elif (recipe, tensor.name) == ("q4_0", "output.weight"):
            expected = "Q8_0"
        assert tensor.tensor_type.name == expected
        np.testing.assert_array_equal(tensor.data, gguf.quantize(values, tensor.tensor_type))


def test_keys_have_the_types_that_llama_cpp_demands(tmp_path):
    save_gguf(quantized(open_checkpoint(tiny_model("v3").folder), "Q8_0"), tmp_path / "m.gguf")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    expected = {
        "general.file_type": ["UINT32"],
        "deepseek2.block_count": ["UINT32"],
        "deepseek2.rope.freq_base": ["FLOAT32"],
        "deepseek2.expert_weights_norm": ["BOOL"],
        "tokenizer.ggml.eos_token_id": ["UINT32"],
        "tokenizer.ggml.token_type": ["ARRAY", "INT32"],
    }
    assert {key: [kind.name for kind in fields[key].types] for key in expected} == expected


def test_the_keys_that_the_specification_requires_are_added(tmp_path):
    contents = small_llama()
    contents.keys["tokenizer.ggml.padding_token_id"] = 2**32 - 1
    save_gguf(open_checkpoint(contents.write(tmp_path / "in.gguf", "Q8_0")), tmp_path / "m.gguf")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    for key, value in {
        "general.alignment": 32,
        "general.quantization_version": 2,
        "tokenizer.ggml.padding_token_id": 2**32 - 1,
    }.items():
        assert (fields[key].contents(), fields[key].types) == (value, [gguf.GGUFValueType.UINT32])


def test_rows_that_blocks_do_not_divide_stay_floats():
    tensors = quantized(open_checkpoint(tiny_model("awkward").folder), "q4_0").tensors
    assert {weight.type for weight in tensors.values()} == {"F16", "F32"}


def test_a_tied_head_gets_the_finer_type(source):
    assert quantized(source, "q4_0").tensors["token_embd.weight"].type == "Q8_0"


def test_unknown_type(source):
    with pytest.raises(ValueError, match=r"'q9'.*q8_0"):
        quantized(source, "q9")


def test_a_large_tensor_streams(tmp_path):
    def read(start, stop):
        return np.arange(start, stop, dtype=np.float32).repeat(1024).reshape(-1, 1024).view("u1")

    weight = Weight("t", (32768, 1024), "F32", read)
    large = Checkpoint(tmp_path / "none", {"general.architecture": "llama"}, {"t": weight})
    reports = []
    tracemalloc.start()
    save_gguf(quantized(large, "bf16"), tmp_path / "m.gguf", lambda *report: reports.append(report))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 3
    assert reports[-1][1:] == (weight.nbytes // 2,) * 2
    written = open_checkpoint(tmp_path / "m.gguf").tensors["t"].floats()
    np.testing.assert_allclose(written[:, -1], np.arange(32768), rtol=2**-8)


def test_ctrl_c_keeps_the_old_file_and_leaves_nothing_else(source, tmp_path):
    def interrupt(*report):
        raise KeyboardInterrupt

    (output := tmp_path / "m.gguf").write_text("GGUF old")
    with pytest.raises(KeyboardInterrupt):
        save_gguf(source, output, interrupt)
    assert output.read_text() == "GGUF old"
    assert set(tmp_path.iterdir()) == {output, source.path}


def test_a_killed_conversion_leaves_nothing_that_loads(source, tmp_path):
    script = """
import os, pathlib, sys
from runtime.locate import open_checkpoint
from runtime.conversion import save_gguf
source, output = map(pathlib.Path, sys.argv[1:])
def die(label, done, total):
    if done > total / 2:
        os.kill(os.getpid(), 9)
save_gguf(open_checkpoint(source), output, die)
"""
    output = tmp_path / "m.gguf"
    result = subprocess.run([sys.executable, "-c", script, source.path, output])
    assert result.returncode == -signal.SIGKILL
    assert not output.exists()
    with pytest.raises(ModelError, match="cut off"):
        open_checkpoint(tmp_path / "m.gguf.partial")

    save_gguf(source, output)
    assert set(tmp_path.iterdir()) == {output, source.path}
    save_gguf(source, tmp_path / "undisturbed.gguf")
    assert output.read_bytes() == (tmp_path / "undisturbed.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("source.gguf", "overwrite the source"), (".", "regular file"), ("no/m.gguf", "No such file")],
)
def test_bad_output(name, cause, source, tmp_path):
    with pytest.raises(ModelError, match=cause):
        save_gguf(source, tmp_path / name)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(source, output, cause, folder):
    before = contents(folder)
    with pytest.raises(ModelError, match=cause):
        save_gguf(open_checkpoint(source), output)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["notes.txt", "notes.gguf", "m.gguf.partial"])
def test_only_a_gguf_is_replaced(name, source, tmp_path):
    (tmp_path / name).write_text("notes")
    assert_refused(source.path, tmp_path / name.removesuffix(".partial"), "not a GGUF", tmp_path)


def test_another_gguf_is_replaced(source, tmp_path):
    output = small_llama().write(tmp_path / "m.gguf")
    save_gguf(quantized(source, "q8_0"), output)
    assert open_checkpoint(output).tensors["blk.0.attn_q.weight"].type == "Q8_0"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_folder_s_own_files_are_not_replaced(name, tmp_path):
    folder = shutil.copytree(tiny_model("llama").folder, tmp_path / "source")
    assert_refused(folder, folder / name, "overwrite the source", tmp_path)


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_no_shard_of_the_source_is_replaced_under_any_name(link, tmp_path):
    small_llama().write(tmp_path / "m.gguf", split_max_tensors=4)
    first, _, output = sorted(tmp_path.iterdir())
    if link:
        link(output, tmp_path / "alias.gguf")
        link(output, tmp_path / "other.gguf.partial")
        assert_refused(first, tmp_path / "other.gguf", "is a link", tmp_path)
        output = tmp_path / "alias.gguf"
    assert_refused(first, output, "overwrite the source", tmp_path)


def test_the_source_is_not_taken_for_an_unfinished_output(tmp_path):
    source = small_llama().write(tmp_path / "m.gguf.partial")
    assert_refused(source, tmp_path / "m.gguf", "overwrite the source", tmp_path)


def test_nothing_is_written_in_the_hub_s_cache(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    (snapshot := tmp_path / "hub/models--a--b/snapshots/1").mkdir(parents=True)
    small_llama().write(snapshot / "m.gguf")
    (tmp_path / "short").symlink_to(snapshot)
    assert_refused(source.path, tmp_path / "short/m.gguf", "Hugging Face cache", tmp_path)


def test_a_full_disk_is_seen_before_any_work(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match="only 1,000 are free"):
        save_gguf(source, tmp_path / "m.gguf")


def test_the_command(tmp_path):
    result = convert(tiny_model("qwen3moe").folder, "-o", tmp_path / "m.gguf", "--type", "Q4_0")
    assert result.returncode == 0, result.stderr
    assert open_checkpoint(tmp_path / "m.gguf").tensors["blk.0.ffn_up_exps.weight"].type == "Q4_0"


def test_the_command_refuses_a_model_that_would_not_load(tmp_path):
    path = small_llama().update({"block_count": 2}).write(tmp_path / "source.gguf")
    result = convert(path, "-o", tmp_path / "m.gguf")
    assert result.returncode == 1
    assert result.stderr == f"error: {path}: tensor blk.1.attn_norm.weight is missing\n"
    assert list(tmp_path.iterdir()) == [path]

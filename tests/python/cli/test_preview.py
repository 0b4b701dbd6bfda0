"""`doctor -hf`, against a mock hub on loopback."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest

from runtime.backends.common import options as backend_options
from runtime.cli import obstacles, preview
from runtime.cli.doctor import main
from runtime.machine import read_machine
from support.gguf_files import small_llama
from support.text_models import chat_model
from support.tiny_models import tiny_model

ROWS = 20_000  # so that the weights dwarf the header


@pytest.fixture
def doctor(command, known_limits, mock_hub):
    return lambda *flags: command(main, "-hf", *flags)


def llama():
    contents = small_llama()
    contents.keys |= chat_model().metadata | {"general.description": "x" * 100_000}
    contents.tensors["token_embd.weight"] = np.ones((ROWS, 64), np.float32)
    contents.tensors["rope_freqs.weight"] = np.ones(8, np.float32)
    return contents


def publish(hub, folder, **files):
    (folder := folder / "repository").mkdir()
    for quant, (contents, options) in files.items():
        contents.write(folder / f"m-{quant}.gguf", quant, **options)
    hub.publish("a/b", folder)
    return hub.repositories["a/b"]


def with_type(data, tensor, number):
    at = data.index(tensor.encode()) + len(tensor) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


def fetched(hub, suffix):
    spans = (span for _, path, span in hub.requests if path.endswith(suffix))
    return sum(1 - int(a) + int(b) for a, b in (s.removeprefix("bytes=").split("-") for s in spans))


def facts(out):
    return [line for line in out.splitlines() if line.startswith(("context", "decode", "prefill"))]


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 4}], ids=["whole", "split"])
def test_it_says_of_a_gguf_what_it_would_of_the_download(
    doctor, command, mock_hub, tmp_path, options
):
    files = publish(mock_hub, tmp_path, F32=(llama(), options))
    result = doctor("a/b:f32", "-c", 200)
    local = command(main, "-m", tmp_path / "repository" / min(files), "-c", 200)
    assert (result.status, result.err) == (0, "")
    assert len(facts(result.out)) == 3 and facts(result.out) == facts(local.out)
    assert "model: a/b:f32 (llama)\ndownload: 5 MiB" in result.out
    assert fetched(mock_hub, ".gguf") < sum(map(len, files.values())) / 10
    assert not list(tmp_path.glob("hf/**/*.gguf"))


@pytest.mark.parametrize("name", ["v3", "gemma4-moe"])
def test_of_safetensors_it_reads_the_headers_alone(doctor, command, mock_hub, name):
    mock_hub.publish("a/b", folder := tiny_model(name).folder)
    result, local = doctor("a/b", "-c", 100), command(main, "-m", folder, "-c", 100)
    assert result.status == 0 and facts(result.out) == facts(local.out)
    lengths = (struct.unpack("<Q", p.read_bytes()[:8])[0] for p in folder.glob("*.safetensors"))
    assert fetched(mock_hub, ".safetensors") == sum(8 + length for length in lengths)


def test_every_obstacle_is_named(doctor, mock_hub, tmp_path):
    contents = llama().update({"novel_scale": 2.0, "novel_shift": 1.0})
    contents.keys["tokenizer.ggml.pre"] = "novel-rule"
    contents.tensors["blk.0.novel.weight"] = np.ones(64, np.float32)
    files = publish(mock_hub, tmp_path, F16=(contents, {"split_max_tensors": 7}))
    for shard, tensor, number in ((0, "attn_q", 31), (0, "attn_k", 31), (1, "ffn_up", 999)):
        name = sorted(files)[shard]
        files[name] = with_type(files[name], f"blk.0.{tensor}.weight", number)
    result = doctor("a/b")
    *errors, advice = result.err.splitlines()
    causes = ("1 more tensors have the unsupported type Q4_0_4_4; get the model in Q4_0", "999")
    causes += ("blk.0.novel.weight", "novel_scale", "novel_shift", "novel-rule")
    assert result.status == 1 and len(errors) == len(causes)
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    assert "would not help" in advice and "/tmp" not in result.err


def test_an_unknown_architecture_hides_nothing(doctor, mock_hub, tmp_path):
    folder = tiny_model("v3").folder
    mock_hub.publish("a/b", folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "novel", "quantization_config": {"quant_method": "bitsandbytes"}}
    mock_hub.repositories["a/b"] |= {"config.json": json.dumps(config).encode()}
    del mock_hub.repositories["a/b"]["tokenizer.json"]
    result = doctor("a/b")
    assert all(cause in result.err for cause in ("'novel'", "bitsandbytes", "tokenizer.json"))


def test_it_names_a_file_of_the_repository_that_runs(doctor, mock_hub, tmp_path):
    files = publish(mock_hub, tmp_path, **{q: (llama(), {}) for q in ("F16", "Q8_0", "Q4_0")})
    for name in ("m-F16.gguf", "m-Q8_0.gguf"):
        files[name] = with_type(files[name], "blk.0.attn_q.weight", 999)
    assert "instead: -hf a/b:Q4_0 (1 MiB) runs here" in doctor("a/b:F16").err


def test_a_model_that_is_too_large(doctor, mock_hub, tmp_path, monkeypatch):
    publish(mock_hub, tmp_path, F32=(llama(), {}), Q4_0=(llama(), {}))
    small = replace(read_machine(), available_memory=2**20)
    for module in (backend_options, preview, obstacles):
        monkeypatch.setattr(module, "read_machine", lambda: small)
    result = doctor("a/b:F32")
    assert "1 MiB is available" in result.err and "nothing else was found" in result.err


def test_failures_of_the_hub_are_explained(doctor, mock_hub, tmp_path):
    files = publish(mock_hub, tmp_path, F16=(llama(), {"split_max_tensors": 7}))
    assert "no such file or repository" in doctor("a/nothing").err
    assert "has no Q2_K file" in doctor("a/b:Q2_K").err
    mock_hub.ignores_ranges = True
    assert "would send all" in doctor("a/b").err
    mock_hub.ignores_ranges = False
    del files[max(files)]
    assert "00002-of-00002.gguf is missing" in doctor("a/b").err
    files[min(files)] = b"<html>" * 9000
    assert "a web page" in doctor("a/b").err
    mock_hub.gated.add("a/b")
    assert "gated" in doctor("a/b").err

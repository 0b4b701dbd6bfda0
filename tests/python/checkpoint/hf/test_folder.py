import json
import os
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from support.tiny_models import CHAT_TEMPLATE, tiny_model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("llama").folder, tmp_path / "modèle à part")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(tiny_model("mixtral").folder, tmp_path / "sharded")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def refusal(path):
    with pytest.raises(ModelError) as caught:
        build_graph(open_checkpoint(path))
    return str(caught.value)


def test_metadata_has_gguf_keys(folder):
    edit_json(folder / "generation_config.json", temperature=1, top_k=20, repetition_penalty=1.1)
    metadata = open_checkpoint(folder / "model.safetensors").metadata
    sampling = {key: value for key, value in metadata.items() if ".sampling." in key}
    assert sampling == {
        "general.sampling.temp": 1.0,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.1,
    }
    assert isinstance(sampling["general.sampling.temp"], float)
    assert metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert len(metadata["tokenizer.ggml.tokens"]) == metadata["llama.vocab_size"] == 320


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_an_editor_saves_them(encoding, sharded):
    template = sharded / "chat_template.jinja"
    template.write_text("é\n" + CHAT_TEMPLATE, encoding="utf-8")
    expected = open_checkpoint(sharded)
    for path in [template, *sharded.glob("*.json")]:
        text = path.read_text(encoding="utf-8")
        spaced = text if path == template else "\n\t " + text.replace("\n", " \t\n\n")
        path.write_text(spaced, encoding=encoding, newline="\r\n")
    found = open_checkpoint(sharded)
    assert (found.metadata, list(found.tensors)) == (expected.metadata, list(expected.tensors))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n\xa0"a": 1}'.encode(), r"line 2 column 1 (char 2), at '\xa0'"),
        ('{"é": 1}'.encode("cp1252"), "not UTF-8"),
        (rb'{"a": "\ud83d"}', "half of a surrogate pair"),
    ],
)
def test_text_that_cannot_be_read_is_named(name, content, cause, folder):
    (folder / name).write_bytes(content)
    assert refusal(folder).startswith(f"{folder / name}: ")
    assert cause in refusal(folder)


def test_query_rows_are_paired_as_in_gguf_over_any_range(folder):
    stored = load_file(folder / "model.safetensors")["model.layers.1.self_attn.q_proj.weight"]
    expected = stored.reshape(4, 2, 16, -1).swapaxes(1, 2).reshape(stored.shape)
    weight = open_checkpoint(folder).tensors["blk.1.attn_q.weight"]
    for start, stop in [(0, 128), (3, 4), (31, 97)]:
        np.testing.assert_array_equal(weight.read_floats(start, stop), expected[start:stop])


def test_harmless_extras_are_skipped_whatever_their_type(folder):
    expected = open_checkpoint(folder).tensors.keys()
    extras = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.3.eh_proj.weight",
        "vision_tower.position_ids",
    ]
    edit_tensors(folder, {name: np.ones(4, np.int64) for name in extras})
    assert open_checkpoint(folder).tensors.keys() == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.layers.0.mystery.weight": np.ones(4, "f4")}, "0.mystery.weight has no place"),
        ({"model.norm.weight": np.ones(128, np.int8)}, "norm.weight has the unsupported type I8"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"model.layers.0.self_attn.q_proj.weight": np.ones((6, 128), "f4")}, "not 4 heads"),
    ],
)
def test_bad_tensors(changes, cause, folder):
    edit_tensors(folder, changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_attention_heads": "4"}, "num_attention_heads is '4'"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"rope_scaling": 2}, "rope_scaling is 2, not an object"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "with bitsandbytes"),
    ],
)
def test_bad_configuration(changes, cause, folder):
    edit_json(folder / "config.json", **changes)
    assert refusal(folder).startswith(f"{folder}/config.json: ")
    assert cause in refusal(folder)


def with_header(content):
    data = content if isinstance(content, bytes) else json.dumps({"t": content}).encode()
    return struct.pack("<Q", len(data)) + data + bytes(64)


ONE_VALUE = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "past the limit": struct.pack("<Q", 2**60) + b"{}",
    "invalid JSON: Expecting": with_header(b"{oops"),
    "nested too deeply": with_header(b"[" * 100_000),
    "4,194,304 values": with_header(b"[" + b"[]," * 2**21 + b"0]"),
    "tensor u overlaps": with_header(json.dumps(dict.fromkeys("tu", ONE_VALUE)).encode()),
    "an object was expected": with_header(b"[]"),
    "damaged at tensor t": with_header({"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}),
    "not shape [2]": with_header({"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}),
    "cut off": with_header({"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_weight_files(cause, folder):
    (path := folder / "model.safetensors").write_bytes(BAD_FILES[cause])
    assert refusal(folder).startswith(f"{path}: ")
    assert cause in refusal(folder).removeprefix(str(path))


def test_cut_off_and_missing_shards(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    os.truncate(shard, shard.stat().st_size - 1)
    assert f"{shard}: the file is cut off" in refusal(sharded)
    shard.unlink()
    assert f"{shard.name} is missing" in refusal(sharded)


def test_an_index_cannot_point_outside_the_folder(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"t": "../other.safetensors"})
    assert "files of this folder" in refusal(sharded)


def test_folders_of_other_things(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled .bin weights are never read" in refusal(folder)
    (folder / "config.json").rename(folder / "m.gguf")
    assert f"such as {folder}/m.gguf" in refusal(folder)

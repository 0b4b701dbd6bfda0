"""DeepSeek V4.1 against llama.cpp: stored predictions, and the binaries in LLAMA_CPP_BIN."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from runtime.checkpoint.quantized.eight_bit import scaled_bytes
from runtime.checkpoint.settings import Settings
from runtime.conversion import quantized, save_gguf
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.families.common.engram import config_keys, token_keys
from runtime.families.common.streams import LaggedConnections
from runtime.graph import ops
from runtime.graph.passes.stages import RESIDUAL, cut_graph
from runtime.graph.reference import Reference
from runtime.graph.weight import Weight
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from support.backend_runs import feed, logits_of, worst_error
from support.hybrid import hybrid
from support.machine_tree import write_machine
from support.tiny_deepseek41 import LENGTH, ROWS, STORED, convert, llama_cpp_logits, write_folder

STEPS = {"one chunk": (), "many": (7, 40, 41, 65), "token by token": range(1, LENGTH)}
TOKENS = np.load(STORED)["tokens"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("v41") / "floats")


@pytest.fixture(scope="module")
def packed(folder):
    return write_folder(folder.with_name("packed"), packed=True, draft=True)


@pytest.fixture(scope="module")
def graph(folder):
    return build_graph(open_checkpoint(folder))


@pytest.fixture(scope="module")
def converted(packed, llama_cpp_dir):
    return convert(llama_cpp_dir, packed)


def error_of(logits):
    return worst_error(logits[ROWS], np.load(STORED)["logits"].astype(np.float32))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("steps", STEPS)
def test_from_safetensors(graph, steps, shards):
    assert error_of(logits_of(graph, TOKENS, STEPS[steps], tensor_parallel=shards)) < 0.01


def test_on_two_nodes(graph, tmp_path):
    machine = read_machine(write_machine(tmp_path / "m", [1, 1]))
    assert error_of(logits_of(graph, TOKENS, (70, 71), threads=2, machine=machine)) < 0.01


@pytest.mark.parametrize("device", ["hybrid-cpu", "cuda"])
def test_on_the_hybrid_path(graph, device):
    with hybrid(graph, device, resident_share=0.5) as backend:
        assert error_of(feed(backend, TOKENS, (40, 46, 47, 48))) < 0.01


def test_a_pipeline_cuts_between_the_layers_that_share_a_cache(graph):
    inputs = None
    for stage in cut_graph(graph, [1, 1, 1]):
        [rows] = Reference(TOKENS, inputs=inputs).outputs(stage).values()
        inputs = {RESIDUAL: rows}
    assert error_of(rows) < 0.01


def test_fp8_tiles_and_mxfp4_stay_packed_and_keep_their_values(folder, packed):
    floats, tensors = (open_checkpoint(source).tensors for source in (folder, packed))
    assert tensors.keys() == floats.keys()
    assert tensors["blk.1.engram_kv.weight"].type == "FP8_128"
    assert tensors["blk.1.ffn_up_exps.weight"].type == "MXFP4"
    for name, weight in tensors.items():
        np.testing.assert_array_equal(weight.floats(), floats[name].floats(), name)
    graph = build_graph(open_checkpoint(packed))
    assert (
        worst_error(logits_of(graph, TOKENS[:5]), Reference(TOKENS[:5]).outputs(graph)["logits"])
        < 0.03
    )


def stored(name, kind, values):
    return Weight(name, values.shape, kind, lambda start, stop: values[start:stop].view(np.uint8))


def test_fp8_tiles_of_any_scales_round_only_subnormals():
    import torch

    random = np.random.default_rng(0)
    codes = (random.integers(127, size=(70, 160)) | random.integers(2, size=(70, 160)) << 7).astype(
        "u1"
    )
    scales = np.exp2(random.integers(-26, 0, (3, 5))).astype(np.float32)

    def joined():
        parts = {"w": stored("w", "F8_E4M3", codes), "w_scale": stored("s", "F32", scales)}
        return scaled_bytes(parts, "w", (32, 32)).floats()

    each = scales.repeat(32, axis=0)[:70].repeat(32, axis=1)
    largest = np.maximum.reduceat(each, [0, 128], axis=1).repeat([128, 32], axis=1)
    values = torch.from_numpy(codes).view(torch.float8_e4m3fn).float() * torch.from_numpy(
        each / largest
    )
    np.testing.assert_array_equal(
        joined(), values.to(torch.float8_e4m3fn).float().numpy() * largest
    )
    scales[1, 2] *= 3
    with pytest.raises(ModelError, match="not a power of two"):
        joined()


def test_llama_cpp_converts_to_the_same_keys_and_values(folder, converted):
    ours, theirs = open_checkpoint(folder), open_checkpoint(converted[0])
    for key, value in theirs.metadata.items():
        if ".ple." in key or ".engram." in key:
            assert ours.metadata[key] == value, key
    assert error_of(logits_of(build_graph(quantized(theirs, "f32")), TOKENS)) < 0.01


@pytest.mark.skipif("LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
@pytest.mark.usefixtures("llama_cpp_dir")
def test_llama_cpp_runs_our_gguf(folder, tmp_path):
    save_gguf(quantized(open_checkpoint(folder), "f32"), path := tmp_path / "m.gguf")
    assert error_of(llama_cpp_logits(path, TOKENS)[0]) < 0.001


def test_our_gguf(packed, tmp_path):
    save_gguf(quantized(open_checkpoint(packed), "f32"), path := tmp_path / "m.gguf")
    assert error_of(logits_of(build_graph(open_checkpoint(path)), TOKENS)) < 0.01


SWITCHED_OFF = {
    "the indexers": (ops.Attend, lambda op: replace(op, choice=None)),
    "the compressed rows": (ops.Attend, lambda op: replace(op, choice=None, compressed=None)),
    "the candidates": (ops.Select, lambda op: replace(op, within=None)),
    "the newest block": (ops.Select, lambda op: replace(op, local=0)),
    "an entry's position": (ops.Rotate, lambda op: replace(op, rope=replace(op.rope, lag=0))),
    "Engram": (ops.MatchGate, lambda op: op * 0.0),
    "the token map": (ops.NgramEmbed, lambda op: replace(op, ids=None)),
}


@pytest.mark.parametrize("part", SWITCHED_OFF)
def test_fails_without(graph, part):
    kind, change = SWITCHED_OFF[part]
    changed = graph.rewritten(lambda op: change(op) if isinstance(op, kind) else op)
    assert error_of(Reference(TOKENS).outputs(changed)["logits"]) > 0.05


def test_fails_if_a_branch_reads_by_its_own_weights(folder, monkeypatch):
    def through(self, layer, name, branch, lagged=LaggedConnections.through):
        own = self._weights(layer, f"hc_{name}")
        return lagged(replace(self, earlier=own), layer, name, branch)

    monkeypatch.setattr(LaggedConnections, "through", through)
    assert error_of(logits_of(build_graph(open_checkpoint(folder)), TOKENS)) > 0.05


def test_the_published_model_s_hashes():
    """The multipliers are those in llama.cpp's tests, and the sizes those in the model's config."""
    config = {"engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682]}
    config |= {"engram_vocab_size": 16000000, "engram_compressed_vocab_size": 99092}
    keys = config_keys(Settings(config | {"engram_n_heads": 8, "engram_head_dim": 256}))
    assert keys["ple.layer_multipliers"][::4] == [76632096046245, 67716810739261]
    assert keys["ple.head_offsets"][24] == 384006168


def test_tokens_that_are_spelled_alike_share_an_id():
    groups = [
        ["the", "ĠThe", "THEĊ", "thÃ©", "ï½Ķhe"],  # with é, and a full-width t
        ["Ġ", "ĊĊ", "ĉĠč"],
        ["aĠb", "AĊĊb"],
        ["Ã"],  # parts of characters stay apart
        ["ã"],
        ["Ìģ"],  # an accent alone
        ["<｜User｜>", "<|user|>"],
    ]
    pieces = [piece for group in groups for piece in group]
    values = {"tokenizer.ggml.tokens": pieces, "ple.layers": [1]}
    expected = [index for index, group in enumerate(groups) for _ in group]
    assert token_keys(Settings(values)) == {"engram.token_map": expected}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"engram_compressed_vocab_size": 99}, "it is not this model's"),
        ({"engram_vocab_size": 12}, "engram_num_embeddings"),
        ({"engram_n_heads": 1 << 20}, "n-gram heads"),
        ({"engram_pad_token_id": 999}, "no token 999"),
        ({"kv_source_layer_ids": [3, 4]}, "no layer up to 1 caches"),
        ({"index_source_layer_ids": [1, 4, 6]}, "no layer up to 3 has an indexer"),
        ({"candidate_topk_blocks": 1}, "top 6 of 1 candidates"),
        ({"candidate_source_layer_id": 5}, "candidate_"),
        ({"gate_temp": 2}, "gate_temp"),
    ],
    ids=str,
)
def test_settings_that_disagree_are_refused(folder, tmp_path, change, message):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(folder / name)
    with pytest.raises(ModelError, match=message):
        build_graph(open_checkpoint(tmp_path))

"""The other forms in which folders hold a family, and the settings that differ by layer."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu.plan import MemoryPlan
from runtime.conversion import quantized
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.graph import ops
from runtime.locate import open_checkpoint
from support.logits import logits_of, row_errors
from support.tiny_models import tiny_model

MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "block_sparse_moe": "feed_forward",
}


def parts_of(name):
    folder = tiny_model(name).folder
    tensors = {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def saved(folder, name, config, tensors, file="model.safetensors"):
    ignored = shutil.ignore_patterns("model*")
    shutil.copytree(tiny_model(name).folder, folder, ignore=ignored, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / file)
    return open_checkpoint(folder)


def assert_matches(checkpoint, name):
    model = tiny_model(name)
    (logits,) = logits_of(checkpoint, model.tokens, 128)
    assert row_errors(logits, model.logits).max() < 0.01


def in_mistral_format(tensors):
    renamed = {}
    for name, tensor in tensors.items():
        if "q_proj" in name or "k_proj" in name:  # heads of 32, whose pairs become neighbours
            tensor = (
                tensor.reshape(-1, 2, 16, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
            )
        for usual, own in MISTRAL_NAMES.items():
            name = name.replace(usual, own)
        renamed[name] = tensor
    return renamed


@pytest.mark.parametrize("name", ["llama", "mixtral", "deci"])
def test_mistral_format(name, tmp_path):
    config, tensors = parts_of(name)
    file = "consolidated.safetensors"
    assert_matches(saved(tmp_path, name, config, in_mistral_format(tensors), file), name)


def test_mistral_names_are_refused_where_pairs_are_not_adjacent(tmp_path):
    config, tensors = parts_of("qwen2")
    with pytest.raises(ModelError, match=r"attention\.w[qk].* has no place in a qwen2 model"):
        saved(tmp_path, "qwen2", config, in_mistral_format(tensors))


def test_qwen35_beside_its_vision_tower(tmp_path):
    config, tensors = parts_of("qwen3.5")
    tensors = {
        name.replace("language_model.", "").replace("model.", "model.language_model."): tensor
        for name, tensor in tensors.items()
    }
    tensors |= dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones(4, "f4"))
    config = {"model_type": "qwen3_5_moe", "text_config": config}
    assert_matches(saved(tmp_path, "qwen3.5", config, tensors), "qwen3.5")


def test_qwen3vl_experts_as_transformers_saves_them(tmp_path):
    config, tensors = parts_of("qwen3vlmoe")
    tensors |= {n: t.swapaxes(1, 2).copy() for n, t in tensors.items() if ".experts." in n}
    assert_matches(saved(tmp_path, "qwen3vlmoe", config, tensors), "qwen3vlmoe")


def test_mxfp4_experts(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config, floats = parts_of("gpt-oss")
    packed, rng = dict(floats), np.random.default_rng(0)
    for name in [name for name in floats if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = packed.pop(name).shape
        codes = rng.integers(256, size=(experts, rows, columns // 32, 16), dtype=np.uint8)
        exponents = rng.integers(119, 123, size=codes.shape[:-1], dtype=np.uint8)
        packed |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
        parts = map(torch.from_numpy, (codes, exponents))
        floats[name] = convert_moe_packed_tensors(*parts).float().contiguous().numpy()
    expected = saved(tmp_path / "floats", "gpt-oss", config, floats)
    config["quantization_config"] = {"quant_method": "mxfp4"}
    checkpoint = saved(tmp_path / "packed", "gpt-oss", config, packed)

    assert checkpoint.tensors.keys() == expected.tensors.keys()
    for name, weight in checkpoint.tensors.items():
        np.testing.assert_array_equal(weight.floats(), expected.tensors[name].floats(), name)
    assert quantized(checkpoint, "q8_0").tensors["blk.0.ffn_up_exps.weight"].type == "MXFP4"
    tokens = tiny_model("gpt-oss").tokens
    for logits in logits_of(checkpoint, tokens, 128, 1):  # 8-bit inputs flip a few close routes
        assert np.median(row_errors(logits, *logits_of(expected, tokens, 128))) < 0.02


@pytest.mark.parametrize("name", ["qwen2", "qwen2moe"])
def test_qwen_windows_are_where_transformers_puts_them(name, tmp_path):
    import transformers

    config, tensors = parts_of(name)
    config |= {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}
    del config["layer_types"]
    graph = build_graph(saved(tmp_path, name, config, tensors))
    types = transformers.AutoConfig.from_pretrained(tmp_path).layer_types
    windows = [op.window for op in graph.ops if isinstance(op, ops.Cache)]
    assert windows == [7 * (kind == "sliding_attention") for kind in types]
    assert set(windows) == {0, 7}


def test_only_layers_with_attention_take_cache():
    plan = MemoryPlan(
        build_graph(open_checkpoint(tiny_model("deci").folder)), BackendOptions(tensor_parallel=1)
    )
    assert [cache.heads for cache in plan.spec.caches] == [1, 4]


def test_the_first_decilm_lists_its_kv_heads(tmp_path):
    config, tensors = parts_of("mistral")
    config |= {"model_type": "deci", "num_key_value_heads": None}
    config |= {"num_key_value_heads_per_layer": [2, 2, 2]}
    config["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    assert_matches(saved(tmp_path, "mistral", config, tensors), "mistral")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("deci", {"block_configs": [{}]}, "block_configs is .* not a list of 5"),
        ("deci", {"block_configs": [{"attention": {"n_heads_in_group": 3}}] * 5}, "groups of 3"),
        ("gpt-oss", {"layer_types": ["chunked_attention"] * 3}, "'chunked_attention' is not"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("qwen3next", {"linear_num_key_heads": 3}, "in_proj_qkvz.weight has 512 rows"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "6/4 heads"),
        ("qwen3.5", {"linear_value_head_dim": 16}, "rows, expected"),
    ],
)
def test_bad_layer_settings_are_named(name, changes, cause, tmp_path):
    config, tensors = parts_of(name)
    with pytest.raises(ModelError, match=cause):
        build_graph(saved(tmp_path, name, config | changes, tensors))


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("glm-5", "deepseek_sparse_attention"),
        ("glm5-next", "deepseek_sparse_attention"),
        ("qwen4exp", "qwen_sparse_attention"),
        ("minimax-m3", "minimax_m3_sparse"),
    ],
)
def test_older_names_of_layer_types(name, older, tmp_path):
    source = tiny_model(name).folder
    config = shutil.copytree(source, tmp_path / name) / "config.json"
    assert "indexed_attention" in config.read_text()
    config.write_text(config.read_text().replace("indexed_attention", older))
    assert open_checkpoint(config.parent).metadata == open_checkpoint(source).metadata

"""What published files have, and neither transformers nor today's converter writes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime import ModelError
from runtime.checkpoint.layout import normalized
from runtime.conversion.quantize import encoded
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from support.backend_runs import feed, opened
from support.logits import row_errors
from support.quantized_folders import fp8_blocks, write_twins
from support.tiny_models import tiny_model


def logits_of(checkpoint, name, **options):
    with opened(build_graph(checkpoint), **options) as backend:
        return feed(backend, tiny_model(name).tokens)


def assert_matches(checkpoint, name):
    assert row_errors(logits_of(checkpoint, name), tiny_model(name).logits).max() < 0.01


def restated(name, keys, tensors=None):
    model = open_checkpoint(tiny_model(name).folder)
    metadata = model.metadata | {model.settings.prefix + key: value for key, value in keys.items()}
    return normalized(replace(model, metadata=metadata, tensors=model.tensors | (tensors or {})))


def test_early_v4_files_keep_their_last_layer():
    """antirez's state one drafting layer beside a `block_count` of 43, which leaves it out."""
    assert_matches(restated("v4", {"nextn_predict_layers": 1, "swiglu_clamp_shexp": None}), "v4")


@pytest.mark.parametrize("held", [[], ["attn_norm.weight", "nextn.eh_proj.weight"]])
def test_unsloth_s_glm_5_3_flash(held):
    model = open_checkpoint(tiny_model("glm5-next").folder)
    layers = model.settings.integer("block_count")
    keys = {"block_count": layers + 1, "nextn_predict_layers": 1}
    keys |= {"attention.indexer.index_share_mtp": True}
    keys |= {"attention.indexer.kpool_select_tail": None}
    drafting = {f"blk.{layers}.{name}": model.tensors["output_norm.weight"] for name in held}
    assert_matches(restated("glm5-next", keys, drafting), "glm5-next")


def test_early_minimax_m3_files_attend_to_every_token():
    whole = restated("minimax-m3", {"attention.indexer.top_k": 512})
    early = replace(whole, metadata={k: v for k, v in whole.metadata.items() if "indexer" not in k})
    with pytest.raises(ModelError, match=r"index\w*.* has no place"):
        build_graph(early)
    early = replace(early, tensors={n: w for n, w in whole.tensors.items() if "indexer" not in n})
    errors = row_errors(logits_of(early, "minimax-m3"), logits_of(whole, "minimax-m3"))
    assert errors.max() < 0.01


def test_minimax_m2_s_name_for_fp8(tmp_path):
    packed, _ = write_twins("minimax-m2", fp8_blocks("fp8"), tmp_path)
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"]["fmt"] = "float8_e4m3fn"
    (packed / "config.json").write_text(json.dumps(config))
    assert open_checkpoint(packed).tensors["blk.0.attn_q.weight"].type == "FP8_128"


def test_kimi_k2_5_s_folder_wraps_k2(tmp_path):
    folder = shutil.copytree(tiny_model("kimi-k2").folder, tmp_path / "model")
    config, weights = folder / "config.json", folder / "model.safetensors"
    text = json.loads(config.read_text())
    config.write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    tensors = {f"language_model.{name}": np.array(t) for name, t in load_file(weights).items()}
    for name in ("vision_tower.patch_embed.proj.weight", "mm_projector.proj.0.weight"):
        tensors[name] = np.zeros((2, 2), np.float32)
    save_file(tensors, weights)
    assert_matches(open_checkpoint(folder), "kimi-k2")


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu"])
@pytest.mark.parametrize("name", ["v4", "glm-5", "glm5-next", "qwen4exp"])
def test_small_matrices_may_be_quantized(name, device):
    """Ours stay in float32. Unsloth has Q8_0 for the streams' mixes, for one."""
    model = open_checkpoint(tiny_model(name).folder)
    small = {
        key: encoded(weight, "F16" if weight.columns % 32 else "Q8_0")
        for key, weight in model.tensors.items()
        if key.endswith(("_fn.weight", "_ape.weight", "indexer.proj.weight", "ple_conv1d.weight"))
    }
    assert small
    model = replace(model, tensors=model.tensors | small)
    floats = {key: encoded(weight, "F32") for key, weight in small.items()}
    twin = replace(model, tensors=model.tensors | floats)
    errors = row_errors(logits_of(model, name, device=device), logits_of(twin, name))
    assert np.median(errors) < 0.01

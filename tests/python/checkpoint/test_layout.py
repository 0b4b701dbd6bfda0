import gguf
import numpy as np
import pytest

from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from support.gguf_files import GgufContents, small_llama, with_legacy_latent_layout

RANDOM = np.random.default_rng(0)


def blocks(values, type_name="Q8_0"):
    stored = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[type_name])
    return stored.view(np.uint8).reshape(-1, stored.view(np.uint8).shape[-1])


def assert_rows(weight, expected):
    """Whole, and in ranges that start and end inside an expert or a head."""
    for start, stop in [(0, weight.rows), (1, weight.rows - 1), (5, 7), (weight.rows,) * 2]:
        rows = weight.read(start, stop)
        assert rows.flags.c_contiguous
        np.testing.assert_array_equal(rows, expected[start:stop])


def test_fused_qkv_is_split_without_requantizing(tmp_path):
    contents = small_llama()
    parts = {part: contents.tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"}
    contents.tensors["blk.0.attn_qkv.weight"] = np.vstack(list(parts.values()))
    contents.tensors["blk.0.attn_qkv.bias"] = np.arange(128.0)
    tensors = open_checkpoint(contents.write(tmp_path / "m.gguf", "Q8_0")).tensors
    for part, values in parts.items():
        assert_rows(tensors[f"blk.0.attn_{part}.weight"], blocks(values))
    np.testing.assert_array_equal(tensors["blk.0.attn_k.bias"].floats(), np.arange(64, 96))


def test_fused_and_scattered_experts(tmp_path):
    gate, up, down = RANDOM.standard_normal((3, 12, 10, 64), np.float32)
    stored = {f"blk.0.ffn_down.{index}.weight": down[index] for index in reversed(range(12))}
    stored["blk.0.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], axis=1)
    path = GgufContents("llama", {}, stored).write(tmp_path / "m.gguf", "Q8_0")
    tensors = open_checkpoint(path).tensors
    assert [weight.shape for weight in tensors.values()] == [(12, 10, 64)] * 3
    for part, values in {"gate": gate, "up": up, "down": down}.items():
        assert_rows(tensors[f"blk.0.ffn_{part}_exps.weight"], blocks(values))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"ffn_up.0": (8, 64), "ffn_up.2": (8, 64)}, "ffn_up.1.weight is missing"),
        ({"ffn_up.0": (8, 64), "ffn_up.1": (9, 64)}, "differ in shape"),
        ({"attn_qkv": (128, 64)}, "stored in two forms"),
        ({"attn_qkv": (127, 64)}, "127 rows, expected 128"),
    ],
)
def test_inconsistent_parts(shapes, message, tmp_path):
    contents = small_llama()
    contents.tensors |= {f"blk.0.{name}.weight": np.ones(shape) for name, shape in shapes.items()}
    with pytest.raises(ModelError, match=message):
        open_checkpoint(contents.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize("drafting", [[], ["blk.1.attn_q.weight", "blk.1.nextn.enorm.weight"]])
def test_harmless_extras_are_skipped(drafting, tmp_path):
    contents = small_llama().update({"block_count": 2, "nextn_predict_layers": 1})
    extras = ["v.blk.0.attn_q.weight", "mm.0.bias", "blk.0.attn_rot_embd", "blk.0.attn.k_scale"]
    contents.tensors |= dict.fromkeys(extras + drafting, np.ones(4))
    graph = build_graph(open_checkpoint(contents.write(tmp_path / "m.gguf")))
    assert {weight.name for weight in graph.weights} == small_llama().tensors.keys()


def latent_layer(plain, latent=64):
    tensors = {
        "blk.0.attn_kv_a_mqa.weight": np.ones((latent + 16, 32)),
        "blk.0.attn_k_b.weight": RANDOM.standard_normal((3, latent, plain), np.float32),
        "blk.0.attn_v_b.weight": RANDOM.standard_normal((3, 24, latent), np.float32),
    }
    widths = {"head_count": 3, "kv_lora_rank": latent, "value_length_mla": 24}
    widths["key_length_mla"] = plain + 16
    settings = {f"attention.{key}": value for key, value in widths.items()}
    return GgufContents("deepseek2", {}, tensors).update(settings | {"rope.dimension_count": 16})


@pytest.mark.parametrize(
    ("legacy", "plain", "stored", "derived", "steps"),
    [
        (False, 32, "BF16", "BF16", None),
        (True, 40, "F32", "F32", None),
        (False, 32, "Q8_0", "Q8_0", 127),
        (True, 96, "Q4_0", "Q8_0", 127),
        (True, 40, "Q8_0", "F16", 1024),
    ],
)
def test_key_up_projection_in_both_orientations(legacy, plain, stored, derived, steps, tmp_path):
    contents = latent_layer(plain)
    keys, values = (contents.tensors[f"blk.0.attn_{part}_b.weight"] for part in "kv")
    keys[0, :32, :32] = 0
    if legacy:
        with_legacy_latent_layout(contents)
    tensors = open_checkpoint(contents.write(tmp_path / "m.gguf", stored)).tensors
    kept, made = tensors["blk.0.attn_k_b.weight"], tensors["blk.0.attn_k_b_t.weight"]
    if legacy:
        kept, made, keys = made, kept, keys.transpose(0, 2, 1)

    assert_rows(kept, blocks(keys, stored))
    assert_rows(tensors["blk.0.attn_v_b.weight"], blocks(values, stored))
    assert made.type == derived
    assert_rows(made, made.read(0, made.rows))
    exact = kept.floats().transpose(0, 2, 1)
    # Half a step of the largest value, and the rounding of its scale to F16.
    bound = np.abs(exact).max(axis=-1, keepdims=True) * (0.5 / steps + 2**-11) if steps else 0
    assert np.all(np.abs(made.floats() - exact) <= bound)


def test_a_file_with_both_layouts_needs_no_derivation(tmp_path):
    contents = latent_layer(32)
    split = {
        name: values.reshape(-1, values.shape[-1]) for name, values in contents.tensors.items()
    }
    keys = contents.tensors["blk.0.attn_k_b.weight"]
    with_legacy_latent_layout(contents).tensors.update(split)
    tensors = open_checkpoint(contents.write(tmp_path / "m.gguf", "Q4_0")).tensors
    assert tensors["blk.0.attn_k_b.weight"].shape == keys.shape
    assert_rows(tensors["blk.0.attn_k_b.weight"], blocks(keys, "Q4_0"))
    assert_rows(tensors["blk.0.attn_k_b_t.weight"], blocks(keys.transpose(0, 2, 1), "Q4_0"))

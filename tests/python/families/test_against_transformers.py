"""Every family, from every kind of file, through the CPU back end."""

import numpy as np
import pytest

from runtime.conversion import quantized, save_gguf
from runtime.families import build_graph
from runtime.locate import locate_model, open_checkpoint
from support.everyday_variants import EVERYDAY
from support.gguf_files import GgufContents, with_legacy_latent_layout
from support.large_variants import LARGE
from support.llama_cpp_converter import convert_with_llama_cpp
from support.logits import logits_of, row_errors
from support.random_graphs import reference_logits
from support.tiny_models import tiny_model
from support.tiny_variants import VARIANTS

IN_LLAMA_CPP = [name for name, variant in VARIANTS.items() if variant.in_llama_cpp]
# llama.cpp reads these either way. We write the parts, which its older releases need.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
JOINED |= {f"{x}_down_inject": (f"{x}_down", f"{x}_inject") for x in ("hc_attn", "hc_ffn")}
JOINED["ffn_gate_up_exps"] = ("ffn_gate_exps", "ffn_up_exps")
# By llama.cpp's converter: a stray head_dim, and ratios that are all 0.
MISWRITTEN = {"kimi-linear.attention.value_length", "qwen4exp.attention.compress_ratios"}
MISWRITTEN.add("bailingmoe3.attention.value_length")
UNREAD = {"step35.leading_dense_block_count", "step35.moe_every_n_layers"}  # by llama.cpp too
DEEPSEEKS = ["v2-lite", "v2", "v3", "kimi-k2", "glm-flash"]
SHARDED = ["llama", "awkward", "granitemoe-shared", "qwen3", "v2-lite", "v3", "v3-unusual"]
SHARDED += ["deci-unusual", "minimax-m2", "gpt-oss", "qwen3next", "qwen3.5", *EVERYDAY, *LARGE]


def assert_matches(path, name, **options):
    """Within 1% at every token, in prefill and in decode."""
    model = tiny_model(name)
    for logits in logits_of(open_checkpoint(path), model.tokens, len(model.tokens), 1, **options):
        assert row_errors(logits, model.logits).max() < 0.01


@pytest.fixture(scope="module")
def llama_cpp_files(llama_cpp_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-cpp")
    jobs = [(tiny_model(name).folder, folder / f"{name}.gguf", "f32") for name in IN_LLAMA_CPP]
    jobs.append((tiny_model("v3").folder, folder / "v3-q8_0.gguf", "q8_0"))
    convert_with_llama_cpp(llama_cpp_dir, jobs)
    return folder


@pytest.mark.parametrize("name", VARIANTS)
def test_from_safetensors(name):
    assert_matches(tiny_model(name).folder, name)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_reference_evaluator(name):
    model = tiny_model(name)
    logits = reference_logits(build_graph(open_checkpoint(model.folder)), model.tokens)
    assert row_errors(logits, model.logits).max() < 1e-4


@pytest.mark.parametrize("name", VARIANTS)
def test_from_our_gguf(name, tmp_path):
    save_gguf(quantized(open_checkpoint(tiny_model(name).folder), "f32"), tmp_path / "m.gguf")
    assert_matches(tmp_path / "m.gguf", name)


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_from_llama_cpp_gguf(name, llama_cpp_files):
    assert_matches(llama_cpp_files / f"{name}.gguf", name)


@pytest.mark.parametrize("name", DEEPSEEKS)
def test_from_the_legacy_latent_layout(name, llama_cpp_files, tmp_path):
    contents = with_legacy_latent_layout(GgufContents.read(llama_cpp_files / f"{name}.gguf"))
    assert_matches(contents.write(tmp_path / "legacy.gguf"), name)


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_our_gguf_has_what_llama_cpp_writes(name, llama_cpp_files, tmp_path):
    save_gguf(quantized(open_checkpoint(tiny_model(name).folder), "f32"), tmp_path / "m.gguf")
    ours = GgufContents.read(tmp_path / "m.gguf")
    theirs = GgufContents.read(llama_cpp_files / f"{name}.gguf")
    assert ours.architecture == theirs.architecture
    for joined in theirs.tensors.keys() - ours.tensors.keys():
        layer, _, role = joined.removesuffix(".weight").rpartition(".")
        parts = [ours.tensors.pop(f"{layer}.{part}.weight") for part in JOINED[role]]
        ours.tensors[joined] = np.concatenate(parts, axis=-2)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for tensor, values in theirs.tensors.items():
        np.testing.assert_allclose(ours.tensors[tensor], values, rtol=1e-6, err_msg=tensor)
    settings = {k: v for k, v in theirs.keys.items() if k.startswith(theirs.architecture)}
    for key, value in settings.items():
        assert key in MISWRITTEN | UNREAD or ours.keys.get(key) == pytest.approx(value), key


@pytest.mark.parametrize("shards", [2, 3, 4])
@pytest.mark.parametrize("name", SHARDED)
def test_tensor_parallel(name, shards):
    assert_matches(tiny_model(name).folder, name, threads=shards, tensor_parallel=shards)


# Eight-bit rounding flips a few close routing choices, so these two judge the median token.


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", ["llama3", "qwen3moe", "v3"])
def test_q8_0_cache(name, shards):
    model = tiny_model(name)
    options = {"kv_type": "q8_0", "threads": 2, "tensor_parallel": shards}
    for logits in logits_of(open_checkpoint(model.folder), model.tokens, 128, 1, **options):
        assert np.median(row_errors(logits, model.logits)) < 0.02


@pytest.mark.parametrize("source", ["split", "legacy", "on load"])
def test_q8_0_weights(source, llama_cpp_files, tmp_path):
    model, path = tiny_model("v3"), llama_cpp_files / "v3-q8_0.gguf"
    if source == "legacy":
        contents = with_legacy_latent_layout(GgufContents.read(llama_cpp_files / "v3.gguf"))
        path = contents.write(tmp_path / "legacy.gguf", "Q8_0")
    checkpoint = open_checkpoint(path)
    if source == "on load":
        checkpoint = quantized(open_checkpoint(model.folder), "q8_0")
    for logits in logits_of(checkpoint, model.tokens, 128, 1):
        assert np.median(row_errors(logits, model.logits)) < 0.06


def test_smollm2():
    import torch
    import transformers

    folder = locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    for logits in logits_of(quantized(open_checkpoint(folder), "f32"), tokens, 128, 1):
        assert row_errors(logits, expected).max() < 0.01
    for logits in logits_of(open_checkpoint(folder), tokens, 128, 1):  # as stored, in BF16
        assert logits[-1].argmax() == expected[-1].argmax()
        assert np.median(row_errors(logits, expected)) < 0.01

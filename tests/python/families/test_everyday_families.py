"""Gemma, Mistral, Nemotron-H, MiMo, Step and others, beyond what every family is tested for."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime import LLM, ModelError, Sampling
from runtime.families import build_graph
from runtime.graph import ops
from runtime.locate import open_checkpoint
from support.backend_runs import feed, opened
from support.logits import row_errors
from support.quantized_folders import fp8_blocks, write_twins
from support.random_graphs import reference_logits
from support.tiny_adapters import adapted, tiny_adapter
from support.tiny_models import tiny_model


def with_keys(name, keys):
    model = open_checkpoint(tiny_model(name).folder)
    prefixed = {model.settings.prefix + key: value for key, value in keys.items()}
    return replace(model, metadata=model.metadata | prefixed)


def rewritten(name, folder, change, **settings):
    """A copy of a tiny model, whose tensors `change` has had its way with."""
    shutil.copytree(tiny_model(name).folder, folder)
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return open_checkpoint(folder)


def assert_same_values(packed, plain):
    assert packed.tensors.keys() == plain.tensors.keys()
    assert any(weight.type == "FP8_128" for weight in packed.tensors.values())
    for role, weight in packed.tensors.items():
        if "attn_k_b." not in role:  # transposed, so encoded anew
            np.testing.assert_array_equal(weight.floats(), plain.tensors[role].floats(), role)
    build_graph(packed)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma3", {"rope.freq_base_swa": 500.0}),
        ("gemma4-moe", {"final_logit_softcapping": 0.0}),
        ("gemma4-shared", {"attention.sliding_window": 10}),
        ("mistral3", {"attention.temperature_scale": 0.0}),
        ("mistral4", {"attention.temperature_scale": 0.0}),
        ("mimo2", {"attention.sliding_window": 9}),
        ("mimo2", {"attention.value_scale": 1.0}),
        ("step3.5", {"swiglu_clamp_exp": [0.0] * 3}),
        ("laguna", {"rope.freq_base_swa": 500.0}),
        ("ling3", {"swiglu_clamp_exp": [0.0] * 4}),
        ("ling3", {"swiglu_clamp_shexp": [0.0] * 4}),
        ("ling3", {"kda.gate_lower_bound": -1.0}),
        ("hy4", {"attention.indexer.top_k": 512}),
        ("hy4", {"swiglu_clamp_exp": [0.0] * 3}),
        ("hy4", {"hyper_connection.epsilon": 1e-6}),
        ("dots3", {"attention.indexer.top_k": 512}),
        ("dots3", {"attention.sliding_window": 10}),
        ("dots3", {"rope.freq_base_swa": 500.0}),
    ],
    ids=str,
)
def test_the_comparison_notices_each_new_part(name, change):
    model = tiny_model(name)
    logits = reference_logits(build_graph(with_keys(name, change)), model.tokens)
    assert row_errors(logits, model.logits).max() > 0.03


@pytest.mark.parametrize(
    "name", ["gemma4-shared", "mistral4", "nemotron3", "mimo2", "step3.5", "dots3"]
)
def test_a_batch_and_the_prefix_cache_change_no_reply(name):
    model, greedy = tiny_model(name), Sampling(temperature=0, max_tokens=4)
    prompts = [model.tokens, model.tokens[:5], model.tokens[::-1]]
    with LLM(model.folder, threads=2, deterministic=True, context=512) as llm:
        with ThreadPoolExecutor() as threads:
            replies = list(threads.map(lambda prompt: llm.generate(prompt, greedy), prompts))
        turn = prompts[0] + replies[0].tokens + prompts[1]
        again = llm.generate(turn, greedy)
        assert again.cached_tokens >= 64
        for prompt, reply in zip([*prompts, turn], [*replies, again], strict=True):
            fresh = llm.logits(prompt + reply.tokens)[len(prompt) - 1 : -1]
            assert np.argmax(fresh, axis=1).tolist() == reply.tokens


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu"])
def test_an_adapter_under_a_soft_cap_matches_peft(device):
    adapter = tiny_adapter("gemma3-unusual")
    graph = adapted(tiny_model("gemma3-unusual").folder, adapter.folder)
    with opened(graph, device=device, tensor_parallel=2) as backend:
        assert row_errors(feed(backend, adapter.tokens, [68, 69]), adapter.logits).max() < 0.01


def test_later_layers_read_the_earlier_caches_and_need_the_tokens():
    graph = build_graph(with_keys("gemma4-shared", {}))
    caches = [op.cache for op in graph.ops if isinstance(op, ops.Attend)]
    assert caches[2:] == caches[:2] and graph.embedding_width == 0
    with pytest.raises(ModelError, match="layer 1 has no earlier cache to share"):
        build_graph(with_keys("gemma4-shared", {"attention.shared_kv_layers": 3}))


def test_a_context_that_counts_its_linear_scaling_is_kept():
    assert build_graph(with_keys("gemma3", {"context_length": 131072})).context_length == 131072
    stated = {"context_length": 8192, "rope.scaling.original_context_length": 8192}
    assert build_graph(with_keys("gemma3", stated)).context_length == 8 * 8192


@pytest.mark.parametrize("name", ["llama", "gemma4-moe"])
def test_suppressed_tokens_get_the_lowest_logits(name, tmp_path):
    folder, model = shutil.copytree(tiny_model(name).folder, tmp_path / "m"), tiny_model(name)
    best = int(model.logits[-1].argmax())
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [best, 999]}))
    with opened(build_graph(open_checkpoint(folder)), tensor_parallel=2) as backend:
        logits = feed(backend, model.tokens)
    assert (logits[:, best] == logits.min(axis=1)).all()
    assert row_errors(*(np.delete(x, best, 1) for x in (logits, model.logits))).max() < 0.01


@pytest.mark.parametrize("name", ["mimo2", "step3.5", "nemotron3"])
def test_fp8_in_tiles(name, tmp_path):
    assert_same_values(*map(open_checkpoint, write_twins(name, fp8_blocks("fp8"), tmp_path)))


def test_mistral_s_fp8_has_one_scale_for_each_matrix(tmp_path):
    def quantize(tensors, packs):
        for name in [n for n in tensors if "language_model" in n and "_proj" in n]:
            stack = tensors[name].shape[:-2]
            scales = (2.0 ** -torch.arange(8.0, 16)[: stack[0]]).view(-1, 1, 1) if stack else 2**-9
            codes = (tensors[name] / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name] = codes if packs else codes.float() * scales
            if packs:
                stem = f"{name}_" if stack else name.removesuffix("weight")
                tensors[f"{name}_scale_inv"] = torch.as_tensor(scales).bfloat16()
                tensors[f"{stem}activation_scale"] = torch.ones(stack)

    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    assert_same_values(
        rewritten("mistral4", tmp_path / "a", lambda t: quantize(t, True), quantization_config=fp8),
        rewritten("mistral4", tmp_path / "b", lambda t: quantize(t, False)),
    )


def test_mimo_v2_5_fuses_each_server_s_share_of_q_k_and_v(tmp_path):
    form, ranks = fp8_blocks("fp8"), 4

    def quantize(tensors, packs):
        torch.manual_seed(0)
        stem = "model.layers.1.self_attn"
        parts = [tensors.pop(f"{stem}.{part}_proj.weight").chunk(ranks) for part in "qkv"]
        shares = [form.quantize(torch.cat(share)) for share in zip(*parts, strict=True)]
        for key in shares[0][0] if packs else ():
            tensors[f"{stem}.qkv_proj.{key}"] = torch.cat([stored[key] for stored, _ in shares])
        rounded = [floats.split([len(part[0]) for part in parts]) for _, floats in shares]
        for part, pieces in zip("qkv", zip(*rounded, strict=True), strict=True):
            tensors |= {} if packs else {f"{stem}.{part}_proj.weight": torch.cat(pieces)}
        tensors["audio_encoder.conv.weight"] = torch.ones(2)

    published = {"model_type": "mimo_v2", "quantization_config": form.config}
    assert_same_values(
        rewritten("mimo2", tmp_path / "a", lambda t: quantize(t, True), **published),
        rewritten("mimo2", tmp_path / "b", lambda t: quantize(t, False)),
    )


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("gemma3-unusual", "attn_logit_softcapping", 50.0, "attn_logit_softcapping"),
        ("gemma3-unusual", "use_bidirectional_attention", True, "use_bidirectional_attention"),
        ("gemma4-moe", "use_bidirectional_attention", "all", "use_bidirectional_attention"),
        ("gemma4-moe", "hidden_activation", "relu", "hidden_activation"),
        ("nemotron3", "time_step_limit", [0.1, 2.0], "time_step_limit"),
        ("nemotron3", "hybrid_override_pattern", "MEXEM", "hybrid_override_pattern"),
        ("nemotron3", "n_groups", 5, "shape"),
        ("mimo2", "swa_head_dim", 64, "swa_head_dim"),
        ("step3.5", "partial_rotary_factors", [1.0] * 3, "other than half"),
        ("step3.5", "rope_theta", [500.0, 50.0, 9.0], "differ in their RoPE"),
        ("laguna", "moe_router_logit_softcapping", 30.0, "moe_router_logit_softcapping"),
        ("laguna", "model_type", "muse_spark", "needs a norm on each expert's result"),
        ("laguna", "model_type", "inkling2", "needs relative position biases"),
        ("ling3", "no_kda_lora", False, "no_kda_lora"),
        ("hy4", "hc_mult", 2, "shape"),
        ("dots3", "swa_attention_gate_type", "elementwise", "swa_attention_gate_type"),
        ("dots3", "rope_scaling", {"type": "yarn", "factor": 2.0}, "yarn"),
    ],
)
def test_what_is_not_applied_is_refused(name, key, value, named, tmp_path):
    with pytest.raises(ModelError, match=named):
        build_graph(rewritten(name, tmp_path / "m", lambda tensors: None, **{key: value}))


def test_a_known_architecture_is_refused_with_what_it_needs():
    model = open_checkpoint(tiny_model("laguna").folder)
    with pytest.raises(ModelError, match="'muse-spark' is not supported; it needs a norm"):
        build_graph(replace(model, metadata={"general.architecture": "muse-spark"}))

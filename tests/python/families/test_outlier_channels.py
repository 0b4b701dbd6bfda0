"""Channels far larger or smaller than their neighbours cost no more accuracy than bfloat16 does."""

import copy
import shutil

import numpy as np
import pytest

from runtime import _native
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from support.backend_runs import feed, opened
from support.logits import logits_of, row_errors
from support.tiny_adapters import adapted, tiny_adapter, transformers_model
from support.tiny_models import tiny_model


def trade(grown, shrunk, factor):
    """Moves `factor` between views whose product is all that the model uses."""
    for view in grown:
        view *= factor
    for view in shrunk:
        view /= factor


def pair(tensor, width, index):
    """Both channels of a rotary pair, in every head."""
    return tensor.unflatten(0, (-1, 2, width // 2))[:, :, index]


def rows_of(linear):
    return [tensor for tensor in (linear.weight, linear.bias) if tensor is not None]


def norm_gains(layer, factor, index):
    gains = (layer.self_attn.k_norm.weight, layer.self_attn.q_norm.weight)
    trade(*([pair(gain, layer.self_attn.head_dim, index)] for gain in gains), factor)


def key_rows(layer, factor, index):
    attention = layer.self_attn
    sides = (rows_of(attention.k_proj), rows_of(attention.q_proj))
    trade(*([pair(t, attention.head_dim, index) for t in side] for side in sides), factor)


def key_bias(layer, factor, index):
    """As in Qwen2, it is the bias alone that is large."""
    attention = layer.self_attn
    queries = [pair(t, attention.head_dim, index) for t in rows_of(attention.q_proj)]
    trade([pair(attention.k_proj.bias, attention.head_dim, index)], queries, max(factor, 1))


def one_gain(layer, factor, index):
    """One channel of a pair that turns slowly, so that the logits change only a little."""
    gains = (layer.self_attn.k_norm.weight, layer.self_attn.q_norm.weight)
    trade(*([gain[-index // 4]] for gain in gains), factor)


def massive_activation(layer, factor, index):
    """Large only for the tokens that `with_outliers` gives a massive first channel."""
    attention = layer.self_attn
    sides = [
        pair(x.weight, attention.head_dim, index) for x in (attention.k_proj, attention.q_proj)
    ]
    large, small = sides if factor > 1 else sides[::-1]
    large[..., 0] = 30
    small /= 300


def value_rows(layer, factor, index):
    attention, every = layer.self_attn, slice(index, None, layer.self_attn.head_dim)
    values = [tensor[every] for tensor in rows_of(attention.v_proj)]
    trade(values, [attention.o_proj.weight[:, every]], factor)


def input_gains(layer, factor, index):
    """The weights look uneven, but no cached channel is."""
    attention = layer.self_attn
    readers = (attention.q_proj, attention.k_proj, attention.v_proj)
    trade([layer.input_layernorm.weight[index]], [x.weight[:, index] for x in readers], factor)


def latent_gains(layer, factor, index):
    mla = layer.self_attn
    trade([mla.kv_a_layernorm.weight[index]], [mla.kv_b_proj.weight[:, index]], factor)


def rotary_key(layer, factor, index):
    mla = layer.self_attn
    key = mla.kv_a_proj_with_mqa.weight[mla.kv_lora_rank :]
    queries = mla.q_b_proj.weight.unflatten(0, (mla.num_heads, -1))[:, mla.qk_nope_head_dim :]
    trade([key[2 * index :][:2]], [queries[:, 2 * index :][:, :2]], factor)


def expanded_rows(layer, factor, index):
    mla = layer.self_attn
    up, queries = (
        x.weight.unflatten(0, (mla.num_heads, -1)) for x in (mla.kv_b_proj, mla.q_b_proj)
    )
    trade([up[:, index]], [queries[:, index]], factor)
    outputs = mla.o_proj.weight[:, index :: mla.v_head_dim]
    trade([up[:, mla.qk_nope_head_dim + index]], [outputs], factor)


def index_keys(layer, factor, index):
    """And the latents, whose rows are gathered in fixed point."""
    indexer, channel = layer.self_attn.indexer, -index
    queries = indexer.wq_b.weight.unflatten(0, (indexer.n_heads, -1))[:, channel]
    trade([indexer.k_norm.weight[channel], indexer.k_norm.bias[channel]], [queries], factor)
    latent_gains(layer, factor, index)


# Values 64 wide are cached in fixed point, and the others as halves.
EXACT_TRADES = [
    ("qwen3", norm_gains),
    ("qwen3", value_rows),
    ("qwen3moe", norm_gains),
    ("llama3", key_rows),
    ("llama3", input_gains),
    ("qwen2", key_rows),
    ("qwen2", key_bias),
    ("qwen2", value_rows),
    ("v3", latent_gains),
    ("v3", rotary_key),
    ("v3", expanded_rows),
    ("v3.2", index_keys),
]
CASES = [*EXACT_TRADES, ("qwen3", one_gain), ("llama", massive_activation)]


def with_outliers(name, change, factor, folder):
    """Saves the changed model. Gives its exact logits, and the usual error of bfloat16.

    That is the median, because bfloat16 sends a few tokens to other experts.
    """
    import torch

    model, tokens = transformers_model(name), torch.tensor([tiny_model(name).tokens])
    with torch.no_grad():
        if change is massive_activation:
            model.model.embed_tokens.weight[::7, 0] = 1000
        for layer in model.model.layers:
            change(layer, factor, 3)
            change(layer, 1 / factor, 10)
        shutil.copytree(tiny_model(name).folder, folder, dirs_exist_ok=True)
        model.save_pretrained(folder)
        exact = model(tokens).logits[0].numpy()
        rounded = model.bfloat16()(tokens).logits[0].float().numpy()
    return exact, np.median(row_errors(rounded, exact))


def errors(name, folder, exact, **options):
    """In one chunk, which expands latents, and token by token, which absorbs them."""
    runs = logits_of(open_checkpoint(folder), tiny_model(name).tokens, 128, 1, **options)
    return np.array([row_errors(logits, exact) for logits in runs])


@pytest.mark.parametrize(("name", "change"), CASES)
def test_no_worse_than_bfloat16_on_any_back_end(name, change, tmp_path, monkeypatch):
    exact, theirs = with_outliers(name, change, 300, tmp_path)
    with opened(build_graph(open_checkpoint(tmp_path)), device="hybrid-cpu") as backend:
        assert row_errors(feed(backend, tiny_model(name).tokens), exact).max() < theirs
    for kernels in _native.available_kernels():
        monkeypatch.setenv("RUNTIME_ISA", kernels.name)
        assert errors(name, tmp_path, exact, threads=1).max() < theirs, kernels.name


@pytest.mark.parametrize(("name", "change"), EXACT_TRADES)
def test_either_cache_is_as_exact_as_without_them_even_past_a_halfs_range(name, change, tmp_path):
    exact, _ = with_outliers(name, change, 1e5, tmp_path)
    plain = tiny_model(name)
    for kv_type in ("f16", "q8_0"):
        usual = errors(name, plain.folder, plain.logits, kv_type=kv_type, threads=1)
        found = errors(name, tmp_path, exact, kv_type=kv_type, threads=1)
        assert np.median(found) < 1.5 * np.median(usual), kv_type


@pytest.mark.parametrize(("name", "change"), [("qwen2", key_rows), ("v3", expanded_rows)])
def test_each_shard_has_the_scales_of_its_own_heads(name, change, tmp_path):
    def in_the_later_heads(layer, factor, index):
        before = copy.deepcopy(layer.self_attn)
        change(layer, factor, index)
        for key, tensor in layer.self_attn.state_dict().items():
            axis = int(key.startswith("o_proj"))
            tensor.chunk(2, axis)[0][:] = before.state_dict()[key].chunk(2, axis)[0]

    exact, theirs = with_outliers(name, in_the_later_heads, 300, tmp_path)
    assert errors(name, tmp_path, exact, threads=4, tensor_parallel=4).max() < theirs


def test_an_adapter_may_wake_a_dead_channel(tmp_path):
    import peft
    import torch

    def dead_values(layer, *_):
        for tensor in rows_of(layer.self_attn.v_proj):
            tensor[3] = 0

    with_outliers("llama", dead_values, 1, tmp_path)
    adapter, model = tiny_adapter("llama", "attention"), transformers_model("llama")
    with torch.no_grad():
        for layer in model.model.layers:
            dead_values(layer)
        model = peft.PeftModel.from_pretrained(model, adapter.folder)
        exact = model(torch.tensor([adapter.tokens])).logits[0].numpy()
    with opened(adapted(tmp_path, adapter.folder)) as backend:
        assert row_errors(feed(backend, adapter.tokens), exact).max() < 0.01


def test_saved_pages_are_told_apart_by_their_scales_and_not_by_the_caches_size(tmp_path):
    def numerics(folder, context):
        with opened(build_graph(open_checkpoint(folder)), context=context) as backend:
            return backend.numerics

    with_outliers("qwen3", one_gain, 300, tmp_path)
    assert numerics(tmp_path, 128) == numerics(tmp_path, 512)
    assert numerics(tmp_path, 128) != numerics(tiny_model("qwen3").folder, 128)

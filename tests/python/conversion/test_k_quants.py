"""`gguf` decodes what we encode; it has no K-quant encoder of its own to compare with."""

import gguf
import numpy as np
import pytest

from runtime.checkpoint import Checkpoint
from runtime.conversion import quantized
from runtime.conversion.k_quants import K_QUANTS
from runtime.graph import Weight

pytestmark = pytest.mark.filterwarnings("error")


def round_trip(values, name):
    kind, values = gguf.GGMLQuantizationType[name], np.float32(values)
    blocks = K_QUANTS[name](values) if name in K_QUANTS else gguf.quantize(values, kind)
    return gguf.dequantize(blocks, kind).reshape(values.shape)


def error(values, name):
    return np.linalg.norm(round_trip(values, name) - values) / np.linalg.norm(values)


@pytest.mark.parametrize("size", [0.02, 30])
@pytest.mark.parametrize("tails", [3, 100])
def test_the_search_beats_plain_rounding(size, tails):
    values = size * np.random.default_rng(0).standard_t(tails, (32, 1024))
    assert error(values, "Q4_K") < error(values, "Q4_1")  # which has half a bit more
    assert error(values, "Q6_K") < error(values, "Q5_0") / 2  # which has a bit less


@pytest.mark.parametrize("name", K_QUANTS)
def test_degenerate_blocks(name):
    ramp = np.linspace(1, 2, 256)
    np.testing.assert_array_equal(round_trip(np.zeros(256), name), 0)
    for block in (np.ones(256), -np.ones(256), ramp, -ramp, np.eye(256)[7], -np.eye(256)[7]):
        assert error(block, name) < 0.04
    assert np.abs(round_trip(1e-35 * ramp, name)).max() < 1e-7


def test_the_mix_and_its_fallbacks(tmp_path):
    columns = {"token_embd": 256, "blk.0.attn_v": 96, "blk.0.attn_q": 96, "blk.0.attn_k": 40}
    columns |= {f"blk.{i}.{role}": 256 for i in range(16) for role in ("ffn_up", "ffn_down_exps")}
    tensors = {f"{n}.weight": Weight(n, (2, width), "F32", None) for n, width in columns.items()}
    model = Checkpoint(tmp_path, {"general.architecture": "a", "a.block_count": 16}, tensors)
    types = {weight.name: weight.type for weight in quantized(model, "Q4_K_M").tensors.values()}
    finer = ["token_embd", *(f"blk.{i}.ffn_down_exps" for i in (0, 1, 4, 7, 10, 13, 14, 15))]
    fallbacks = {"blk.0.attn_v": "Q8_0", "blk.0.attn_q": "Q5_0", "blk.0.attn_k": "F16"}
    assert types == dict.fromkeys(columns, "Q4_K") | dict.fromkeys(finer, "Q6_K") | fallbacks

"""Every ggml type that has a kernel, against its rows as they are decoded one by one."""

import numpy as np
import pytest

from runtime.backends.common.formats import FORMATS
from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.plan import MemoryPlan
from runtime.errors import ModelError
from runtime.graph import ggml_types, ops
from runtime.graph.weight import block_size
from support.backend_runs import (
    BYTE_NOISE,
    FIXED_NOISE,
    FLOAT_NOISE,
    TILE_NOISE,
    logits_of,
    worst_error,
)
from support.random_graphs import Blocks, ending_in, random_matrix, reference_logits, stored

GGML_TYPES = [name for name in FORMATS if name in ggml_types.GGML_TYPES]
every_type = pytest.mark.parametrize("type_name", GGML_TYPES)

TOKENS = range(20)
CUTS = (17, 19)  # many rows, a few, and one


def test_the_types_in_common_files_have_kernels():
    names = """F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4
        TQ2_0 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"""
    assert set(names.split()) <= set(GGML_TYPES)


def test_a_type_without_a_kernel_is_refused_by_name():
    table = stored(np.zeros((1, 256), np.int16), (1, 256), "I16")
    with pytest.raises(ModelError, match="of type I16"):
        CpuBackend(ending_in(ops.Embed(table)), BackendOptions())


@every_type
def test_packing_round_trips_exactly(type_name, each_tier):
    shape = (75, 512)
    table = random_matrix(np.random.default_rng(0), type_name, shape, 1e-20, 1e30)
    graph = ending_in(ops.Embed(table))
    for tier in each_tier():
        unpacked = logits_of(graph, range(shape[0]), tensor_parallel=2)
        np.testing.assert_array_equal(unpacked, table.floats(), tier)


@every_type
def test_linear_matches_float64(type_name, each_tier):
    blocks = Blocks(type_name)
    graph = ending_in(blocks.embed(768, vocabulary=20), head=blocks.matrix(75, 768))
    expected = reference_logits(graph, TOKENS)
    for tier in each_tier():
        exact = logits_of(graph, TOKENS, CUTS, deterministic=True)
        assert worst_error(exact, expected) < FLOAT_NOISE, tier
        logits = logits_of(graph, TOKENS, CUTS)
        many = CUTS[0] if block_size(type_name)[0] > 1 else 0
        assert worst_error(logits[many:], expected[many:]) < FLOAT_NOISE, tier
        rounding = TILE_NOISE if tier.startswith("amx") else FIXED_NOISE
        # AMX rounds the weights of types with blocks of 256 to bytes, as VNNI does for more rows.
        has_long_blocks = block_size(type_name)[0] == 256 or type_name.startswith("IQ1")
        if has_long_blocks and tier.startswith("amx"):
            rounding = BYTE_NOISE
        assert worst_error(logits, expected) < rounding, tier


@every_type
def test_mlp_and_expert_shards_cut_inside_a_block(type_name, each_tier):
    blocks = Blocks(type_name)
    x = blocks.embed(256, vocabulary=20)
    graph = ending_in(blocks.mlp(x, 512) + blocks.experts(x, 256, count=3))
    expected = reference_logits(graph, TOKENS)
    for tier in each_tier():
        rounded = logits_of(graph, TOKENS, CUTS, tensor_parallel=3)
        assert worst_error(rounded, expected) < BYTE_NOISE, tier
        whole, cut = (
            logits_of(graph, TOKENS, CUTS, tensor_parallel=n, deterministic=True) for n in (1, 3)
        )
        assert worst_error(whole, expected) < BYTE_NOISE, tier
        assert worst_error(cut, whole) < FLOAT_NOISE, tier


@every_type
@pytest.mark.parametrize("shards", [1, 2])
def test_packed_size_is_within_five_percent_of_the_source(type_name, shards):
    # A width of 768 halves inside a block of 256, whose scales both shards then keep.
    blocks = Blocks(type_name)
    table = blocks.matrix(64, 256)
    graph = ending_in(blocks.mlp(ops.Embed(table), 768), head=table)
    source = sum(weight.nbytes for weight in graph.weights)
    assert MemoryPlan(
        graph, BackendOptions(tensor_parallel=shards)
    ).total().weights == pytest.approx(source, 0.05)

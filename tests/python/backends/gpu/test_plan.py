"""Placement on imaginary cards, from the headers of full-size models."""

import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.gpu.plan import Card, HybridPlan
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from support.machine_tree import GIB, write_machine
from support.synthetic import write_header

DRIVER = 768 << 20


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    """Gives a function that plans a model of that shape for a card of so many GiB."""

    def of(shape, host=512, **sizes):
        root = tmp_path_factory.mktemp("plan")
        graph = build_graph(open_checkpoint(write_header(root / "model.gguf", shape, **sizes)))
        machine = read_machine(write_machine(root, [8], free=[host]))
        return lambda free, **options: HybridPlan(
            graph, Card("card", int(free * GIB), DRIVER), BackendOptions(machine=machine, **options)
        )

    return of


@pytest.fixture(scope="module")
def lite(planner):
    """DeepSeek-V2-Lite: 0.7 GiB of other weights, and 8.9 GiB of experts."""
    return planner("v2-lite")


def test_full_size_deepseek_v3_fits_24_gigabytes(planner):
    plan = planner("v3", layers=61, dense_layers=3, experts=256)(24e9 / GIB)
    plan.check()
    assert plan.total <= 24e9
    assert plan.usage["weights"] == pytest.approx(17.1e9 * 4.5 / 8, 0.1)
    assert plan.host_bytes == pytest.approx(654e9 * (5 * 4.5 + 6.5625) / 6 / 8, 0.01)
    assert (plan.short_chunk, plan.context) == (4096, 32768)
    assert plan.chunk >= 16384 and plan.expert_room - plan.lent_bytes(plan.chunk) > GIB
    assert plan.usage["streaming"] >= max(plan.counts) * min(plan.expert_bytes)  # a whole layer
    assert plan.usage["cache"] <= plan.usage["experts"] + plan.usage["streaming"] / 2


def test_memory_goes_to_the_cache_and_then_to_experts(lite):
    plans = [lite(free) for free in (2, 4, 6, 8)]
    assert plans[0].context < plans[1].context == 32768
    assert (
        sum(plans[0].resident)
        < sum(plans[1].resident)
        < sum(plans[2].resident)
        < sum(plans[3].resident)
    )
    for plan in plans:
        plan.check()
        assert 0 <= plan.budget - plan.total < 2 * max(plan.expert_bytes)
        assert max(plan.resident) - min(plan.resident) <= 1


def test_a_model_that_nearly_fits_leaves_little_of_the_card_idle_in_decode(planner):
    plan = planner("v3", layers=5, experts=256)(22, context=4096)
    assert plan.usage["streaming"] + plan.usage["working"] < 1.5 * GIB
    assert plan.lent_bytes(1024) == 0 < plan.lent_bytes(4096) < plan.usage["experts"]


@pytest.mark.parametrize(("free", "is_cut"), [(24, False), (12, True)])
def test_a_model_that_fits_leaves_the_host_nothing(lite, free, is_cut):
    plan = lite(free)
    plan.check()
    assert plan.is_whole and plan.host_bytes == plan.usage["streaming"] == 0
    assert (8192 <= plan.context < 32768) == is_cut
    assert "the whole model on the GPU" in plan.lines()[0]


def test_a_cache_larger_than_the_models_context_is_for_more_sequences(lite):
    plan, lifted = lite(24, context=40000), lite(24, max_model_len=40000)
    assert (plan.context, plan.capacity, lifted.context) == (32768, 40000, 40000)
    assert "context 32768 in a cache of 40000 tokens" in plan.lines()[0]
    lowered = lite(24, max_model_len=4096)
    assert (lowered.context, lowered.capacity) == (4096, 32768)


def test_the_chunk_grows_only_as_far_as_streaming_needs(lite):
    chunks = [lite(4).chunk, lite(8).chunk, lite(24).chunk, lite(4, chunk=2048).chunk]
    assert chunks == [8192, 8192, 4096, 2048]
    assert lite(4, context=5000).chunk == 5000


def test_gpu_memory_acts_as_a_smaller_card(lite):
    assert lite(80, gpu_memory=4).usage == lite(4).usage == lite(4, gpu_memory=80).usage


@pytest.mark.parametrize(
    ("free", "options", "advice"),
    [(1, {}, "more GPU memory or --device cpu"), (4, {"context": 1 << 17}, "shorter context")],
)
def test_too_small_a_card_gets_both_sizes_and_advice(lite, free, options, advice):
    with pytest.raises(ModelError, match=rf"needs .* GiB .* but {free}.00 GiB .*{advice}"):
        lite(free, **options).check()


def test_experts_that_the_host_cannot_hold_stay_on_disk(planner):
    plan = planner("v2-lite", host=4)(4)
    plan.check()
    assert 0.94 < plan.host_bytes / (4 * GIB) <= 0.95 and 0.3 < plan.share_on_disk < 0.7
    assert plan.chunk == plan.short_chunk and not plan.lent_bytes(plan.chunk)
    with pytest.raises(ModelError, match=r"host memory even if they stay on disk, but 256 MiB"):
        planner("v2-lite", host=0.25)(4).check()

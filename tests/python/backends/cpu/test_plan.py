"""The memory plan, on imaginary machines."""

import mmap
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.plan import MemoryPlan
from runtime.errors import ModelError
from runtime.graph import Graph, Weight, ops
from runtime.machine import read_machine
from support.backend_runs import batch_of, feed, logits_of, worst_error
from support.machine_tree import GIB, write_cgroup_v2, write_machine
from support.random_graphs import Blocks, ending_in, stored


def unread(*shape, type_name="Q8_0"):
    return Weight("unread", shape, type_name, lambda *_: pytest.fail("a weight was read"))


def deepseek_v3(layers):
    def linear(x, width):
        return ops.Linear(x, unread(width, x.width))

    def norm(x):
        return ops.RmsNorm(x, unread(x.width, type_name="F32"), 1e-6)

    def mlp(x, inner):
        return linear(ops.Gated(linear(x, inner), linear(x, inner)), 7168)

    def attention(x):
        query = linear(norm(linear(x, 1536)), 128 * 192)
        weights = unread(128, 512, 128), unread(128, 128, 512), unread(128, 128, 512)
        rope = ops.Rope((1.0,) * 32, "adjacent")
        cache = ops.Cache((norm(linear(x, 512)), ops.Rotate(linear(x, 64), 1, rope)), 1)
        query = ops.Rotate(query, 128, rope, 128)
        return linear(ops.AttendLatent(query, cache, *weights, 0.1), 7168)

    def experts(x):
        route = ops.Route(linear(x, 256), 8, "sigmoid", groups=8, groups_used=4)
        weights = unread(256, 2048, 7168), unread(256, 2048, 7168), unread(256, 7168, 2048)
        return ops.Experts(x, route, *weights) + mlp(x, 2048)

    x = ops.Embed(unread(129280, 7168))
    for layer in range(layers):
        x += attention(norm(x))
        x += mlp(norm(x), 18432) if layer < 3 else experts(norm(x))
    return Graph({"logits": linear(norm(ops.OutputRows(x)), 129280)}, 163840)


def source_bytes(graph):
    return sum(weight.nbytes for weight in graph.weights)


LAYERS = 6
MODEL = deepseek_v3(LAYERS)  # 38 GiB
CACHE_PER_TOKEN = LAYERS * ((512 + 64) * 2 + 4)


def test_full_size_deepseek_is_planned_from_its_header(machine_with):
    graph = deepseek_v3(61)
    plan = MemoryPlan(graph, BackendOptions(machine=machine_with([32, 32], free=[384, 384])))
    plan.check()
    assert source_bytes(graph) == pytest.approx(671e9 * 34 / 32, 0.01)
    assert plan.total().weights == pytest.approx(source_bytes(graph), 0.005)
    assert plan.context == 163840
    assert [usage.cache for usage in plan.by_team()] == [plan.capacity * 61 * (576 * 2 + 4)] * 2
    assert plan.chunk * 8 / 256 == (128 if plan.kernels.name == "amx" else 64)  # for each expert
    assert (
        MemoryPlan(graph, BackendOptions(machine=plan.machine, chunk=512)).total().working < 2 * GIB
    )


@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_each_node_gets_an_even_slice_of_one_copy(nodes, machine_with):
    plan = MemoryPlan(
        MODEL, BackendOptions(machine=machine_with([2] * nodes, free=[48 / nodes + 2] * nodes))
    )
    plan.check()
    assert [team.node for team in plan.teams] == list(range(nodes))
    assert plan.shards.count == nodes
    for usage in plan.by_team():
        assert usage.weights == pytest.approx(source_bytes(MODEL) / nodes, 0.05)
        assert usage.cache == plan.capacity * CACHE_PER_TOKEN
    assert re.findall(r"on node (\d)", "\n".join(plan.lines())) == list(map(str, range(nodes)))


@pytest.mark.parametrize("graph", [MODEL, Blocks("Q8_0").model(256)], ids=["large", "small"])
def test_two_shards_on_one_node_cost_under_five_percent(graph, machine_with):
    options = {"machine": machine_with([4], free=[64]), "context": 1024}
    one, two = (
        MemoryPlan(graph, BackendOptions(tensor_parallel=n, **options)).total() for n in (1, 2)
    )
    assert one.weights <= two.weights < 1.05 * one.weights
    assert two.cache == one.cache


@pytest.mark.parametrize(
    ("cores", "layout", "nodes", "threads"),
    [
        ([2, 2, 2], {"free": [32, 0, 32]}, [0, 2], 6),
        ([2, 0, 2], {"free": [32] * 3}, [0, 2], 4),
        ([2] * 4, {"free": [32] * 4, "affinity": "2-5", "mems": "1-2"}, [1, 2], 4),
    ],
    ids=["a node without memory", "a node without CPUs", "a cpuset"],
)
def test_only_usable_nodes_get_shards(cores, layout, nodes, threads, machine_with):
    machine = machine_with(cores, **layout)
    plan = MemoryPlan(MODEL, BackendOptions(machine=machine))
    plan.check()
    assert [team.node for team in plan.teams] == nodes
    assert plan.total().weights == pytest.approx(source_bytes(MODEL), 0.05)

    small = Blocks().model()
    backend = CpuBackend(small, BackendOptions(machine=machine))
    assert f"{threads} threads, 2 nodes" in backend.describe()
    assert worst_error(feed(backend, [1, 2]), logits_of(small, [1, 2], tensor_parallel=2)) == 0


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_denied_binding_costs_one_warning_and_no_copy(machine_with, caplog):
    # No kernel has these nodes, so it refuses them as a container's filter would.
    machine = machine_with([1, 1])
    machine = replace(machine, nodes=tuple(replace(n, id=1000 + n.id) for n in machine.nodes))
    table = stored(np.ones((2**16, 512), np.float16), (2**16, 512), "F16")
    before = resident_bytes()
    backend = CpuBackend(ending_in(ops.Embed(table), head=table), BackendOptions(machine=machine))
    assert feed(backend, [0, 2**16 - 1]).tolist() == [[512] * 2**16] * 2
    assert resident_bytes() - before < 1.5 * table.nbytes
    (warning,) = caplog.messages
    assert "bind memory" in warning


def test_one_node_needs_no_binding_and_no_warning(caplog):
    machine = read_machine()
    machine = replace(machine, nodes=(next(node for node in machine.nodes if node.cores),))
    assert (
        ", 1 node, "
        in CpuBackend(Blocks().model(), BackendOptions(machine=machine, threads=2)).describe()
    )
    assert not caplog.messages


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        ([12], {}, r"needs 15\.\d+ GiB .* on disk, but 12.00 GiB is available; use a smaller"),
        ([6, 6], {}, r"in all .* 12.00 GiB is available; use a smaller quantization"),
        ([64, 8], {}, r"on node 1 .* 8.00 GiB is available; --tensor-parallel 1"),
        ([64], {"context": 2**23}, r"cache 54.19 GiB.* 64.00 GiB is available; use a shorter"),
        ([64], {"max_model_len": 2**23}, r"cache 54.19 GiB.* 64.00 GiB is available"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_read(free, options, message, machine_with):
    with pytest.raises(ModelError, match=message):
        CpuBackend(
            MODEL, BackendOptions(machine=machine_with([2] * len(free), free=free), **options)
        )


@pytest.mark.parametrize("free", [[128], [64, 64], [96, 32]])
def test_experts_that_do_not_fit_get_what_the_rest_leaves(free, machine_with):
    machine = machine_with([2] * len(free), free=free)
    plan = MemoryPlan(deepseek_v3(61), BackendOptions(machine=machine))
    plan.check()
    fullest = max(use.total / (size * GIB) for use, size in zip(plan.by_team(), free, strict=True))
    assert 0.94 < fullest <= 0.95 and 0.8 < plan.share_on_disk < 1
    assert plan.chunk == 4096 and plan.context >= 32768


def test_a_model_that_nearly_fits_leaves_few_experts_on_disk(machine_with):
    machine = machine_with([2], free=[64])
    least = MemoryPlan(MODEL, BackendOptions(machine=machine, context=256)).total().total
    tight = replace(machine, available_memory=least - 1, limit=least)
    plan = MemoryPlan(MODEL, BackendOptions(machine=tight))
    assert 0 < plan.share_on_disk < 0.03 and plan.context >= 4096


def test_the_advice_for_a_full_node_works(machine_with):
    plan = MemoryPlan(
        MODEL, BackendOptions(machine=machine_with([2, 2], free=[64, 8]), tensor_parallel=1)
    )
    plan.check()
    assert [(team.node, len(team.workers)) for team in plan.teams] == [(None, 4)]


def test_a_cgroup_limit_counts(tmp_path):
    write_cgroup_v2(write_machine(tmp_path, free=[512]), {"memory.max": 8 * GIB})
    with pytest.raises(ModelError, match=r"8\.00 GiB is available"):
        CpuBackend(MODEL, BackendOptions(machine=read_machine(tmp_path)))


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_default_context_is_cut_to_fit(nodes, machine_with):
    spare = GIB
    ample = machine_with([1] * nodes, free=[64] * nodes)
    weights = MemoryPlan(MODEL, BackendOptions(machine=ample)).by_team()[0].weights
    machine = machine_with([1] * nodes, free=[(weights + spare) / GIB] * nodes)
    plan = MemoryPlan(MODEL, BackendOptions(machine=machine))
    plan.check()
    assert plan.context < MODEL.context_length
    assert 0.8 * spare < plan.by_team()[0].total - weights < spare
    assert (
        MemoryPlan(MODEL, BackendOptions(machine=machine, kv_type="q8_0")).context
        > 1.5 * plan.context
    )


@pytest.mark.parametrize(
    ("options", "context", "capacity"),
    [
        ({}, 163840, 16 * 163840),
        ({"max_sequences": 2}, 163840, 2 * 163840),
        ({"context": 1000}, 1000, 1000),
        ({"context": 200000}, 163840, 200000),
        ({"context": 200000, "max_model_len": 180000}, 180000, 200000),
        ({"context": 1000, "max_model_len": 180000}, 1000, 1000),
        ({"max_model_len": 1024}, 1024, 16 * 1024),
    ],
)
def test_the_cache_and_the_longest_sequence_are_sized_apart(
    options, context, capacity, machine_with
):
    plan = MemoryPlan(MODEL, BackendOptions(machine=machine_with([2], free=[512]), **options))
    assert (plan.context, plan.capacity) == (context, capacity)


def test_room_for_more_sequences_takes_half_of_the_free_memory(machine_with):
    plan = MemoryPlan(MODEL, BackendOptions(machine=machine_with([2], free=[48])))
    usage = plan.total()
    assert plan.context == MODEL.context_length < plan.capacity
    assert 0.49 < (usage.cache + usage.working) / (48 * GIB - usage.weights) <= 0.5


def test_a_large_cache_takes_no_memory_until_it_is_used():
    graph, before = Blocks().model(), resident_bytes()
    with closing(CpuBackend(graph, BackendOptions(threads=1, context=2**20))) as backend:
        backend.step(batch_of(([1, 2], 0, [0])))
        assert resident_bytes() - before < backend.plan.total().cache / 8


def test_working_memory_grows_slower_than_the_cache(machine_with):
    plan = MemoryPlan(MODEL, BackendOptions(machine=machine_with([4])))
    short, long = plan.total(2**12), plan.total(2**20)
    assert long.working - short.working < (long.cache - short.cache) / 4


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("threads", 0),
        ("tensor_parallel", 0),
        ("tensor_parallel", 65),
        ("context", -1),
        ("context", 2**31),
        ("context", 1.5),
        ("max_model_len", 0),
        ("chunk", 0),
        ("kv_type", "q4_0"),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises(ValueError, match=f"^{option} must be .*not '?{value}"):
        CpuBackend(MODEL, BackendOptions(**{option: value}))

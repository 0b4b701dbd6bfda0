"""Several GPUs, as two stages on one card or on its stand-in."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from runtime import LLM, ModelError, _native
from runtime.backends import devices
from runtime.backends.common.options import BackendOptions
from runtime.backends.gpu.device import Device
from runtime.backends.gpu.plan import Card
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from support.hybrid import logits_of, open_device, step, tiny_graph
from support.logits import row_errors
from support.machine_tree import GIB, write_machine
from support.synthetic import write_header
from support.tiny_models import tiny_model


@pytest.fixture(params=["hybrid-cpu", "cuda:0"])
def twice(request):
    open_device(request.param).close()
    return f"{request.param},{request.param}"


def test_stages_share_the_pool_that_leaves_a_cpu_too(monkeypatch, machine_with):
    monkeypatch.setattr("runtime.backends.gpu.experts.host._MIN_SPARING_TEAM", 2)
    sizes, start = [], _native.Pool
    monkeypatch.setattr(_native, "Pool", lambda *a: sizes.append(len(a[0][0])) or start(*a))
    options = BackendOptions(device="hybrid-cpu,hybrid-cpu", context=64, machine=machine_with([2]))
    devices.open_backend(tiny_graph("v3"), options).close()
    assert sizes == [2, 1]


@pytest.mark.parametrize("name", ["v3", "gpt-oss"])
def test_two_stages_match_transformers_and_move_their_pages(twice, name):
    model = tiny_model(name)
    options = BackendOptions(device=twice, context=512, chunk=128, threads=2)
    with closing(devices.open_backend(tiny_graph(name), options)) as backend:
        assert devices.uses_gpu(backend) and backend.describe().startswith("2 stages")
        rows = [logits_of(backend, model.tokens[:66], 66, pages=[1, 2])]
        for pool, size in enumerate(backend.page_bytes):
            backend.read_page(1, image := np.empty(size, np.uint8), pool)
            backend.write_page(3, image, pool)
            backend.copy_page(2, 0, pool)
        rows += [step(backend, (model.tokens[i : i + 1], i, [3, 0])) for i in range(66, 70)]
    assert row_errors(np.vstack(rows), model.logits[:70]).max() < 0.01


def test_more_stages_than_the_model_has_places_for():
    with pytest.raises(ModelError, match=r"room for \d+ GPUs, not 20"):
        LLM(tiny_model("v3").folder, device=",".join(["hybrid-cpu"] * 20))


@pytest.mark.parametrize(
    ("free", "taken", "is_whole"),
    [
        ([24, 24], [0], True),
        ([8, 8, 8], [0, 1], True),
        ([4, 24], [1], True),
        ([4, 0.1, 4], [0, 2], False),
        ([None, 4], [1], False),
    ],
)
def test_auto_takes_the_cards_that_gain(free, taken, is_whole, monkeypatch, tmp_path):
    opened = []

    def open_card(name):
        opened.append(index := int(name.partition(":")[2]))
        if free[index] is None:
            raise ModelError("too old")
        device = Device()
        device.place = torch.device("cuda", index)
        device.card = lambda: Card(str(index), int(free[index] * GIB), 768 << 20)
        return device

    monkeypatch.setattr(devices, "_has_gpu", lambda: True)
    monkeypatch.setattr(devices, "_count_gpus", lambda: len(free))
    monkeypatch.setattr(devices, "_open_device", open_card)
    graph = build_graph(open_checkpoint(write_header(tmp_path / "model.gguf", "v2-lite")))
    options = BackendOptions(machine=read_machine(write_machine(tmp_path, [8], free=[64])))
    plan = devices.plan_backend(graph, options)
    plan.check()
    stages = getattr(plan, "stages", [plan])
    assert [int(stage.card.name) for stage in stages] == taken and opened[-1] == taken[-1]
    assert all(stage.is_whole == is_whole for stage in stages)
    assert len({stage.capacity for stage in stages}) == 1
    if len(stages) > 1 and not is_whole:  # each stage's experts would fit, but not all
        small = read_machine(write_machine(tmp_path / "small", [8], free=[6]))
        crowded = devices.plan_backend(graph, replace(options, machine=small))
        crowded.check()
        wanted = [stage.wanted_host_bytes for stage in crowded.stages]
        assert max(wanted) < small.available_memory < sum(wanted)
        assert all(stage.slots for stage in crowded.stages)
        assert sum(stage.host_bytes for stage in crowded.stages) <= small.available_memory
        tiny = replace(small, available_memory=GIB // 8)
        with pytest.raises(ModelError, match="of host memory"):
            devices.plan_backend(graph, replace(options, machine=tiny)).check()

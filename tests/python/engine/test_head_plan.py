"""Where an MTP head finds its memory, from the headers alone."""

from dataclasses import replace

import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.devices import plan_backend
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.loader import Loader
from runtime.machine import read_machine
from runtime.mtp import HeadChoice
from support.synthetic import write_header
from support.tiny_heads import tiny_head


def test_a_head_that_does_not_fit_gives_way(caplog):
    checkpoint = Loader(model=tiny_head("v3").folder).checkpoint()
    options, graph = BackendOptions(device="cpu", threads=1, context=256), build_graph(checkpoint)
    plan = HeadChoice(options).wire(checkpoint, graph).plan
    needed = plan.total().total + plan.model.total().total
    for spare in (0, -1):
        machine = replace(read_machine(), available_memory=needed + spare)
        headed = HeadChoice(replace(options, machine=machine)).wire(checkpoint, graph)
        assert (headed is None) == ("the model leaves" in caplog.text) == (spare < 0)


@pytest.mark.parametrize("device", ["cpu", "hybrid-cpu"])
def test_a_head_never_stops_a_model_whose_experts_stay_on_disk(device, tmp_path, monkeypatch):
    sizes = {"layers": 16, "hidden": 512, "heads": 2, "vocab": 320, "dense_ff": 64, "experts": 16}
    path = write_header(tmp_path / "m.gguf", "v2-lite", **sizes, mtp=True)
    loader = Loader(model=path, device=device, threads=1, context=256, gpu_memory=0.3)
    checkpoint, machine, has_head = loader.checkpoint(), read_machine(), set()
    graph, options = build_graph(checkpoint), loader.backend_options()
    for mib in range(80, 260, 20):
        small = replace(machine, available_memory=mib << 20)
        monkeypatch.setattr("runtime.backends.common.options.read_machine", lambda m=small: m)
        try:
            plan_backend(graph, options).check()
        except ModelError:
            continue
        planned, beside, headed = loader.beside_drafter(checkpoint, graph)
        plan_backend(planned, beside).check()
        has_head.add(bool(headed))
    assert has_head == {False, True}


def test_on_a_gpu_the_model_is_planned_around_its_head(caplog):
    checkpoint = Loader(model=tiny_head("v3").folder).checkpoint()
    graph, options = build_graph(checkpoint), BackendOptions(device="hybrid-cpu", context=256)

    def wired(nbytes):
        return HeadChoice(replace(options, gpu_memory=nbytes / 2**30)).wire(checkpoint, graph)

    head = wired(2**30).plan
    assert head.is_whole
    assert head.borrowed
    needed = head.total + head.model.total
    assert (tight := wired(needed).plan).total + tight.model.total <= needed
    assert not caplog.text
    assert wired(head.model.total) is None
    assert "without the head" in caplog.text


def test_on_a_gpu_a_head_takes_little_scratch_however_long_the_context(tmp_path):
    path = write_header(tmp_path / "m.gguf", "v2-lite", layers=2, mtp=True)
    checkpoint = Loader(model=path).checkpoint()
    options = BackendOptions(device="hybrid-cpu", context=32768, gpu_memory=8)
    head = HeadChoice(options, forced=True).wire(checkpoint, build_graph(checkpoint)).plan
    assert head.scratch <= 32 << 20 < head.model.scratch

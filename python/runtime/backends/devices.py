"""Chooses the back end for a `--device`. A machine without a GPU never imports torch."""

from __future__ import annotations

import logging
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.backends.common.options import BackendOptions
from runtime.errors import ModelError
from runtime.files import cache_dir
from runtime.graph import Graph
from runtime.graph.backend import Backend
from runtime.graph.passes.stages import outline
from runtime.progress import Progress

if TYPE_CHECKING:
    from runtime.backends.cpu.plan import MemoryPlan
    from runtime.backends.gpu.device import Device
    from runtime.backends.gpu.plan import HybridPlan
    from runtime.backends.gpu.stages import StagedPlan

_DEVICE_FILES = Path("/dev")
_LEAST_GAIN = 0.9  # further cards must cut what the CPU reads to this share


def open_backend(
    graph: Graph, options: BackendOptions, progress: Progress | None = None
) -> Backend:
    hybrid = _choose(graph, options)
    if hybrid is None:
        from runtime.backends.cpu import CpuBackend

        return CpuBackend(graph, options, progress=progress)
    from runtime.backends.gpu.backend import HybridBackend
    from runtime.backends.gpu.stages import StagedBackend, StagedPlan

    def counts_file(stage: Graph) -> Path | None:
        return cache_dir() / "experts" / f"{outline(stage)}.npy" if options.disk_cache else None

    plan, devices = hybrid
    if isinstance(plan, StagedPlan):
        return StagedBackend(plan, devices, progress, counts_file)
    return HybridBackend(plan, devices[0], progress, counts_file=counts_file(graph))


def plan_backend(graph: Graph, options: BackendOptions) -> MemoryPlan | HybridPlan | StagedPlan:
    """What `open_backend` would do, from the header alone."""
    hybrid = _choose(graph, options)
    if hybrid is None:
        from runtime.backends.cpu.plan import MemoryPlan

        return MemoryPlan(graph, options)
    plan, devices = hybrid
    for device in devices:
        device.close()
    return plan


def plan_on_gpus(graph: Graph, options: BackendOptions) -> HybridPlan | StagedPlan | None:
    """None if `open_backend` would use the CPU alone, which is left for that to tell."""
    plan, devices = _choose(graph, options, quiet=True) or (None, [])
    for device in devices:
        device.close()
    return plan


def uses_gpu(backend: Backend) -> bool:
    # Importing its classes would load torch.
    return type(backend).__module__.startswith("runtime.backends.gpu.")


def is_cpu_alone(device: str) -> bool:
    """Whether that is clear without torch."""
    return device == "cpu" or (device == "auto" and not _has_gpu())


def _choose(
    graph: Graph, options: BackendOptions, *, quiet: bool = False
) -> tuple[HybridPlan | StagedPlan, list[Device]] | None:
    name = options.device
    if is_cpu_alone(name):
        return None
    try:
        if options.deterministic:
            raise ModelError("--deterministic needs --device cpu")
        if name == "auto":
            return _best_plan(graph, options)
        devices = [_open_device(each.strip()) for each in name.split(",")]
        return _plan(graph, options, devices), devices
    except ModelError as problem:
        if name != "auto":
            raise
        if not quiet:
            logging.getLogger("runtime").warning("note: running on the CPU alone: %s", problem)
        return None


def _plan(graph: Graph, options: BackendOptions, devices: list[Device]) -> HybridPlan | StagedPlan:
    from runtime.backends.gpu.plan import HybridPlan
    from runtime.backends.gpu.stages import StagedPlan

    # With no limit given, the stand-in would hold everything and leave the queue untried.
    share = float(options.gpu_memory is not None or not options.device.startswith("hybrid-cpu"))
    cards, places = [device.card() for device in devices], [device.place for device in devices]
    *others, last = (  # the stages that name the same card share it
        replace(card, free=card.budget(options) // places.count(place))
        for card, place in zip(cards, places, strict=True)
    )
    last = replace(last, free=max(0, last.free - options.gpu_reserve))
    if not others:
        return HybridPlan(graph, last, options, resident_share=share)
    return StagedPlan(graph, [*others, last], options, share)


def _best_plan(
    graph: Graph, options: BackendOptions
) -> tuple[HybridPlan | StagedPlan, list[Device]]:
    """Takes each further card that spares the CPU work. One that is not needed is not opened."""
    best: HybridPlan | StagedPlan | None = None
    taken: list[Device] = []  # or, until a plan fits, all that have been tried
    problems = []
    for index in range(max(1, _count_gpus())):
        try:
            device = _open_device(f"cuda:{index}")
        except ModelError as problem:
            problems.append(problem)
            continue
        for devices in [[device], [*taken, device]][: 1 + bool(taken)]:
            try:
                (plan := _plan(graph, options, devices)).check_gpu()
            except ModelError as problem:
                problems.append(problem)
                taken = taken if best else devices
                continue
            if not best or plan.host_bytes_per_token < _LEAST_GAIN * best.host_bytes_per_token:
                best, taken = plan, devices
        if best and not best.host_bytes_per_token:
            break
    if best is None:
        raise problems[0]
    return best, taken


def _count_gpus() -> int:
    if not (find_spec("torch") and find_spec("triton")):
        return 0
    from runtime.backends.gpu.device import count_gpus

    return count_gpus()


def _has_gpu() -> bool:
    """From the NVIDIA driver's device files, or that of WSL."""
    return any(_DEVICE_FILES.glob("nvidia[0-9]*")) or (_DEVICE_FILES / "dxg").exists()


def _open_device(name: str) -> Device:
    on_gpu = name != "hybrid-cpu"
    if on_gpu and not _has_gpu():
        raise ModelError(f"--device {name} needs an NVIDIA GPU, and this machine shows none")
    if not find_spec("torch") or (on_gpu and not find_spec("triton")):
        # A plain install would put a copy in place of a package that runs from its clone.
        editable = "-e " if (Path(__file__).parents[3] / "pyproject.toml").exists() else ""
        raise ModelError(
            "the GPU needs torch and Triton: "
            f"run {sys.executable} -m pip install {editable}'.[gpu]' in the project's folder"
        )
    from runtime.backends.gpu.device import Cuda, Device

    return Cuda(int(name.partition(":")[2] or 0)) if on_gpu else Device()

"""Chooses the back end for a `--device`. A machine without a GPU never imports torch."""

from __future__ import annotations

import logging
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.backends.common.options import BackendOptions
from runtime.errors import ModelError
from runtime.graph import Graph
from runtime.graph.backend import Backend
from runtime.progress import Progress

if TYPE_CHECKING:
    from runtime.backends.cpu.plan import MemoryPlan
    from runtime.backends.gpu.device import Device
    from runtime.backends.gpu.plan import HybridPlan

_DEVICE_FILES = Path("/dev")


def open_backend(
    graph: Graph,
    options: BackendOptions,
    progress: Progress | None = None,
    *,
    experts_late: bool = False,
) -> Backend:
    """With `experts_late`, a model on the CPU alone is ready before its experts are loaded."""
    hybrid = _choose(graph, options)
    if hybrid is None:
        from runtime.backends.cpu import CpuBackend

        return CpuBackend(graph, options, progress=progress, experts_late=experts_late)
    from runtime.backends.gpu.backend import HybridBackend

    return HybridBackend(*hybrid, progress)


def plan_backend(graph: Graph, options: BackendOptions) -> MemoryPlan | HybridPlan:
    """What `open_backend` would do, from the header alone."""
    hybrid = _choose(graph, options)
    if hybrid is None:
        from runtime.backends.cpu.plan import MemoryPlan

        return MemoryPlan(graph, options)
    plan, device = hybrid
    with closing(device):
        return plan


def uses_gpu(backend: Backend) -> bool:
    hybrid = sys.modules.get("runtime.backends.gpu.backend")  # importing it would load torch
    return hybrid is not None and isinstance(backend, hybrid.HybridBackend)


def _choose(graph: Graph, options: BackendOptions) -> tuple[HybridPlan, Device] | None:
    name = options.device
    if name == "cpu" or (name == "auto" and not _has_gpu()):
        return None
    try:
        if options.deterministic:
            raise ModelError("--deterministic needs --device cpu")
        device = _open_device("cuda" if name == "auto" else name)
        from runtime.backends.gpu.plan import HybridPlan

        # With no limit given, the stand-in would hold everything and leave the queue untried.
        share = 0.0 if name == "hybrid-cpu" and options.gpu_memory is None else 1.0
        plan = HybridPlan(graph, device.card(), options, resident_share=share)
        if name == "auto":
            plan.check_gpu()
    except ModelError as problem:
        if name != "auto":
            raise
        logging.getLogger("runtime").warning("note: running on the CPU alone: %s", problem)
        return None
    return plan, device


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

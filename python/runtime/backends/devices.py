"""Chooses the back end for a `--device`. A machine without a GPU never imports torch."""

from __future__ import annotations

import logging
import math
import re
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.errors import ModelError
from runtime.graph import Graph
from runtime.graph.backend import Backend
from runtime.progress import Progress

if TYPE_CHECKING:
    from runtime.backends.cpu.plan import MemoryPlan
    from runtime.backends.gpu.device import Device
    from runtime.backends.gpu.plan import HybridPlan

DEVICES = "auto, cpu, cuda, cuda:N or hybrid-cpu"
_DEVICE_FILES = Path("/dev")


def check_device(name: object, gpu_memory: object) -> None:
    """Raises ValueError for options that no machine could take."""
    if not (
        isinstance(name, str) and re.fullmatch(r"auto|cpu|hybrid-cpu|cuda(:[0-9]{1,3})?", name)
    ):
        raise ValueError(f"device must be {DEVICES}, not {name!r}")
    is_number = isinstance(gpu_memory, int | float) and not isinstance(gpu_memory, bool)
    if gpu_memory is not None and not (is_number and 0 < gpu_memory < math.inf):  # type: ignore[operator]
        raise ValueError(f"gpu_memory must be a number of GiB above 0, not {gpu_memory!r}")


def open_backend(
    graph: Graph, progress: Progress | None, *, experts_late: bool = False, **options: Any
) -> Backend:
    """`options` are `device`, `gpu_memory` and those of `MemoryPlan`.

    With `experts_late`, a model that runs on the CPU alone is ready before its experts are loaded.
    """
    hybrid = _choose(graph, options.pop("device"), options.pop("gpu_memory"), options)
    if hybrid is None:
        from runtime.backends.cpu import CpuBackend

        return CpuBackend(graph, **options, progress=progress, experts_late=experts_late)
    from runtime.backends.gpu.backend import HybridBackend

    return HybridBackend(*hybrid, progress)


def plan_backend(graph: Graph, **options: Any) -> MemoryPlan | HybridPlan:
    """What `open_backend` would do, from the header alone."""
    hybrid = _choose(graph, options.pop("device"), options.pop("gpu_memory"), options)
    if hybrid is None:
        from runtime.backends.cpu.plan import MemoryPlan

        return MemoryPlan(graph, **options)
    plan, device = hybrid
    with closing(device):
        return plan


def uses_gpu(backend: Backend) -> bool:
    hybrid = sys.modules.get("runtime.backends.gpu.backend")  # importing it would load torch
    return hybrid is not None and isinstance(backend, hybrid.HybridBackend)


def _choose(
    graph: Graph, name: str, gpu_memory: float | None, options: dict[str, Any]
) -> tuple[HybridPlan, Device] | None:
    if name == "cpu" or (name == "auto" and not _has_gpu()):
        return None
    try:
        if options.get("deterministic"):
            raise ModelError("--deterministic needs --device cpu")
        device = _open_device("cuda" if name == "auto" else name)
        from runtime.backends.gpu.plan import HybridPlan

        # With no limit given, the stand-in would hold everything and leave the queue untried.
        share = 0.0 if name == "hybrid-cpu" and gpu_memory is None else 1.0
        plan = HybridPlan(graph, device.card(), gpu_memory, resident_share=share, **options)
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

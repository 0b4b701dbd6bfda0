"""Chooses who multiplies by each weight: AMX tiles, else oneDNN, else the vector kernels."""

import logging
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from runtime import _native
from runtime.backends.common.formats import FORMATS
from runtime.backends.common.slices import Slice
from runtime.backends.cpu.spec import CpuProgramSpec

# Clear of the trial's noise, so that a tie stays ours.
_LEAST_SPEEDUP = 1.2
# Too little work to repay a trial. This keeps a quantized model's float routers from starting one.
_MAX_SMALL_ROWS = 512


class Choice(NamedTuple):
    label: str
    onednn: _native.OneDnnMatmul | None = None


def choose_linears(kernels: _native.Kernels, spec: CpuProgramSpec) -> dict[Slice, Choice]:
    calls = (task.call for phase in spec.phases for task in phase)
    ours = (_native.Embed, _native.AdapterLinear, _native.Streams)
    leaves = (leaf for call in calls if call.make not in ours for leaf in call.leaves())
    parts = (leaf for leaf in leaves if isinstance(leaf, Slice))
    return {part: _choose(kernels, part, spec.deterministic) for part in parts}


def describe_linears(choices: dict[Slice, Choice]) -> list[str]:
    """One line for each type and choice."""
    weights = defaultdict(set)
    for part, choice in choices.items():
        weights[part.weight.type, choice.label].add(part.weight)
    return [
        f"{type_name} linears ({len(members)}): {label}"
        for (type_name, label), members in sorted(weights.items())
    ]


def describe_onednn() -> str:
    return f"oneDNN: {_native.onednn_version() or 'not in this build'}"


def _choose(kernels: _native.Kernels, part: Slice, deterministic: bool) -> Choice:
    if _native.uses_tiles(kernels, part.format):
        return Choice("AMX tiles")
    # oneDNN would not keep to a cap on the instruction set.
    capped = kernels.name != _native.select_kernels("").name
    small = len(part.matrices) * len(part.rows) <= _MAX_SMALL_ROWS
    if deterministic or capped or small or not _native.OneDnnMatmul.handles(part.format):
        return Choice("vector kernels")
    return _by_trial(kernels, part.weight.type, len(part.columns))


@cache
def _by_trial(kernels: _native.Kernels, type_name: str, columns: int) -> Choice:
    onednn = _native.OneDnnMatmul(kernels, FORMATS[type_name], columns)
    if onednn.declined:
        _warn_once()
        return Choice("vector kernels (oneDNN declined)")
    speedup = onednn.speedup()
    if speedup == 0:
        return Choice("vector kernels (oneDNN's sums differ)")
    if speedup < _LEAST_SPEEDUP:
        return Choice("vector kernels (oneDNN is not clearly faster)")
    return Choice("oneDNN", onednn)


@cache
def _warn_once() -> None:
    logging.getLogger("runtime").warning(
        "warning: oneDNN cannot be opened or declined a weight's shape; using the vector kernels"
    )

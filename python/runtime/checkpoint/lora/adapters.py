"""LoRA adapters, joined to a model's tensors as `NAME.lora_down` and `NAME.lora_up`.

Those are the stacks that `LowRank` describes, in F16, with the scale folded in. Zeros pad each
rank to the largest, and fill the matrices of an adapter that leaves a weight alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from runtime.checkpoint.adapter import Adapter, Factors
from runtime.checkpoint.checkpoint import Checkpoint, blaming
from runtime.checkpoint.views import piecewise
from runtime.errors import ModelError
from runtime.graph.weight import Bytes, Floats, Weight

EMBEDDING = "token_embd"
MAX_RANK = 1024
_LARGEST_HALF = float(np.finfo(np.float16).max)


def with_adapters(model: Checkpoint, adapters: Sequence[Adapter]) -> Checkpoint:
    tensors = dict(model.tensors)
    for adapter in adapters:
        with blaming(adapter.path):
            if sum(other.name == adapter.name for other in adapters) > 1:
                raise ModelError(f"two adapters are named {adapter.name}; rename or link one")
            for name, factors in adapter.factors.items():
                _check_fit(model, name, factors)
    for name in dict.fromkeys(name for adapter in adapters for name in adapter.factors):
        tensors[f"{name}.lora_down"], tensors[f"{name}.lora_up"] = _stacks(name, adapters)
    return replace(model, tensors=tensors, adapters=adapters)


def _check_fit(model: Checkpoint, name: str, factors: Factors) -> None:
    base = model.tensors.get(f"{name}.weight")
    if name == "output":
        base = base or model.tensors.get(f"{EMBEDDING}.weight")
    if not base or len(base.shape) > 2:
        raise ModelError(
            f"the adapter changes {name}, which the model lacks or cannot adapt"
            " (routed experts and latent attention's kv_b_proj take no adapter)"
        )
    down, up, _ = factors
    rank = up.columns
    expected = ((rank, base.columns), (base.rows, rank))
    if name == EMBEDDING:
        expected = ((base.rows, rank), (base.columns, rank))
    if (down.shape, up.shape) != expected:
        raise ModelError(
            f"the adapter is for another model: its {name} has factors of shapes"
            f" {down.shape} and {up.shape}, but the model's weight is {base.shape}"
        )
    if rank > MAX_RANK:
        raise ModelError(f"the adapter's {name} has rank {rank}; the limit is {MAX_RANK}")


def _stacks(name: str, adapters: Sequence[Adapter]) -> tuple[Weight, Weight]:
    every = [adapter.factors.get(name) for adapter in adapters]
    ranks = [factors.up.columns if factors else 0 for factors in every]
    some = next(filter(None, every))
    # One lookup serves all adapters of the embedding, so each has its own columns of the table.
    firsts = [0, *accumulate(ranks)] if name == EMBEDDING else [0] * len(adapters)
    rank = sum(ranks) if name == EMBEDDING else max(ranks)

    def place(index: int, values: Floats, target: np.ndarray, column: int) -> None:
        if not (np.abs(values) <= _LARGEST_HALF).all():
            with blaming(adapters[index].path):
                raise ModelError(f"the adapter's {name} holds a value that is huge or not a number")
        target[: len(values), column : column + values.shape[1]] = values

    def read_up(index: int, start: int, stop: int) -> Bytes:
        rows = np.zeros((stop - start, rank), np.float16)
        if factors := every[index]:
            place(index, factors.up.read_floats(start, stop) * factors.scale, rows, firsts[index])
        return rows.view(np.uint8)

    def read_down(index: int, start: int, stop: int) -> Bytes:
        rows = np.zeros((stop - start, some.down.columns), np.float16)
        if (factors := every[index]) and start < ranks[index]:
            place(index, factors.down.read_floats(start, min(stop, ranks[index])), rows, 0)
        return rows.view(np.uint8)

    def read_table(start: int, stop: int) -> Bytes:
        rows = np.zeros((stop - start, rank), np.float16)
        for index, factors in enumerate(every):
            if factors:
                place(index, factors.down.read_floats(start, stop), rows, firsts[index])
        return rows.view(np.uint8)

    def layout(*shape: int) -> Weight:
        return Weight(f"{name} of an adapter", shape, "F16", read_table)

    up = piecewise(layout(len(adapters), some.up.rows, rank), some.up.rows, read_up)
    if name == EMBEDDING:
        return layout(some.down.rows, rank), up
    return piecewise(layout(len(adapters), rank, some.down.columns), rank, read_down), up

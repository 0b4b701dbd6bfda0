"""What a step takes besides tokens. It is copied in before the step, outside any recording."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.backends.gpu.spec import GpuProgramSpec
from runtime.graph import Batch
from runtime.graph.batch import NO_ADAPTER

_IN_NO_STACK = 2**31 - 1  # a product skips the rows that pick a matrix past its stack


class Ports:
    def __init__(self, spec: GpuProgramSpec, real: Mapping[Any, Any]) -> None:
        self._width = spec.embedding_width
        self._adapter_count = spec.adapter_count
        self._stage_input: Tensor | None = real.get(spec.stage_input)
        self._picks = {late: real[rows] for late, rows in spec.picks.items()}
        self._batch: Batch | None = None  # the latest, if it has embeddings

    def can_replay(self, batch: Batch) -> bool:
        return batch.embedded is None or self._stage_input is not None

    def write(self, batch: Batch, rows: int) -> None:
        """`rows` counts the padding too."""
        self._batch = None
        if self._picks:
            adapters = batch.row_adapters()
            if adapters.min() < NO_ADAPTER or adapters.max() >= self._adapter_count:
                raise ValueError("an adapter is out of range")
            adapters[adapters == NO_ADAPTER] = _IN_NO_STACK
            for on_outputs, picks in self._picks.items():
                values = adapters[batch.outputs] if on_outputs else adapters
                _fill(picks, values[:, None], rows, _IN_NO_STACK)
        if self._stage_input is not None:
            batch.check_embeddings(self._width, every_row=True)
            _fill(self._stage_input, batch.embeddings, rows, 0)
        elif batch.embedded is not None:
            batch.check_embeddings(self._width, every_row=False)
            self._batch = batch

    def replace_embedded(self, out: Tensor) -> None:
        if batch := self._batch:
            rows = torch.tensor(batch.embedded, device=out.device)
            out[rows] = torch.tensor(batch.embeddings, device=out.device)


def _fill(target: Tensor, values: Any, rows: int, padding: int) -> None:
    target[: len(values)].copy_(torch.from_numpy(np.require(values, requirements=["C", "W"])))
    if len(values) < rows:
        target[len(values) : rows] = padding

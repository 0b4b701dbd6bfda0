"""What a step takes besides tokens, or gives besides its result. No recording copies these."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.backends.gpu.spec import GpuProgramSpec
from runtime.graph import Batch
from runtime.graph.batch import NO_ADAPTER
from runtime.graph.weight import Floats

_IN_NO_STACK = 2**31 - 1  # a product skips the rows that pick a matrix past its stack


class Ports:
    def __init__(self, spec: GpuProgramSpec) -> None:
        self._spec = spec
        self._width = spec.embedding_width
        self._adapter_count = spec.adapter_count
        self._batch: Batch | None = None  # the latest, if it has embeddings

    def lay_out(self, real: Mapping[Any, Any]) -> None:
        self._inputs = {name: real[rows] for name, rows in self._spec.inputs.items()}
        self._outputs = {name: (rows, real[rows]) for name, rows in self._spec.outputs.items()}
        self._picks = {late: real[rows] for late, rows in self._spec.picks.items()}

    def can_replay(self, batch: Batch) -> bool:
        return batch.embedded is None or not self._width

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
        for name, target in self._inputs.items():
            _fill(target, batch.input(name, target.shape[1]), rows, 0)
        if not self.can_replay(batch):
            batch.check_embeddings(self._width)
            self._batch = batch

    def kept(self, name: str, batch: Batch) -> Tensor:
        """One of the later outputs, in place."""
        if name not in self._outputs:
            raise ValueError(f"no output named {name} is kept")
        rows, values = self._outputs[name]
        kept: Tensor = values[: len(batch.outputs if rows.buffer.on_outputs else batch.tokens)]
        return kept

    def read(self, name: str, batch: Batch) -> Floats:
        return np.array(self.kept(name, batch).cpu().numpy(), np.float32)

    def replace_embedded(self, out: Tensor, main: bool) -> None:
        if batch := self._batch:
            rows = torch.tensor(batch.embedded, device=out.device)
            out[rows] = torch.tensor(batch.embeddings, device=out.device) if main else 0


def _fill(target: Tensor, values: Any, rows: int, padding: int) -> None:
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    target[: len(values)].copy_(values)
    if len(values) < rows:
        target[len(values) : rows] = padding

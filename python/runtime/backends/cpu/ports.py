"""What a step takes besides tokens, or gives besides logits, in the program's own buffers."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from runtime import _native
from runtime._native import RowSet
from runtime.backends.common.tiers import Tiered
from runtime.backends.cpu.spec import Buffer, Ports
from runtime.graph import Batch


class OpenPorts:
    def __init__(self, ports: Ports, memory_of: Callable[[Buffer], _native.Activations]) -> None:
        self.first_output = next(iter(ports.outputs))
        self.returns_logits = not ports.outputs[self.first_output]
        self._ports = ports
        self._views = {b: _native.float_view(memory_of(b)) for b in ports.written + ports.read}

    def write(self, batch: Batch) -> NDArray[np.int32]:
        """Gives the tokens as the program takes them."""
        ports, views = self._ports, self._views
        if ports.adapters:
            self._write_adapters(batch)
        for name, copies in ports.inputs.items():
            for buffer in copies:
                self._first(buffer, len(batch.tokens))[:] = batch.input(name, buffer.width)
        if batch.embedded is None or not ports.embeddings:
            return batch.tokens
        batch.check_embeddings(ports.embeddings[0].width)
        for buffer in ports.embeddings:
            self._first(buffer, len(batch.tokens))[batch.embedded] = batch.embeddings
        for buffer in ports.lookups:
            views[buffer][batch.embedded] = 0
        tokens = batch.tokens.copy()
        tokens[batch.embedded] = _native.GIVEN_TOKEN
        return tokens

    def read(self, name: str, batch: Batch, tiered: Tiered | None = None) -> NDArray[np.float32]:
        """`tiered` is the order in which the program took the batch."""
        if not (output := self._ports.outputs.get(name)):
            raise ValueError(f"no output named {name} is kept")
        by_token = output.parts[0].row_set is RowSet.TOKENS
        rows = len(batch.tokens if by_token else batch.outputs)
        joined = np.concatenate([self._views[buffer][:rows] for buffer in output.parts], axis=1)
        if by_token and tiered:
            joined = tiered.as_given(joined, min(buffer.lookback for buffer in output.parts))
        joined *= output.scale
        if output.cap:
            joined[:] = output.cap * np.tanh(joined / output.cap)
        return joined

    def close(self) -> None:
        self._views.clear()  # each keeps its arena alive, and so the weights

    def _write_adapters(self, batch: Batch) -> None:
        by_token = batch.row_adapters()
        # The program refuses an output that is out of range.
        picks = {RowSet.TOKENS: by_token, RowSet.OUTPUTS: by_token.take(batch.outputs, mode="clip")}
        for (_, row_set), buffer in self._ports.adapters.items():
            self._first(buffer, len(picks[row_set]))[:, 0] = picks[row_set]

    def _first(self, buffer: Buffer, rows: int) -> NDArray[np.float32]:
        if rows > len(self._views[buffer]):
            raise ValueError("the batch has more rows than the chunk size")
        return self._views[buffer][:rows]

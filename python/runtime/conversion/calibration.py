"""Runs a graph on some text, to learn how large each channel's activations get."""

import numpy as np

from runtime.graph import Graph, Weight, ops
from runtime.graph.reference import Reference, Rows
from runtime.graph.weight import Floats
from runtime.progress import Progress

MAX_TOKENS = 8192
MIN_TOKENS = 64
_WINDOW = 512
_COMMON_TOKENS = 32  # seen by every expert, so that a rarely chosen one is measured too

# For a norm's weight, the peaks of its output; for a down projection, those of its input.
Peaks = dict[Weight, Floats]


def activation_peaks(
    graph: Graph, lead: list[int], tokens: list[int], progress: Progress | None = None
) -> Peaks:
    """The first `MAX_TOKENS` tokens are cut into equal windows, which each start with `lead`."""
    if len(tokens) < MIN_TOKENS:
        raise ValueError(f"the calibration text has {len(tokens)} tokens; {MIN_TOKENS} are needed")
    tokens = tokens[:MAX_TOKENS]
    count = -(-len(tokens) // max(1, min(_WINDOW, graph.context_length) - len(lead)))
    length = len(tokens) // count
    run = _Calibration([lead + tokens[i * length :][:length] for i in range(count)])
    last_norm = max(i for i, op in enumerate(graph.ops) if isinstance(op, ops.RmsNorm))
    for index, _ in zip(range(last_norm + 1), run.values(graph), strict=False):
        if progress:
            progress("Calibrating", index, last_norm)
    return run.peaks


class _Calibration(Reference):
    def __init__(self, windows: list[list[int]]) -> None:
        super().__init__(windows, np.float32)
        self.peaks: Peaks = {}

    def evaluate(self, op: ops.Op, *xs: Rows) -> Rows:
        result = super().evaluate(op, *xs)
        if isinstance(op, ops.RmsNorm):
            self.peaks[op.weight] = _peaks(result.reshape(-1, op.weight.columns))
        elif isinstance(op, ops.Linear) and isinstance(op.x, ops.Gated):
            self.peaks[op.weight] = _peaks(xs[0])
        return result

    def expert_hidden(self, op: ops.Experts, expert: int, x: Rows, picked: Rows) -> Rows:
        seen = picked | (np.arange(len(x)) % max(1, len(x) // _COMMON_TOKENS) == 0)
        hidden = super().expert_hidden(op, expert, x, seen)
        if not expert:
            self.peaks[op.down] = np.empty((op.down.shape[0], op.down.columns), np.float32)
        self.peaks[op.down][expert] = _peaks(hidden)
        return np.asarray(hidden[picked[seen]])


def _peaks(rows: Rows) -> Floats:
    return np.asarray(np.abs(rows).max(axis=0))

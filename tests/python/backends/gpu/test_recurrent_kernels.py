"""The recurrent layers' Triton kernels against plain torch, on states that hold guesses."""

import numpy as np
import pytest
import torch

from runtime.backends.gpu.inputs import Layout, Run
from runtime.backends.gpu.memory import States
from runtime.backends.gpu.spec import StateSlots
from runtime.backends.gpu.torch_ops import reference
from runtime.graph import Batch, ops
from support.hybrid import open_device
from support.random_graphs import floats

RUNS = [
    Run(source=0, target=0, right=7, first=0, guesses=1, stop=8),
    Run(source=1, target=2, right=2, first=8, guesses=8, stop=10),
    Run(source=1, target=3, right=0, first=10, guesses=11, stop=11),
    Run(source=4, target=4, right=-1, first=11, guesses=13, stop=14),
]


def recurrent_op(kind):
    def given(*widths):
        return (ops.Input("x", width) for width in widths)

    def weights(*shapes):
        return (floats(np.zeros(shape)) for shape in shapes)

    if kind == "delta_net":
        inputs = given(12, 12, 20, 20, 2, 24)
        return ops.DeltaNet(*inputs, *weights((44, 4), 2, 24, 10), 1e-5, key_heads=1, tiled=False)
    if kind == "convolve":
        return ops.Convolve(*given(32), *weights((32, 4)), 3, *weights(32))
    return ops.StateSpace(*given(24, 24, 40, 40, 4), *weights(4, 4, 4), groups=2)


@pytest.mark.parametrize("kind", ["delta_net", "state_space", "convolve"])
@pytest.mark.parametrize("row_by_row", [False, True])
def test_kernels_replay_and_keep_guesses(kind, row_by_row):
    device, op, rows = open_device("triton"), recurrent_op(kind), RUNS[-1].stop
    runs, offsets = np.array(RUNS, np.int32), np.array([0, *(run.stop for run in RUNS)])
    if row_by_row:
        runs, offsets = runs.repeat(np.diff(offsets), axis=0), np.arange(rows + 1)
    zeros, layout = np.zeros(rows, np.int32), Layout(rows, len(runs), 0, 1, 1)
    batch = Batch(zeros, offsets, zeros[: len(runs)], zeros[: len(runs), None], zeros[:0], runs)
    layout.write(batch, np.stack([zeros, zeros]), block := np.zeros(layout.size, np.int32))

    def results(kernels, place):
        random = torch.Generator().manual_seed(0)

        def drawn(*shape):
            return (torch.rand(shape, generator=random) - 0.6).to(place)

        [step] = layout.inputs(torch.from_numpy(block).to(place), 8)
        states = States(*(drawn(5, *shape) for shape in StateSlots(op).shapes))
        inputs, out = [drawn(rows, x.width) for x in op.inputs], drawn(rows, op.width)
        weights = [drawn(*weight.shape) for weight in op.weights]
        if kind == "convolve":
            kernels.convolve(step, op, *inputs, *weights, states, out)
        elif kind == "state_space":
            kernels.state_space(step, op, inputs, weights, states, out)
        else:
            work = drawn(rows, op.convolution.rows + op.heads + op.decay.width + op.width)
            kernels.delta_net(step, op, inputs, weights, states, work, out)
        return [x.cpu() for x in (out, *states)]

    with device.active():
        actual = results(device.kernels, device.place)
    for ours, expected in zip(actual, results(reference, "cpu"), strict=True):
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)

"""Lowers a gated delta net."""

from collections.abc import Callable

import numpy as np

from runtime import _native
from runtime.backends.common.slices import BLOCK
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec, States
from runtime.backends.cpu.wiring import Located, head_part, heads_buffer
from runtime.graph import ops


def lower_delta_net(
    op: ops.DeltaNet, team: int, spec: CpuProgramSpec, located: Callable[[ops.Op], Located]
) -> Buffer:
    keyed = [head_part(located(x), op.key_width) for x in (op.query, op.key)]
    valued = [
        head_part(located(x), x.width // op.heads) for x in (op.value, op.gate, op.rate, op.decay)
    ]
    states = States(
        team, op.heads * _native.head_state_bytes(op.key_width, op.value_width, op.taps)
    )
    output = heads_buffer(team, op.heads, op.value_width)
    call = Call(_native.DeltaNet, keyed, valued, Call(_weights, op), states, output)
    spec.add("delta net", team, call, output)
    return output


def _weights(op: ops.DeltaNet) -> _native.DeltaWeights:
    key_heads = [op.key_head_of(head) for head in range(op.heads)]
    query, key, value = np.split(op.convolution.floats(), [op.key.width, 2 * op.key.width])
    by_head = [
        query.reshape(op.key_heads, -1, op.taps)[key_heads],
        key.reshape(op.key_heads, -1, op.taps)[key_heads],
        value.reshape(op.heads, -1, op.taps),
    ]
    channels = [np.pad(taps, ((0, 0), (0, -taps.shape[1] % BLOCK), (0, 0))) for taps in by_head]
    return _native.DeltaWeights(
        key_heads,
        np.concatenate(channels, axis=1).swapaxes(1, 2).ravel().tolist(),
        op.decay_scale.floats().tolist(),
        op.decay_bias.floats().tolist(),
        op.norm.floats().tolist(),
        op.eps,
    )

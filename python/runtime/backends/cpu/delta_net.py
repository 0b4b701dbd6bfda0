"""Lowers a gated delta net, one range of key heads for each shard."""

from collections.abc import Callable, Iterator

import numpy as np

from runtime import _native
from runtime.backends.common.shards import Shards, scaled
from runtime.backends.common.slices import BLOCK
from runtime.backends.cpu.attention import Located
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec, States
from runtime.backends.cpu.wiring import BY_BLOCK, floats
from runtime.graph import ops


def lower_delta_net(
    op: ops.DeltaNet,
    unit: int,
    spec: CpuProgramSpec,
    shards: Shards,
    columns: Callable[[ops.Op, int, range], Located],
) -> Iterator[tuple[Buffer, range]]:
    """Each output, and its columns, which are cut at multiples of `unit`."""

    def part(source: ops.Op, team: int, heads: range, width: int) -> Call:
        buffer, start = columns(source, team, scaled(heads, width))
        layout = (start, width, width, None, _native.Pairing.HALF)
        return Call(_native.HeadPart, floats(buffer), *layout)

    head_bytes = _native.head_state_bytes(op.key_width, op.value_width, op.taps)
    valued = [(op.value, op.value_width), (op.gate, op.value_width), (op.rate, 1), (op.decay, 1)]
    if op.value_width % unit:
        shards = Shards(1, 1)
    for team, keys in shards.columns(op.key_heads, unit=1):
        keyed = [part(source, team, keys, op.key_width) for source in (op.query, op.key)]
        for heads in _value_heads(op, keys):
            output = Buffer(team, len(heads) * op.value_width)
            output.can_encode = frozenset() if op.value_width % BLOCK else BY_BLOCK
            parts = [part(source, team, heads, width) for source, width in valued]
            weights, states = Call(_weights, op, keys, heads), States(team, len(heads) * head_bytes)
            call = Call(_native.DeltaNet, keyed, parts, weights, states, output)
            spec.add("delta net", team, call, output)
            yield output, scaled(heads, op.value_width)


def _value_heads(op: ops.DeltaNet, keys: range) -> list[range]:
    """The runs of value heads that read these key heads."""
    if op.tiled and len(keys) < op.key_heads:
        tiles = range(0, op.heads, op.key_heads)
        return [range(first + keys.start, first + keys.stop) for first in tiles]
    return [scaled(keys, op.heads // op.key_heads)]


def _weights(op: ops.DeltaNet, keys: range, heads: range) -> _native.DeltaWeights:
    key_heads = [op.key_head_of(head) for head in heads]
    query, key, value = np.split(op.convolution.floats(), [op.key.width, 2 * op.key.width])
    by_head = [
        query.reshape(op.key_heads, -1, op.taps)[key_heads],
        key.reshape(op.key_heads, -1, op.taps)[key_heads],
        value.reshape(op.heads, -1, op.taps)[heads],
    ]
    channels = [np.pad(taps, ((0, 0), (0, -taps.shape[1] % BLOCK), (0, 0))) for taps in by_head]
    return _native.DeltaWeights(
        [head - keys.start for head in key_heads],
        np.concatenate(channels, axis=1).swapaxes(1, 2).ravel().tolist(),
        op.decay_scale.floats()[heads].tolist(),
        op.decay_bias.floats()[heads].tolist(),
        op.norm.floats().tolist(),
        op.eps,
    )

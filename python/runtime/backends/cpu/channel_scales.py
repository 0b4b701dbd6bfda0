"""Chooses the power of two that each cached channel is divided by (cpp/ops/attention).

Trained models have channels that are hundreds of times larger or smaller than their neighbours,
from a norm's gain, a projection's row or a bias. Once the channels of the keys are even, a score in
fixed point errs in proportion to its terms, as it does in floating point, whatever the query.

A few random rows, taken through the loaded weights, show the channels' sizes. So the scales depend
on the model alone: not on a prompt, the size of the cache or the number of shards.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import numpy as np
import xxhash

from runtime import _native
from runtime.backends.common.slices import BLOCK, Slice
from runtime.backends.cpu.spec import CachePages
from runtime.graph import Weight, ops
from runtime.graph.reference import Reference, Rows, rotated_pairs
from runtime.graph.weight import Floats

_PROBES = 16  # with more, AMX would round them to BF16
_ORDINARY = 1.5  # octaves from the median; within them, a difference may be the probes' own
_MAX_OCTAVES = 40  # a channel of zeros is taken to be this small
_ROW_OPS = (
    ops.RmsNorm
    | ops.LayerNorm
    | ops.Scale
    | ops.Slice
    | ops.Concat
    | ops.Multiply
    | ops.Activation
    | ops.ReadStreams
)


@cache
def _random_rows(width: int) -> Floats:
    # The legacy generator, whose numbers are the same in every release of numpy.
    return np.random.RandomState(0).standard_normal((_PROBES, width)).astype(np.float32)


def _scales(rows: Rows) -> Floats:
    """From [probe, head, channel]."""
    squares = np.nan_to_num(np.square(rows, dtype=np.float64).mean(axis=0), nan=1)
    octaves = (np.log2(squares) / 2).clip(-_MAX_OCTAVES, _MAX_OCTAVES)
    ranked, count = np.sort(octaves), octaves.shape[1]  # np.median would import numpy.ma
    typical = (ranked[:, [(count - 1) // 2]] + ranked[:, [count // 2]]) / 2
    excess = np.where(abs(octaves - typical) < _ORDINARY, 0, octaves - typical)
    return np.asarray(np.exp2(typical.round() + excess.round()), np.float32)


class Prober:
    """Takes random rows through a graph's ops, once their weights are loaded."""

    def __init__(
        self,
        pool: _native.Pool,
        kernels: _native.Kernels,
        matrices: Mapping[Slice, _native.Matrix],
        context_length: int,
    ) -> None:
        self._pool, self._kernels, self._matrices = pool, kernels, matrices
        self._positions = np.random.RandomState(0).uniform(0, context_length, (_PROBES, 1, 1))
        self._reference = Reference(np.zeros(_PROBES, int), np.float32)
        self._slices: dict[Weight, dict[tuple[range, ...], Slice]] = defaultdict(dict)
        for part in matrices:  # of the copies that several teams keep, one will do
            self._slices[part.weight][part.matrices, part.rows, part.columns] = part

    def rows(self, op: ops.Op) -> Rows:
        """What `op` gives if the residual stream, or any op not named here, is random."""
        match op:
            case ops.Linear():
                bias = op.bias.floats() if op.bias else 0
                return np.asarray(self._times(op.weight, self.rows(op.x))[0] + bias)
            case ops.AdapterLinear():  # any adapter may wake a channel that its base leaves dead
                updates = self._times(op.stack, self.rows(op.x))
                base = self.rows(op.base) if op.base else 0
                return np.asarray(updates.sum(axis=0) / len(updates) ** 0.5 + base)
            case ops.Rotate():
                return self._rotated(op)
            case ops.Compress():
                return self.rows(op.raw.parts[0])[:, -op.width :]
            case _ if isinstance(op, _ROW_OPS):
                return self._reference.evaluate(op, *map(self.rows, op.inputs))
        return _random_rows(op.width)

    def product(self, part: Slice, x: Rows) -> Floats:
        """[matrix, probe, output]"""
        x = np.ascontiguousarray(x[:, part.columns.start : part.columns.stop], np.float32)
        panels = _native.probe(self._pool, part.team, self._kernels, self._matrices[part], x)
        return panels[..., : len(part.rows)]

    def _times(self, weight: Weight, x: Rows) -> Floats:
        height = weight.shape[-2]
        result = np.zeros((weight.rows // height, _PROBES, height), np.float32)
        for (matrices, rows, _), part in self._slices[weight].items():
            place = result[matrices.start : matrices.stop, :, rows.start : rows.stop]
            place[:] = self.product(part, x)
        return result

    def _rotated(self, op: ops.Rotate) -> Rows:
        """To places all over the context: a pair that turns slowly keeps its two sizes apart."""
        x = self.rows(op.x).reshape(_PROBES, op.heads, -1).copy()
        a, b = rotated_pairs(op, x)
        pairs = (a + 1j * b) * np.exp(1j * self._positions * op.rope.frequencies)
        a[:], b[:] = pairs.real, pairs.imag
        return x.reshape(_PROBES, -1)


def set_channel_scales(
    prober: Prober,
    caches: Mapping[CachePages, _native.Cache],
    expansions: Mapping[_native.ExpandedKeys, tuple[CachePages, Slice, Slice]],
) -> str:
    """Returns a digest of the scales that the pages' bytes depend on."""

    @cache
    def scales_of(op: ops.Cache) -> Floats:
        """[head, channel], with each part padded as in a page."""
        parts = (_scales(prober.rows(x).reshape(_PROBES, op.heads, -1)) for x in op.parts)
        return np.hstack([np.pad(x, ((0, 0), (0, -x.shape[1] % BLOCK)), "edge") for x in parts])

    latents_of = cache(prober.rows)  # every shard of a layer expands the same ones
    digest = xxhash.xxh3_64()
    with np.errstate(all="ignore"):  # a damaged model is reported when it gives its first NaN
        for pages, native in caches.items():
            whole, heads = pages.content
            native.set_scales(scales := scales_of(whole)[heads.start : heads.stop])
            digest.update(scales.tobytes())
        for source, (pages, *projections) in expansions.items():
            latents = latents_of(pages.content.whole.parts[0])
            by_head = (prober.product(part, latents).swapaxes(0, 1) for part in projections)
            source.set_scales(*map(_scales, by_head))
    return digest.hexdigest()

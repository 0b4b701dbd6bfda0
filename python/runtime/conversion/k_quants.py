"""Encoders for ggml's Q4_K and Q6_K, which search for the least squared error.

A block of 256 values is cut into groups, whose scales are small multiples of the block's own.
Each group tries several step sizes and refits its scale to the codes that result; then, with the
block's scale fixed, it tries the multiples on either side of that fit.

Groups lie in columns, so that every sum runs over whole vectors of groups.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.graph.weight import Bytes

Floats = NDArray[np.floating[Any]]  # float32 throughout, which numpy's stubs cannot follow

# Steps between a group's extremes, and the code at which its lowest value lands.
_Q4_K_TRIALS = [
    (steps, (15 - steps) / 2 + shift) for steps in (14.6, 15.2, 15.8) for shift in (-0.25, 0, 0.25)
]
# Steps from zero to a group's largest magnitude.
_Q6_K_TRIALS = (32.4, 32.0, 31.6, 31.2, 30.8, 30.4, 30.0, 29.5)


def q4_k(values: Floats) -> Bytes:
    """value = scale * multiple * code - minimum's scale * its multiple, in groups of 32."""
    x = values.reshape(-1, 32).T.copy()
    total, low = x.sum(axis=0), np.minimum(x.min(axis=0), 0)
    extent = x.max(axis=0) - low

    def codes_for(step: Floats, minimum: Floats) -> Floats:
        codes = x + minimum
        codes *= _ratio(1, step)
        return _rounded(codes, 0, 15)

    def sums(codes: Floats) -> tuple[Floats, Floats, Floats]:
        return codes.sum(axis=0), _dot(codes, codes), _dot(codes, x)

    def error(step: Floats, minimum: Floats, q: Floats, qq: Floats, qx: Floats) -> Floats:
        """Less the sum of the squared values, which no choice changes."""
        of_codes = step * (step * qq - 2 * (qx + minimum * q))
        return np.asarray(of_codes + minimum * (32 * minimum + 2 * total))

    def refit(steps: float, lowest: float) -> tuple[Floats, ...]:
        q, qq, qx = sums(codes_for(extent / steps, extent * (lowest / steps) - low))
        minimum = np.maximum(_ratio(q * qx - qq * total, 32 * qq - q * q), 0)
        minimum = np.where(qq > 0, minimum, -low)
        step = np.maximum(_ratio(qx + minimum * q, qq), 0)
        return error(step, minimum, q, qq, qx), step, minimum

    step, minimum = _best(itertools.starmap(refit, _Q4_K_TRIALS))
    scale, minimum_scale = (_half(part.reshape(-1, 8).max(axis=1) / 63) for part in (step, minimum))
    unit, minimum_unit = scale.repeat(8), minimum_scale.repeat(8)

    def judge(multiple: Floats, minimum_multiple: Floats) -> tuple[Floats, ...]:
        line = (unit * multiple, minimum_unit * minimum_multiple)
        return error(*line, *sums(codes_for(*line))), multiple, minimum_multiple

    choices = (_neighbours(step, unit, 0, 63), _neighbours(minimum, minimum_unit, 0, 63))
    multiples = _best(itertools.starmap(judge, itertools.product(*choices)))
    codes = codes_for(unit * multiples[0], minimum_unit * multiples[1]).astype(np.uint8)

    # The first four multiples of each kind have a byte, whose top bits complete the last four.
    six_bits = np.stack([m.astype(np.uint8).reshape(-1, 2, 4) for m in multiples], axis=1)
    early, late = six_bits[:, :, 0], six_bits[:, :, 1]
    fields = (early | late >> 4 << 6, late[:, 0] & 15 | late[:, 1] << 4)
    nibbles = (codes[:, 0::2] | codes[:, 1::2] << 4).T
    return _blocks(len(scale), scale.astype("<f2"), minimum_scale.astype("<f2"), *fields, nibbles)


def q6_k(values: Floats) -> Bytes:
    """value = scale * multiple * (code - 32), in groups of 16."""
    x = values.reshape(-1, 16).T.copy()
    extreme = _extreme(x, axis=0)

    def codes_for(step: Floats) -> Floats:
        return _rounded(x * _ratio(1, step), -32, 31)

    def refit(steps: float) -> tuple[Floats, ...]:
        codes = codes_for(extreme / -steps)  # the negative side has one more code
        qx = _dot(codes, x)
        step = _ratio(qx, _dot(codes, codes))
        return -step * qx, step

    (step,) = _best(map(refit, _Q6_K_TRIALS))
    scale = _half(_extreme(step.reshape(-1, 16), axis=1) / -128)
    unit = scale.repeat(16)

    def judge(multiple: Floats) -> tuple[Floats, ...]:
        step = unit * multiple
        codes = codes_for(step)
        return step * (step * _dot(codes, codes) - 2 * _dot(codes, x)), multiple

    (multiples,) = _best(map(judge, _neighbours(step, unit, -128, 127)))
    # Each half of a block is four runs of 32 codes, which share bytes.
    runs = (codes_for(unit * multiples) + 32).astype(np.uint8).T.reshape(-1, 4, 32)
    low, high = runs & 15, runs >> 4
    low_bits = low[:, :2] | low[:, 2:] << 4
    high_bits = high[:, 0] | high[:, 1] << 2 | high[:, 2] << 4 | high[:, 3] << 6
    return _blocks(len(scale), low_bits, high_bits, multiples.astype("i1"), scale.astype("<f2"))


def _best(trials: Iterable[tuple[Floats, ...]]) -> Floats:
    """Each trial is an error and what gave it; each group keeps what gave its least error."""
    best, *others = map(np.array, trials)
    for trial in others:
        best = np.where(trial[0] < best[0], trial, best)
    return best[1:]


def _neighbours(value: Floats, unit: Floats, least: int, most: int) -> list[Floats]:
    below = np.floor(_ratio(value, unit))
    return [np.clip(multiple, least, most) for multiple in (below, below + 1)]


def _ratio(top: Floats | float, bottom: Floats) -> Floats:
    """Zero where the divisor is, as in a group of equal values."""
    ratios = np.zeros_like(bottom)
    np.divide(top, bottom, out=ratios, where=np.abs(bottom) > 1e-30)
    return ratios


def _rounded(values: Floats, least: int, most: int) -> Floats:
    return np.rint(values, out=values).clip(least, most, out=values)


def _dot(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", a, b))


def _extreme(values: Floats, axis: int) -> Floats:
    low, high = values.min(axis=axis), values.max(axis=axis)
    return np.asarray(np.where(high > -low, high, low))


def _half(values: Floats) -> Floats:
    """Rounded away from zero: a coarse subnormal scale must still reach the largest group."""
    nearest = values.astype(np.float16)
    short = np.abs(nearest) < np.abs(values)
    return np.asarray((nearest.view(np.uint16) + short).view(np.float16), np.float32)


def _blocks(count: int, *fields: NDArray[Any]) -> Bytes:
    return np.hstack([np.ascontiguousarray(f).view(np.uint8).reshape(count, -1) for f in fields])


K_QUANTS: dict[str, Callable[[Floats], Bytes]] = {"Q4_K": q4_k, "Q6_K": q6_k}

"""Lowers the ops on several residual streams. All those between two branches become one task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from runtime import _native
from runtime.backends.common.slices import PANEL, Slice, whole_panels
from runtime.backends.cpu.lowering.wiring import (
    BY_ROW,
    Located,
    Term,
    floats,
    native_norm,
    native_terms,
)
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec
from runtime.graph import Graph, Weight, ops
from runtime.graph.weight import Bytes

Weigher = ops.HyperWeights | ops.StreamScores


class Values(Protocol):
    """What the rest of the lowering knows of each op's result."""

    spec: CpuProgramSpec
    lowered: dict[ops.Op, list[Term]]

    def terms(self, op: ops.Op) -> list[Term]: ...
    def is_whole(self, op: ops.Op) -> bool: ...
    def located(self, op: ops.Op) -> Located: ...
    def whole(self, op: ops.Op) -> Buffer: ...
    def buffer(self, op: ops.Op, width: int = 0) -> Buffer: ...


class StreamLowering:
    def __init__(self, graph: Graph, values: Values) -> None:
        self._graph, self._values = graph, values

    def takes(self, op: ops.Op) -> bool:
        if not isinstance(op, ops.RmsNorm):
            return isinstance(op, ops.WriteStreams | ops.ReadStreams | Weigher)
        if isinstance(op.x, ops.ReadStreams):
            return self._graph.has_one_user(op.x)
        return isinstance(op.x, ops.WriteStreams) and op.x not in self._values.lowered

    def lower(self, op: ops.Op) -> Buffer:
        """Also lowers the ops that lead up to it, if nothing has needed them yet."""
        last, norm = (op.x, op) if isinstance(op, ops.RmsNorm) else (op, None)
        assert isinstance(last, ops.WriteStreams | ops.ReadStreams | Weigher)
        if isinstance(last, ops.WriteStreams):
            parts, width = (last,), last.branch.width
        else:
            parts, width = last.parts, last.stream_width  # type: ignore[assignment]
        weigher = self._weigher(last)
        written: list[Buffer] = []
        if isinstance(last, ops.ReadStreams) and not weigher:
            self._values.located(last.by)  # which may need the streams first

        write = self._write(parts[0], width, written)
        sources = [floats(self._values.whole(part)) for part in parts]
        weigher = weigher or self._weigher_for_later(last)
        weigh, read = weigher and self._weigh(weigher, written), None
        if norm or isinstance(last, ops.ReadStreams):
            by = self._columns(last.by) if isinstance(last, ops.ReadStreams) else None
            written.append(output := self._values.buffer(op))
            output.can_encode = BY_ROW
            read = Call(_native.StreamRead, by, native_norm(norm), output)
        call = Call(_native.Streams, sources, width, write, weigh, read)
        self._values.spec.add("streams", sources[0].team, call, *written)
        return written[-1]

    def match_gate(self, op: ops.MatchGate) -> Buffer:
        inputs = [floats(self._values.whole(x)) for x in op.inputs]
        output = floats(self._values.buffer(op))
        self._values.spec.add(
            "streams", output.team, Call(_native.MatchGate, *inputs, output), output
        )
        return output

    def _weigher(self, op: ops.Op) -> Weigher | None:
        if not isinstance(op, ops.ReadStreams):
            return op if isinstance(op, Weigher) else None
        source = op.by.x if isinstance(op.by, ops.Slice) else op.by
        if not isinstance(source, Weigher) or source in self._values.lowered:
            return None
        return source if (source.parts, source.stream_width) == (op.parts, op.width) else None

    def _weigher_for_later(self, op: ops.Op) -> Weigher | None:
        """Streams that are read by earlier weights are weighed in the same pass."""
        if not isinstance(op, ops.ReadStreams):
            return None
        for user in self._graph.users[op.parts[0]]:
            if isinstance(user, ops.HyperWeights) and user not in self._values.lowered:
                return user if (user.parts, user.stream_width) == (op.parts, op.width) else None
        return None

    def _write(self, op: ops.Op, width: int, written: list[Buffer]) -> Call | None:
        values = self._values
        if (
            isinstance(op, ops.WriteStreams)
            and op not in values.lowered
            and op.branch.width == width
        ):
            earlier, by = floats(values.whole(op.streams)), self._columns(op.by)
            call = Call(_native.StreamWrite, native_terms(values.terms(op.branch)), earlier, by)
        elif op.width == width and not values.is_whole(op):
            call = Call(_native.StreamWrite, native_terms(values.terms(op)), None, None)
        else:
            return None
        self._result(op, written)
        return call

    def _weigh(self, op: Weigher, written: list[Buffer]) -> Call:
        if isinstance(op, ops.StreamScores):
            strip, sums = _native.SOFTMAX_STRIP, whole_panels(2 * op.width)
        else:
            strip, sums = _native.HYPER_STRIP, whole_panels(op.width) + PANEL
        written.append(
            partials := floats(self._values.buffer(op, -(-op.stream_width // strip) * sums))
        )
        output = self._result(op, written)
        if isinstance(op, ops.StreamScores):
            return Call(_native.SoftmaxWeigher, Call(_values, op.query), op.eps, partials, output)
        projection = Slice.of(_in_strips(op), output.team)
        scales, biases = Call(_values, op.scale, op.runs), Call(_values, op.bias)
        rule = Call(_native.HyperRule, scales, biases, op.norm_eps, op.eps, op.iterations)
        return Call(_native.HyperWeigher, projection, rule, partials, output)

    def _result(self, op: ops.Op, written: list[Buffer]) -> Buffer:
        written.append(output := floats(self._values.buffer(op)))
        self._values.lowered[op] = [Term(output)]
        return output

    def _columns(self, op: ops.Op) -> Call:
        return Call(_native.Columns, *self._values.located(op), op.width)


def _values(weight: Weight, repeats: Sequence[int] | int = 1) -> list[float]:
    return list(weight.floats().repeat(repeats).tolist())


def _in_strips(op: ops.HyperWeights) -> Weight:
    """The projection as a matrix for each strip of columns, which takes it from every stream."""
    strip, source = _native.HYPER_STRIP, op.projection
    strips = -(-op.stream_width // strip)

    def read(start: int, stop: int) -> Bytes:
        values = source.floats().reshape(op.width, op.count, -1)
        values = np.pad(values, ((0, 0), (0, 0), (0, -op.stream_width % strip)))
        by_strip = values.reshape(op.width, op.count, strips, strip).transpose(2, 0, 1, 3)
        return np.ascontiguousarray(by_strip.reshape(strips * op.width, -1)[start:stop]).view("u1")

    return Weight(source.name, (strips, op.width, op.count * strip), "F32", read)

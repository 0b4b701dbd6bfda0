"""The tasks that every part of the lowering needs, and the encodings that join them."""

from typing import NamedTuple

from runtime import _native
from runtime._native import Encoding
from runtime.backends.common.slices import Slice
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec, Vector
from runtime.graph import ops

# What a writer can encode, if it makes its rows in whole blocks, or whole.
BY_BLOCK = frozenset({Encoding.Q8, Encoding.BF16})
BY_ROW = BY_BLOCK | {Encoding.Q8_ROW}


class Summand(NamedTuple):
    value: Buffer
    factor: float = 1.0
    gate: Buffer | None = None  # one logit for each row, whose sigmoid joins the factor


def floats(buffer: Buffer) -> Buffer:
    buffer.encodings.add(Encoding.F32)
    return buffer


class Wiring:
    def __init__(self, kernels: _native.Kernels, deterministic: bool = False) -> None:
        self.kernels = kernels
        self.spec = CpuProgramSpec(deterministic)

    def encoded(self, buffer: Buffer, *weights: Slice) -> Buffer:
        """The buffer as these weights' kernels read it: from its writer, or else from a copy."""
        wanted = {self.kernels.input_of(weight.format) for weight in weights}
        if not wanted <= buffer.can_encode | {Encoding.F32}:
            copy = Buffer(buffer.team, buffer.width, buffer.row_set)
            buffer = self.combine([Summand(buffer)], copy)
        buffer.encodings |= wanted
        return floats(buffer) if Encoding.Q8_ROW in wanted else buffer

    def combine(
        self,
        terms: list[Summand],
        output: Buffer,
        norm: ops.RmsNorm | None = None,
        total: Buffer | None = None,
    ) -> Buffer:
        """Adds the terms, into `total` as well if it is given, and normalises them."""
        output.can_encode = BY_ROW
        summands = [
            Call(_native.Term, floats(value), factor, gate and floats(gate))
            for value, factor, gate in terms
        ]
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        call = Call(
            _native.Combine, summands, total, Call(_native.Norm, Vector(weight), eps), output
        )
        written = (output, floats(total)) if total else (output,)
        self.spec.add("add and norm", output.team, call, *written)
        return output

    def linear(
        self, label: str, x: Buffer, weight: Slice, bias: Vector, update: ops.LowRank | None = None
    ) -> Buffer:
        output = floats(Buffer(weight.team, len(weight.rows), x.row_set))
        call = Call(_native.Linear, self.encoded(x, weight), weight, bias, output)
        self.spec.add(label, weight.team, call, output)
        if update:
            down = Slice.of(update.down, weight.team, columns=weight.columns)
            reduced = floats(Buffer(weight.team, len(down.rows), x.row_set))
            self.spec.add("adapter", weight.team, self._adapt(x, down, reduced, False), reduced)
            self.add_update(reduced, Slice.of(update.up, weight.team, rows=weight.rows), output)
        return output

    def add_update(self, reduced: Buffer, up: Slice, output: Buffer) -> None:
        self.spec.amend("adapter", self._adapt(reduced, up, output, True), output)

    def _adapt(self, x: Buffer, stack: Slice, output: Buffer, adds: bool) -> Call:
        picks, key = self.spec.ports.adapters, (output.team, output.row_set)
        if key not in picks:
            picks[key] = self.spec.given(floats(Buffer(output.team, 1, output.row_set)))
        return Call(_native.AdapterLinear, self.encoded(x, stack), stack, picks[key], output, adds)

"""The tasks that every part of the lowering needs, and the encodings that join them."""

from typing import NamedTuple

from runtime import _native
from runtime._native import Encoding
from runtime.backends.common.slices import BLOCK, Slice
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec, Vector
from runtime.graph import ops

# What a writer can encode, if it makes its rows in whole blocks, or whole.
BY_BLOCK = frozenset({Encoding.Q8, Encoding.BF16})
BY_ROW = BY_BLOCK | {Encoding.Q8_ROW}

Located = tuple[Buffer, int]  # a buffer of floats, and the column where a value starts


class Term(NamedTuple):
    value: Buffer
    factor: float = 1.0
    gate: Buffer | None = None  # one logit for each row, whose sigmoid joins the factor


def floats(buffer: Buffer) -> Buffer:
    buffer.encodings.add(Encoding.F32)
    return buffer


def native_terms(terms: list[Term]) -> list[Call]:
    return [
        Call(_native.Term, floats(x), factor, gate and floats(gate)) for x, factor, gate in terms
    ]


def native_norm(norm: ops.RmsNorm | None) -> Call:
    if not norm:
        return Call(_native.Norm, [], 0.0)
    return Call(_native.Norm, Vector(norm.weight), norm.eps, norm.weight.columns)


def head_part(source: Located, width: int) -> Call:
    """Whole heads, without RoPE."""
    buffer, start = source
    return Call(_native.HeadPart, floats(buffer), start, width, width, None, _native.Pairing.HALF)


def heads_buffer(team: int, heads: int, width: int) -> Buffer:
    """For a writer that makes one head at a time."""
    return Buffer(team, heads * width, can_encode=frozenset() if width % BLOCK else BY_BLOCK)


class Wiring:
    def __init__(self, kernels: _native.Kernels, deterministic: bool = False) -> None:
        self.kernels = kernels
        self.spec = CpuProgramSpec(deterministic)

    def encoded(self, buffer: Buffer, *weights: Slice) -> Buffer:
        """The buffer as these weights' kernels read it: from its writer, or else from a copy."""
        wanted = {self.kernels.input_of(weight.format) for weight in weights}
        if not wanted <= buffer.can_encode | {Encoding.F32}:
            copy = Buffer(buffer.team, buffer.width, buffer.row_set)
            buffer = self.combine([Term(buffer)], copy)
        buffer.encodings |= wanted
        return floats(buffer) if Encoding.Q8_ROW in wanted else buffer

    def combine(
        self,
        terms: list[Term],
        output: Buffer,
        norm: ops.RmsNorm | None = None,
        total: Buffer | None = None,
    ) -> Buffer:
        """Adds the terms, into `total` as well if it is given, and normalises them."""
        output.can_encode = BY_ROW
        call = Call(_native.Combine, native_terms(terms), total, native_norm(norm), output)
        written = (output, floats(total)) if total else (output,)
        self.spec.add("add and norm", output.team, call, *written)
        return output

    def layer_norm(self, x: Buffer, op: ops.LayerNorm) -> Buffer:
        output = Buffer(x.team, x.width, x.row_set, can_encode=BY_ROW)
        call = Call(
            _native.LayerNorm, floats(x), Vector(op.weight), Vector(op.bias), op.eps, output
        )
        self.spec.add("add and norm", x.team, call, output)
        return output

    def linear(self, label: str, x: Buffer, weight: Slice, bias: Vector) -> Buffer:
        output = floats(Buffer(weight.team, len(weight.rows), x.row_set))
        call = Call(_native.Linear, self.encoded(x, weight), weight, bias, output)
        self.spec.add(label, weight.team, call, output)
        return output

    def reads_blocks(self, stack: Slice) -> bool:
        """Whether a product can start at any block of its encoded input."""
        is_by_row = self.kernels.input_of(stack.format) is Encoding.Q8_ROW
        return not is_by_row and len(stack.columns) % BLOCK == 0

    def grouped_linear(self, label: str, x: Buffer, stack: Slice) -> Buffer:
        """Unlike `linear`, it encodes its result."""
        output = heads_buffer(stack.team, len(stack.matrices), len(stack.rows))
        output.row_set, inner = x.row_set, len(stack.columns)
        if not self.reads_blocks(stack):
            call = Call(
                _native.HeadLinear, head_part((x, 0), inner), stack, _native.Lengths(), output
            )
        else:
            call = Call(_native.GroupedLinear, self.encoded(x, stack), stack, output)
        self.spec.add(label, stack.team, call, output)
        return output

    def adapter_linear(self, x: Buffer, stack: Slice, base: Buffer | None) -> Buffer:
        """Adds to `base` in place, if there is one."""
        picks, key = self.spec.ports.adapters, (stack.team, x.row_set)
        if key not in picks:
            picks[key] = self.spec.given(floats(Buffer(stack.team, 1, x.row_set)))
        output = floats(base or Buffer(stack.team, len(stack.rows), x.row_set))
        output.can_encode = frozenset()
        arguments = (self.encoded(x, stack), stack, picks[key], output, base is not None)
        if base:
            self.spec.amend("adapter", Call(_native.AdapterLinear, *arguments), base)
        else:
            self.spec.add("adapter", stack.team, Call(_native.AdapterLinear, *arguments), output)
        return output

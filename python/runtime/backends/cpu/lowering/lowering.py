"""Turns a sharded graph into a spec, and fuses its ops.

Sums and scales stay lists of terms until a norm needs them, which then adds, normalises and
encodes in one pass.
"""

from runtime import _native
from runtime._native import RowSet
from runtime.backends.common.experts import expert_extras, native_glu
from runtime.backends.common.slices import BLOCK, Slice
from runtime.backends.cpu.lowering.attention import AttentionLowering
from runtime.backends.cpu.lowering.lookbacks import set_lookbacks
from runtime.backends.cpu.lowering.merges import divide_merges
from runtime.backends.cpu.lowering.recurrent import (
    lower_convolution,
    lower_delta_net,
    lower_state_space,
)
from runtime.backends.cpu.lowering.streams import StreamLowering
from runtime.backends.cpu.lowering.wiring import BY_BLOCK, BY_ROW, Located, Term, Wiring, floats
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec, ExpertShard, Output, Vector
from runtime.graph import ops
from runtime.graph.passes.tensor_parallel import ShardedGraph
from runtime.graph.patterns import (
    as_product,
    ends_block,
    gate_and_up,
    shared_expert,
    sigmoid_logits,
    without_cap,
    without_scale,
)
from runtime.graph.weight_parts import part_of


def lower(sharded: ShardedGraph, kernels: _native.Kernels, deterministic: bool) -> CpuProgramSpec:
    lowering = _Lowering(sharded, Wiring(kernels, deterministic))
    for op in sharded.graph.ops:
        if ends_block(op):
            lowering.terms(op)
    for name, op in sharded.graph.outputs.items():
        lowering.output(name, op)
    set_lookbacks(lowering.spec, sharded)
    divide_merges(lowering.spec, sharded.shards.teams)
    return lowering.spec


def _label(op: ops.Linear) -> str:
    """For the profile."""
    match op.x:
        case ops.Attend() | ops.AttendLatent() | ops.Multiply(x=ops.Attend()):
            return "attention output"
        case ops.DeltaNet():
            return "delta net output"
        case ops.Gated():
            return "mlp down"
    return "linear"


class _Lowering:
    def __init__(self, sharded: ShardedGraph, wiring: Wiring) -> None:
        self.spec = wiring.spec
        self._wiring, self._shards = wiring, sharded.shards
        self._graph, self._teams = sharded.graph, sharded.teams
        self._originals = sharded.originals
        self._attention = AttentionLowering(wiring, sharded, self.located)
        self._streams = StreamLowering(sharded.graph, self)
        self.lowered: dict[ops.Op, list[Term]] = {}

    def output(self, name: str, op: ops.Op) -> None:
        op, cap = without_cap(op)
        is_sum = isinstance(without_scale(op)[0], ops.Add)  # scaled term by term, as anywhere else
        op, scale = (op, 1.0) if is_sum else without_scale(op)
        parts = op.parts if isinstance(op, ops.Concat) else (op,)
        heads = [
            part
            for part in parts
            if isinstance(part, ops.Linear) and self._graph.has_one_user(part)
        ]
        in_place = len(heads) == len(parts) and not any(part.width % BLOCK for part in parts[:-1])
        if not (in_place and not self.spec.ports.outputs and op in self._graph.on_outputs):
            self.spec.ports.outputs[name] = Output(
                [floats(self.whole(p)) for p in parts], scale, cap
            )
            return
        self.spec.ports.outputs[name], start = None, 0
        for head in heads:
            weight = Slice.of(head.weight, self._teams[head])
            x = self._wiring.encoded(self.whole(head.x), weight)
            call = Call(_native.Linear, x, weight, Vector(head.bias), start, scale, cap)
            self.spec.add("output head", weight.team, call)
            start += head.width

    def terms(self, op: ops.Op) -> list[Term]:
        if op not in self.lowered:
            self.lowered[op] = self._lower(op)
        return self.lowered[op]

    def _lower(self, op: ops.Op) -> list[Term]:
        match op:
            case ops.Add() if total := self._fused_sum(op):
                return [Term(total)]
            case ops.Add():
                # Lowering a branch may collapse the residual's terms, so read them afterwards.
                for term in op.terms:
                    self.terms(term)
                return [each for term in op.terms for each in self.terms(term)]
            case ops.Scale():
                return [t._replace(factor=t.factor * op.factor) for t in self.terms(op.x)]
            case ops.OutputRows():
                return self.terms(op.x)
            case ops.Multiply() if op.by.width == 1 and (logit := sigmoid_logits(op)):
                gate = self.whole(logit)
                if any(t.gate or t.value.row_set is not gate.row_set for t in self.terms(op.x)):
                    self.whole(op.x)  # a term has room for one gate, with the same rows
                return [term._replace(gate=gate) for term in self.terms(op.x)]
        return [Term(self._streams.lower(op) if self._streams.takes(op) else self._compute(op))]

    def _compute(self, op: ops.Op) -> Buffer:
        match op:
            case ops.Input():
                rows = self.spec.given(floats(self.buffer(op)))
                self.spec.ports.inputs.setdefault(op.name, []).append(rows)
                return rows
            case ops.Embed():
                return self._embed(op)
            case ops.RmsNorm():
                return self._norm(op)
            case ops.Linear():
                return self._linear(op)
            case ops.AdapterLinear():
                x, stack = self.whole(op.x), Slice.of(op.stack, self._teams[op])
                base = self.whole(op.base) if op.base else None
                return self._wiring.adapter_linear(x, stack, base)
            case ops.GroupedLinear():
                stack = Slice.of(op.stack, self._teams[op])
                return self._wiring.grouped_linear("grouped linear", self.whole(op.x), stack)
            case ops.MatchGate():
                return self._streams.match_gate(op)
            case ops.Convolve():
                return lower_convolution(op, self.whole(op.x), self.spec)
            case ops.Gated() if products := gate_and_up(self._graph, op):
                return self._gated(op, *products)
            case ops.Multiply(x=ops.Attend() as heads) if self._graph.has_one_user(heads) and (
                (logits := sigmoid_logits(op)) and logits.width == op.width
            ):
                return self._attention.grouped(heads, logits)
            case ops.Multiply() | ops.Activation() | ops.Gated() | ops.Slice() | ops.Concat():
                return self._elementwise(op)
            case ops.Attend():
                return self._attention.grouped(op)
            case ops.Rotate(x=ops.Attend() as heads) if op.heads == heads.heads:
                return self._attention.grouped(heads, turn=op)
            case ops.AttendLatent():
                return self._attention.latent(op)
            case ops.Compress():
                return self._attention.caches.compress(op)
            case ops.LayerNorm():
                return self._wiring.layer_norm(self.whole(op.x), op)
            case ops.DeltaNet():
                return lower_delta_net(op, self._graph, self._teams[op], self.spec, self.located)
            case ops.StateSpace():
                return lower_state_space(op, self._teams[op], self.spec, self.located)
            case ops.Temperature():
                output, rule = floats(self.buffer(op)), (*map(Vector, op.weights), op.period)
                call = Call(_native.Temperature, *rule, output)
                self.spec.add("rope table", output.team, call, output)
                return output
            case ops.Route():
                return self._route(op)
            case ops.Experts():
                return self._experts(op)
        raise ValueError(f"only attention can read a {type(op).__name__}")

    def buffer(self, op: ops.Op, width: int = 0) -> Buffer:
        rows = RowSet.OUTPUTS if op in self._graph.on_outputs else RowSet.TOKENS
        return Buffer(self._teams[op], width or op.width, rows, replica_of=self._originals.get(op))

    def is_whole(self, op: ops.Op) -> bool:
        (value, factor, gate), *others = self.terms(op)
        home = self.buffer(op)
        at_home = (value.team, value.row_set) == (home.team, home.row_set)
        return at_home and not others and factor == 1 and not gate

    def whole(self, op: ops.Op) -> Buffer:
        if not self.is_whole(op):
            self.lowered[op] = [Term(self._wiring.combine(self.terms(op), self.buffer(op)))]
        return self.terms(op)[0].value

    def located(self, op: ops.Op) -> Located:
        if isinstance(op, ops.Slice):
            buffer, start = self.located(op.x)
            return buffer, start + op.columns.start
        return floats(self.whole(op)), 0

    def _linear(self, op: ops.Linear) -> Buffer:
        x, weight = self.whole(op.x), Slice.of(op.weight, self._teams[op])
        # The first of two factors would otherwise need a phase to be encoded.
        is_factor = all(isinstance(user, ops.Linear) for user in self._graph.users[op])
        if is_factor and not op.bias and self._wiring.reads_blocks(weight):
            return self._wiring.grouped_linear(_label(op), x, weight)
        return self._wiring.linear(_label(op), x, weight, Vector(op.bias))

    def _fused_sum(self, op: ops.Add) -> Buffer | None:
        """One shard's terms, where their tasks can add them."""
        on_outputs = {term in self._graph.on_outputs for term in op.terms}
        if isinstance(op, ops.Reduce) or len(on_outputs) > 1:
            return None
        if shared := shared_expert(self._graph, op):
            experts, down, gate = shared
            return self._experts(experts, self._linear_term(down, gate and gate.inputs[0]))
        products = [
            term
            for term in op.terms
            if isinstance(term, ops.Linear) and not term.bias and self._graph.has_one_user(term)
        ]
        if len(products) < len(op.terms):
            return None
        output = floats(self.buffer(op))
        call = Call(_native.LinearSum, [self._linear_term(term) for term in products], output)
        self.spec.add(_label(products[0]), output.team, call, output)
        return output

    def _linear_term(self, op: ops.Linear, logit: ops.Op | None = None) -> Call:
        weight = Slice.of(op.weight, self._teams[op])
        x = self._wiring.encoded(self.whole(op.x), weight)
        return Call(_native.LinearTerm, x, weight, logit and floats(self.whole(logit)))

    def _norm(self, op: ops.RmsNorm) -> Buffer:
        keeps_sum = not self.is_whole(op.x) and not self._graph.has_one_user(op.x)
        total = self.buffer(op.x) if keeps_sum else None
        output = self._wiring.combine(self.terms(op.x), self.buffer(op), op, total)
        if total:
            self.lowered[op.x] = [Term(total)]
        return output

    def _embed(self, op: ops.Embed) -> Buffer:
        # Cut as the output head is, so that a tied table is stored once.
        shares = self._shards.columns(op.table.rows)
        slices = [Slice.of(part_of(op.table, 0, rows), owner) for owner, rows in shares]
        output, ports = floats(self.buffer(op)), self.spec.ports
        self.spec.add("embed", output.team, Call(_native.Embed, slices, output), output)
        (ports.embeddings if op.main else ports.lookups).append(output)
        return output

    def _gated(self, op: ops.Gated, gate: ops.Linear, up: ops.Linear) -> Buffer:
        output = self.buffer(op)
        output.can_encode = BY_BLOCK
        gates, ups = (Slice.of(product.weight, output.team) for product in (gate, up))
        x = self._wiring.encoded(self.whole(gate.x), gates, ups)
        weights = (gates, Vector(gate.bias), ups, Vector(up.bias))
        call = Call(_native.GatedActivation, x, *weights, output, native_glu(op.glu))
        self.spec.add("mlp gate and up", output.team, call, output)
        return output

    def _elementwise(self, op: ops.Op) -> Buffer:
        glu = native_glu(op.glu if isinstance(op, ops.Gated) else ops.SWIGLU)

        def columns(x: ops.Op) -> Call:
            return Call(_native.Columns, *self.located(x), x.width)

        def product(x: ops.Op, function: str | None = None, by: ops.Op | None = None) -> Call:
            activation = _native.Activation[(function or "none").upper()]
            return Call(_native.Product, columns(x), activation, by and columns(by), glu)

        if isinstance(op, ops.Concat):
            products = [product(part) for part in op.parts]
        else:
            products = [product(*as_product(self._graph, op))]
        output = self.buffer(op)
        output.can_encode = BY_ROW
        call = Call(_native.Elementwise, products, output)
        self.spec.add("elementwise", output.team, call, output)
        return output

    def _route(self, op: ops.Route) -> Buffer:
        scoring = (
            op.top_k,
            _native.Scoring[op.scoring.upper()],
            op.normalize,
            op.scale,
            Vector(op.bias),
        )
        rule = Call(
            _native.RoutingRule,
            *scoring,
            op.groups,
            op.groups_used,
            op.group_rank,
            Vector(op.gains),
        )
        output = floats(self.buffer(op, 2 * op.top_k))
        logits, *picks = (floats(self.whole(x)) for x in op.inputs)
        call = Call(_native.Route, logits, rule, output, *picks)
        self.spec.add("route", output.team, call, output)
        return output

    def _experts(self, op: ops.Experts, shared: Call | None = None) -> Buffer:
        output = floats(self.buffer(op))
        stacks = tuple(Slice.of(weight, output.team) for weight in op.stacks)
        gate, up, down = stacks[0], *stacks[-2:]
        x, routes = self._wiring.encoded(self.whole(op.x), gate, up), self.whole(op.route)
        hidden = Buffer(output.team, op.down.columns, rows_per_token=op.route.top_k)
        hidden.can_encode = BY_ROW
        self._wiring.encoded(hidden, down)
        extras = Call(expert_extras, op)
        call = Call(_native.Experts, x, routes, gate, up, down, hidden, output, extras, shared)
        phase = self.spec.add("experts", output.team, call, hidden, output)
        self.spec.experts.append(ExpertShard(phase, call, x, routes, stacks))
        return output

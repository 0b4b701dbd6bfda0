"""Turns a graph into a spec with few instructions, since each costs a kernel launch.

Sums stay lists of terms until a norm needs them. Linear layers of one input and type become one
product. Experts are started where the graph has them and finished at the first use of their result,
so what lies between overlaps them.
"""

from dataclasses import replace
from functools import cache
from itertools import pairwise

from runtime.backends.gpu import instructions as do
from runtime.backends.gpu.lowering.attention import AttentionLowering
from runtime.backends.gpu.spec import (
    Buffer,
    Element,
    GpuProgramSpec,
    Head,
    Instruction,
    Rows,
    Shared,
    Stack,
    StateSlots,
    Store,
    Vector,
)
from runtime.graph import Graph, Weight, ops
from runtime.graph.patterns import as_product, ends_block, gate_and_up, without_cap, without_scale

_Terms = list[tuple[Rows, float]]
_MAX_FUSED_WIDTH = 4096  # of a row whose experts one processor gathers as fast as several
_IN_TORCH = ops.StreamScores | ops.MatchGate


def lower(graph: Graph) -> GpuProgramSpec:
    return _Lowering(graph).spec


def _vector(source: Weight | ops.Rope | None) -> Vector | None:
    return Vector(source) if source else None


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.spec = spec = GpuProgramSpec(embedding_width=graph.embedding_width)
        self._graph = graph
        self._terms: dict[ops.Op, _Terms] = {}
        self._attention = AttentionLowering(graph, spec, self._whole, self._emit)
        self._temperature = cache(self._temperatures)  # layers may share one
        self._unfinished: do.FinishExperts | None = None
        self._next_route = dict(pairwise(op for op in graph.ops if isinstance(op, ops.Route)))
        (_, first), *others = graph.outputs.items()
        first, spec.result_cap = without_cap(first)
        first, spec.result_scale = without_scale(first)
        head = self._output_head(first)
        # Products that are not stacked with others.
        self._apart = {head, *(p for op in graph.ops for p in self._swiglu(op) or ())}
        for op in graph.ops:
            if ends_block(op):
                self.terms(op)
        spec.outputs = {name: self._whole(op) for name, op in others}
        spec.head = self._head(first, head) if head else Head(self._whole(first))
        self._finish_experts()

    def _swiglu(self, op: ops.Op) -> tuple[ops.Linear, ops.Linear] | None:
        """The one gated activation that a product's kernel applies."""
        is_plain = isinstance(op, ops.Gated) and op.glu == ops.SWIGLU
        return gate_and_up(self._graph, op) if is_plain else None

    def _output_head(self, op: ops.Op) -> ops.Linear | None:
        head = op.base if isinstance(op, ops.AdapterLinear) else op
        is_private = all(x and self._graph.has_one_user(x) for x in (op, head))
        on_outputs = op in self._graph.on_outputs
        return head if isinstance(head, ops.Linear) and is_private and on_outputs else None

    def _head(self, op: ops.Op, head: ops.Linear) -> Head:
        x, update = self._whole(head.x).by_head(), []
        if isinstance(op, ops.AdapterLinear):
            update = [self._whole(op.x).by_head(), Stack((op.stack,)), self._picks(op)]
        return Head(x, Stack((head.weight,)), _vector(head.bias), update)

    def terms(self, op: ops.Op) -> _Terms:
        if op not in self._terms:
            self._terms[op] = self._lower(op)
        return self._terms[op]

    def _lower(self, op: ops.Op) -> _Terms:
        match op:
            case ops.Add():
                # Lowering a branch may collapse the residual's terms, so read them afterwards.
                for term in op.terms:
                    self.terms(term)
                return [each for term in op.terms for each in self.terms(term)]
            case ops.Scale():
                return [(rows, factor * op.factor) for rows, factor in self.terms(op.x)]
        return [(self._compute(op), 1.0)]

    def _compute(self, op: ops.Op) -> Rows:
        match op:
            case ops.OutputRows():
                return self._combine(op.x, self._rows(op), picks=Shared.STEP)
            case ops.Input():
                return self.spec.inputs.setdefault(op.name, self._rows(op))
            case ops.Embed():
                self._emit(do.Embed(Stack((op.table,)), Shared.STEP, out := self._rows(op)))
                self._emit(do.ReplaceEmbedded(out, op.main))
                return out
            case ops.RmsNorm():
                # A branch's own norm may give the residual more than a half holds.
                is_term = any(isinstance(user, ops.Add) for user in self._graph.users[op])
                out = self._rows(op, "float32" if is_term else "float16")
                return self._combine(op.x, out, norm=op)
            case ops.Linear():
                return self._linear(op)
            case ops.AdapterLinear():
                return self._adapter_linear(op)
            case ops.Slice():
                return self._whole(op.x).columns(op.columns.start, op.width)
            case ops.Gated() if products := self._swiglu(op):
                return self._gated(*products, self._rows(op, "float16"))
            case ops.Multiply() | ops.Activation() | ops.Concat() | ops.Gated(glu=ops.SWIGLU):
                return self._elementwise(op)
            case ops.Gated():
                gate, up = (self._whole(x).by_head() for x in (op.gate, op.up))
                out = self._rows(op, self._element(op))
                self._emit(do.Activate(gate, up, op.glu, out.by_head()))
                return out
            case ops.Attend() | ops.AttendLatent() | ops.Compress() | ops.Rotate():
                return self._attention.lower(op)
            case ops.LayerNorm():
                x, out = self._whole(op.x), self._rows(op)
                self._emit(do.LayerNorm(x, Vector(op.weight), Vector(op.bias), op.eps, out))
                self.spec.allow_temporaries(row_floats=2 * op.width)
                return out
            case ops.GroupedLinear():
                x, out, groups = self._whole(op.x), self._rows(op, "float16"), op.stack.shape[0]
                self._emit(
                    do.Linear(x.by_head(groups), Stack((op.stack,)), None, out.by_head(groups))
                )
                return out
            case ops.HyperWeights():
                streams, out = self._whole(op.streams), self._rows(op)
                self._emit(do.HyperWeights(op, streams, list(map(Vector, op.weights)), out))
                return out
            case ops.WriteStreams() | ops.ReadStreams():
                inputs, out = list(map(self._whole, op.inputs)), self._rows(op)
                self._emit(do.MixStreams(op, inputs, out))
                return out
            case ops.Convolve():
                x, out = self._whole(op.x), self._rows(op)
                weights = Vector(op.weight), _vector(op.bias)
                self._emit(do.Convolve(Shared.STEP, op, x, *weights, StateSlots(op), out))
                return out
            case _ if isinstance(op, _IN_TORCH):
                inputs, out = list(map(self._whole, op.inputs)), self._rows(op)
                self._emit(do.Evaluate(op, inputs, list(map(Vector, op.weights)), out))
                self.spec.allow_temporaries(row_floats=3 * sum(x.width for x in inputs))
                return out
            case ops.DeltaNet():
                return self._delta_net(op)
            case ops.StateSpace():
                return self._state_space(op)
            case ops.Temperature():
                return self._temperature(op.slopes, op.bases, op.period)
            case ops.Experts():
                return self._experts(op)
        raise ValueError(f"only attention or experts can read a {type(op).__name__}")

    def _emit(self, instruction: Instruction) -> None:
        used = {leaf.buffer for leaf in instruction.leaves() if isinstance(leaf, Rows)}
        if self._unfinished and self._unfinished.out.buffer in used:
            self._finish_experts()
        self.spec.body.append(instruction)

    def _rows(self, op: ops.Op, element: Element = "float32", width: int = 0) -> Rows:
        width = width or op.width
        return Rows(Buffer(width, element, op in self._graph.on_outputs), 0, width)

    def _is_whole(self, op: ops.Op) -> bool:
        return [factor for _, factor in self.terms(op)] == [1]

    def _whole(self, op: ops.Op) -> Rows:
        if not self._is_whole(op):
            self._terms[op] = [(self._combine(op, self._rows(op)), 1.0)]
        return self.terms(op)[0][0]

    def _combine(
        self, op: ops.Op, out: Rows, norm: ops.RmsNorm | None = None, picks: Shared | None = None
    ) -> Rows:
        terms, factors = zip(*self.terms(op), strict=True)
        keeps_sum = norm and not self._graph.has_one_user(op) and not self._is_whole(op)
        total = self._rows(op) if keeps_sum else None
        weight, eps = (Vector(norm.weight), norm.eps) if norm else (None, 0.0)
        combine = do.Combine(list(terms), factors, picks, total, weight, eps, out)
        if not self._finish_experts_in(combine):
            self._emit(combine)
        if total:
            self._terms[op] = [(total, 1.0)]
        return out

    def _stacked_with(self, op: ops.Linear) -> tuple[list[ops.Linear], Stack]:
        alike = [
            other
            for other in self._graph.users[op.x]
            if isinstance(other, ops.Linear) and other not in self._apart
            if (other is op or not (op.bias or other.bias)) and other.weight.type == op.weight.type
        ]
        return alike, Stack(tuple(other.weight for other in alike))

    def _linear(self, op: ops.Linear) -> Rows:
        x, (alike, stack) = self._whole(op.x), self._stacked_with(op)
        out = self._rows(op, width=stack.rows)
        self._emit(do.Linear(x.by_head(), stack, _vector(op.bias), out.by_head()))
        for other, start in zip(alike, stack.first_rows, strict=True):
            self._terms[other] = [(out.columns(start, other.width), 1.0)]
        return self._terms[op][0][0]

    def _gated(self, gate: ops.Linear, up: ops.Linear, out: Rows) -> Rows:
        x, gates, ups = self._whole(gate.x).by_head(), Stack((gate.weight,)), Stack((up.weight,))
        if gate.bias or up.bias:
            self._emit(do.Linear(x, gates, _vector(gate.bias), out.by_head()))
            self._emit(do.Linear(x, ups, _vector(up.bias), out.by_head(), Store.GATE))
        else:
            self._emit(do.Linear(x, ups, None, out.by_head(), gate=gates))
        return out

    def _adapter_linear(self, op: ops.AdapterLinear) -> Rows:
        x = self._whole(op.x).by_head()
        out, store = (self._whole(op.base), Store.ADD) if op.base else (self._rows(op), Store.SET)
        self._emit(do.AdapterLinear(x, Stack((op.stack,)), out.by_head(), store, self._picks(op)))
        return out

    def _picks(self, op: ops.AdapterLinear) -> Rows:
        self.spec.adapter_count = op.stack.shape[0]
        return self.spec.picks.setdefault(op in self._graph.on_outputs, self._rows(op, "int32", 1))

    def _element(self, op: ops.Op) -> Element:
        products = (ops.Linear, ops.AdapterLinear)
        for_products = all(isinstance(user, products) for user in self._graph.users[op])
        return "float16" if for_products else "float32"

    def _elementwise(self, op: ops.Op) -> Rows:
        out, start = self._rows(op, self._element(op)), 0
        if isinstance(op, ops.Concat):
            for part in op.parts:
                place = out.columns(start, part.width)
                self._emit(do.Elementwise(self._whole(part), None, None, None, place))
                start += part.width
            return out
        x, function, by = as_product(self._graph, op)
        by_function, by = (by.function, by.x) if isinstance(by, ops.Activation) else (None, by)
        rows, factors = self._whole(x), self._whole(by) if by else None
        self._emit(do.Elementwise(rows, function, factors, by_function, out))
        self.spec.allow_temporaries(row_floats=2 * op.width)
        return out

    def _delta_net(self, op: ops.DeltaNet) -> Rows:
        inputs, weights = list(map(self._whole, op.inputs)), list(map(Vector, op.weights))
        out = self._rows(op, "float16")
        work = self._rows(op, width=op.convolution.rows + op.heads + op.decay.width + op.width)
        self._emit(do.DeltaNet(Shared.STEP, op, inputs, weights, StateSlots(op), work, out))
        return out

    def _state_space(self, op: ops.StateSpace) -> Rows:
        inputs, weights = list(map(self._whole, op.inputs)), list(map(Vector, op.weights))
        out = self._rows(op)
        self._emit(do.StateSpace(Shared.STEP, op, inputs, weights, StateSlots(op), out))
        return out

    def _temperatures(self, slopes: Weight, bases: Weight, period: int) -> Rows:
        out = Rows(Buffer(slopes.columns, "float32", on_outputs=False), 0, slopes.columns)
        self._emit(do.Temperature(Shared.STEP, Vector(slopes), Vector(bases), period, out))
        return out

    def _experts(self, op: ops.Experts) -> Rows:
        x, logits = self._whole(op.x), self._whole(op.route.logits)
        given = self._whole(op.route.picks) if op.route.picks else None
        self._finish_experts()  # there is one mailbox
        layer, top_k = len(self.spec.experts), op.route.top_k
        self.spec.experts.append(op)
        self.spec.experts_on_outputs.append(op in self._graph.on_outputs)
        choices = self._rows(op, "float32", 2 * top_k), self._rows(op, "int32", top_k)
        lists = self._rows(op, "int32", logits.width)
        hidden = self._rows(op, "float16", top_k * op.down.columns).by_head(top_k)
        products = self._rows(op, "float32", top_k * op.width).by_head(top_k)
        self._emit(do.Route(layer, Shared.STEP, logits, _vector(op.route.bias), *choices, given))
        if op.route.gains:
            self._emit(do.ScaleRoutes(choices[0], Vector(op.route.gains)))
        apart = None
        if op.glu != ops.SWIGLU or not op.gate or op.gate_bias or op.up_bias or op.down_bias:
            ups = self._rows(op, "float16", top_k * op.down.columns).by_head(top_k)
            apart = [ups, _vector(op.gate_bias), _vector(op.up_bias)]
        if op.down_bias:
            self.spec.allow_temporaries(row_floats=top_k * op.width)
        router = self._next_router(op.route)
        self._emit(do.StartExperts(layer, x, *choices, lists, hidden, products, apart, router))
        out = self._rows(op)
        self._unfinished = do.FinishExperts(layer, *choices, products, _vector(op.down_bias), out)
        return out

    def _next_router(self, route: ops.Route) -> list[object] | None:
        """If both routers read a norm of the residual stream."""
        later = self._next_route.get(route)
        match route.logits, later:
            case (
                ops.Linear(x=ops.RmsNorm(x=stream)),
                ops.Route(logits=ops.Linear(x=ops.RmsNorm() as norm) as logits, picks=None),
            ) if later and norm.weight.shape == (stream.width,) and self._is_whole(stream):
                alike, stack = self._stacked_with(logits)
                router = (stack, stack.first_rows[alike.index(logits)])
                biases = (_vector(logits.bias), _vector(later.bias))
                return [self._whole(stream), Vector(norm.weight), norm.eps, *router, *biases]
        return None

    def _finish_experts_in(self, op: do.Combine) -> bool:
        """Lets one kernel gather the experts and make the next norm, if it can."""
        finish, width = self._unfinished, op.out.width
        if not (finish and op.norm and op.terms.count(finish.out) == 1 < len(op.terms)):
            return False
        terms, factors = list(op.terms), list(op.factors)
        factor = factors.pop(at := terms.index(finish.out))
        del terms[at]
        is_plain = not op.picks and width <= _MAX_FUSED_WIDTH and op.norm.shape == (width,)
        if not is_plain or any(term.buffer is finish.out.buffer for term in terms):
            return False
        then = [terms, tuple(factors), factor, op.total, op.norm, op.eps, op.out]
        self._unfinished = replace(finish, then=then)
        self._finish_experts()
        return True

    def _finish_experts(self) -> None:
        if self._unfinished:
            self.spec.body.append(self._unfinished)
        self._unfinished = None

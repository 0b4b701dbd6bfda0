"""Turns a graph into a spec with few instructions, since each costs a kernel launch.

Sums stay lists of terms until a norm needs them. Linear layers of one input and type become one
product. Head norms, RoPE and the cache write are one instruction. Experts are started where the
graph has them and finished at the first use of their result, so what lies between overlaps them.
"""

from collections import defaultdict
from typing import Any

from runtime.backends.gpu.spec import (
    DELTA_ROWS,
    FEW_ROWS,
    Buffer,
    CachePages,
    Element,
    GpuProgramSpec,
    HeadPart,
    Instruction,
    Rows,
    Shared,
    Stack,
    StateSlots,
    Store,
    Vector,
)
from runtime.graph import Graph, Weight, ops

_Terms = list[tuple[Rows, float]]


def lower(graph: Graph) -> GpuProgramSpec:
    lowering = _Lowering(graph)
    # Taking the sums in order keeps the recursion to the depth of one block.
    for op in graph.ops:
        if isinstance(op, ops.Add):
            lowering.terms(op)
    lowering.logits(graph.logits)
    return lowering.spec


def _vector(source: Weight | ops.Rope | None) -> Vector | None:
    return Vector(source) if source else None


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.spec = GpuProgramSpec(embedding_width=graph.entry.width)
        self._terms: dict[ops.Op, _Terms] = {}
        self._unfinished: tuple[Rows, Instruction] | None = None
        self._users: dict[ops.Op, list[ops.Op]] = defaultdict(list)
        self._on_outputs: set[ops.Op] = set()
        for op in graph.ops:
            for source in op.inputs:
                self._users[source].append(op)
            if isinstance(op, ops.OutputRows) or self._on_outputs.intersection(op.inputs):
                self._on_outputs.add(op)

    def logits(self, op: ops.Op) -> None:
        if isinstance(op, ops.Scale):
            self.spec.logit_scale *= op.factor
            return self.logits(op.x)
        if isinstance(op, ops.StageOutput):
            self.spec.head = Instruction("hand_over", [self._whole(op.x)])
            self.spec.hands_over = True
            return self._finish_experts()
        if not isinstance(op, ops.Linear) or op not in self._on_outputs:
            raise ValueError("a graph must end in a linear layer on the output rows")
        arguments = [self._whole(op.x).by_head(), Stack((op.weight,)), _vector(op.bias)]
        if op.update:
            arguments += [self._reduce(op.x, op.update), Stack((op.update.up,)), self._picks(True)]
        self._finish_experts()
        self.spec.head = Instruction("linear", arguments)

    def terms(self, op: ops.Op) -> _Terms:
        if op not in self._terms:
            self._terms[op] = self._lower(op)
        return self._terms[op]

    def _lower(self, op: ops.Op) -> _Terms:
        match op:
            case ops.Add():
                # Lowering a branch may collapse the residual's terms, so read them afterwards.
                self.terms(op.left)
                right = self.terms(op.right)
                return self.terms(op.left) + right
            case ops.Scale():
                return [(rows, factor * op.factor) for rows, factor in self.terms(op.x)]
            case ops.OutputRows():
                rows = self._combine(op.x, self._rows(op), picks=Shared.STEP)
            case ops.Embed():
                rows = self._embed(op)
            case ops.StageInput():
                self.spec.stage_input = rows = self._rows(op)
            case ops.RmsNorm():
                rows = self._combine(op.x, self._rows(op, "float16"), norm=op)
            case ops.Linear():
                rows = self._linear(op)
            case ops.GatedActivation() if op.updates:
                rows = self._gated_apart(op)
            case ops.GatedActivation():
                x, rows = self._whole(op.x).by_head(), self._rows(op, "float16")
                self._product(x, op.gate, rows.by_head(), op.gate_bias)
                self._product(x, op.up, rows.by_head(), op.up_bias, Store.GATE)
            case ops.Attention():
                rows = self._grouped_attention(op)
            case ops.LatentAttention():
                rows = self._latent_attention(op)
            case ops.DeltaNet():
                rows = self._delta_net(op)
            case ops.SigmoidGate():
                rows = self._sigmoid_gate(self._whole(op.x), op.logit, self._rows(op))
            case ops.Experts():
                rows = self._experts(op)
            case _:
                raise ValueError(f"only experts can read a {type(op).__name__}")
        return [(rows, 1.0)]

    def _emit(self, name: str, *arguments: Any) -> None:
        instruction = Instruction(name, list(arguments))
        used = {leaf.buffer for leaf in instruction.leaves() if isinstance(leaf, Rows)}
        if self._unfinished and self._unfinished[0].buffer in used:
            self._finish_experts()
        self.spec.body.append(instruction)

    def _rows(self, op: ops.Op, element: Element = "float32", width: int = 0) -> Rows:
        width = width or op.width
        return Rows(Buffer(width, element, op in self._on_outputs), 0, width)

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
        keeps_sum = norm and len(self._users[op]) > 1 and not self._is_whole(op)
        total = self._rows(op) if keeps_sum else None
        weight, eps = (Vector(norm.weight), norm.eps) if norm else (None, 0.0)
        self._emit("combine", list(terms), factors, picks, total, weight, eps, out)
        if total:
            self._terms[op] = [(total, 1.0)]
        return out

    def _product(
        self,
        x: Rows,
        weight: Weight,
        out: Rows,
        bias: Weight | None = None,
        store: Store = Store.SET,
    ) -> None:
        self._emit("linear", x, Stack((weight,)), _vector(bias), out, store)

    def _linear(self, op: ops.Linear) -> Rows:
        alike = [
            other
            for other in self._users[op.x]
            if isinstance(other, ops.Linear)
            and (other is op or not (op.bias or other.bias))
            and other.weight.type == op.weight.type
        ]
        x, stack = self._whole(op.x), Stack(tuple(other.weight for other in alike))
        out = self._rows(op, width=stack.rows)
        self._emit("linear", x.by_head(), stack, _vector(op.bias), out.by_head())
        for other, start in zip(alike, stack.first_rows, strict=True):
            self._terms[other] = [(part := out.columns(start, other.width), 1.0)]
            self._adapt(op.x, other.update, part)
        return self._terms[op][0][0]

    def _embed(self, op: ops.Embed) -> Rows:
        self._emit("embed", Stack((op.table,)), Shared.STEP, out := self._rows(op))
        if op.update:
            reduced = self._rows(op, width=op.update.down.columns)
            self._emit("embed", Stack((op.update.down,)), Shared.STEP, reduced)
            self._by_adapter(reduced.by_head(), op.update.up, out, Store.ADD)
        self._emit("replace_embedded", out)
        return out

    def _gated_apart(self, op: ops.GatedActivation) -> Rows:
        x, gate, up = self._whole(op.x).by_head(), self._rows(op), self._rows(op)
        self._product(x, op.gate, gate.by_head(), op.gate_bias)
        self._adapt(op.x, op.gate_update, gate)
        self._product(x, op.up, up.by_head(), op.up_bias)
        self._adapt(op.x, op.up_update, up)
        self._emit("silu_multiply", gate, up, out := self._rows(op, "float16"))
        return out

    def _adapt(self, x: ops.Op, update: ops.LowRank | None, out: Rows) -> None:
        if update:
            self._by_adapter(self._reduce(x, update), update.up, out, Store.ADD)

    def _reduce(self, x: ops.Op, update: ops.LowRank) -> Rows:
        reduced = self._rows(x, width=update.up.columns)
        self._by_adapter(self._whole(x).by_head(), update.down, reduced, Store.SET)
        return reduced.by_head()

    def _by_adapter(self, x: Rows, stack: Weight, out: Rows, store: Store) -> None:
        self.spec.adapter_count = stack.shape[0]
        picks = self._picks(out.buffer.on_outputs)
        self._emit("picked", x, Stack((stack,)), out.by_head(), store, picks)

    def _picks(self, on_outputs: bool) -> Rows:
        return self.spec.picks.setdefault(on_outputs, Rows(Buffer(1, "int32", on_outputs), 0, 1))

    def _part(self, op: ops.Op, heads: int, turned: bool) -> HeadPart:
        if isinstance(op, ops.RmsNorm) and op.weight.columns * heads == op.width:
            return HeadPart(self._whole(op.x).by_head(heads), Vector(op.weight), op.eps, turned)
        return HeadPart(self._whole(op).by_head(heads), None, 0.0, turned)

    def _place_heads(
        self, op: ops.Attention | ops.LatentAttention, *parts: HeadPart
    ) -> tuple[Rows, CachePages]:
        """Gives the turned queries, and the cache that takes the other two parts."""
        query, first, second = (part.source for part in parts)
        turned = self._rows(op, "float16", op.heads * query.width).by_head(op.heads)
        cache = CachePages(first.heads, (first.width, second.width))
        self._emit("place_heads", Shared.STEP, *parts, op.rope, _vector(op.rope), turned, cache)
        return turned, cache

    def _grouped_attention(self, op: ops.Attention) -> Rows:
        query, cache = self._place_heads(
            op,
            self._part(op.query, op.heads, op.rope is not None),
            self._part(op.key, op.kv_heads, op.rope is not None),
            self._part(op.value, op.kv_heads, False),
        )
        out = self._rows(op, "float16")
        heads = out.by_head(op.heads)
        extras = (op.window, _vector(op.sinks))
        self._emit(
            "attend", Shared.STEP, query, None, cache, op.scale, Shared.SCRATCH, heads, *extras
        )
        return self._sigmoid_gate(out, op.gate, out) if op.gate else out

    def _sigmoid_gate(self, x: Rows, logits: ops.Op, out: Rows) -> Rows:
        self._emit("sigmoid_gate", x, self._whole(logits), out)
        self._allow_temporaries(row_floats=2 * x.width)
        return out

    def _delta_net(self, op: ops.DeltaNet) -> Rows:
        inputs, weights = list(map(self._whole, op.inputs)), list(map(Vector, op.weights))
        out = self._rows(op, "float16")
        self._emit("delta_net", Shared.STEP, op, inputs, weights, StateSlots(op), out)
        # Pieces of a prefill make some two dozen copies of their heads, and decode two of a state.
        head = op.key_width + op.value_width
        prefill, decode = 24 * DELTA_ROWS * head, 2 * FEW_ROWS * op.key_width * op.value_width
        self._allow_temporaries(floats=op.heads * (prefill + decode))
        return out

    def _allow_temporaries(self, floats: int = 0, row_floats: int = 0) -> None:
        spec = self.spec
        spec.temporary_bytes = max(spec.temporary_bytes, 4 * floats)
        spec.temporary_row_bytes = max(spec.temporary_row_bytes, 4 * row_floats)

    def _latent_attention(self, op: ops.LatentAttention) -> Rows:
        query = self._whole(op.query).by_head(op.heads)
        rotated, cache = self._place_heads(
            op,
            HeadPart(query.columns(op.plain_width, op.rope.width), None, 0.0, True),
            self._part(op.latent, 1, False),
            self._part(op.rotary_key, 1, True),
        )
        absorbed, mixed = (
            self._rows(op, "float16", op.heads * op.latent.width).by_head(op.heads)
            for _ in range(2)
        )
        out = self._rows(op, "float16")
        self._product(query.columns(0, op.plain_width), op.query_to_latent, absorbed)
        self._emit("attend", Shared.STEP, absorbed, rotated, cache, op.scale, Shared.SCRATCH, mixed)
        self._product(mixed, op.latent_to_value, out.by_head(op.heads))
        return out

    def _experts(self, op: ops.Experts) -> Rows:
        x, logits = self._whole(op.x), self._whole(op.route.logits)
        self._finish_experts()  # there is one mailbox
        layer, used = len(self.spec.experts), op.route.top_k
        self.spec.experts.append(op)
        self.spec.experts_on_outputs.append(op in self._on_outputs)
        choices = [self._rows(op, "float32", 2 * used), self._rows(op, "int32", used)]
        lists = self._rows(op, "int32", logits.width)
        hidden = self._rows(op, "float16", used * op.down.columns).by_head(used)
        products = self._rows(op, "float32", used * op.width).by_head(used)
        self._emit("route", layer, Shared.STEP, logits, _vector(op.route.bias), *choices)
        apart = None
        if op.clamp or op.gate_bias or op.up_bias or op.down_bias:
            ups = self._rows(op, "float16", used * op.down.columns).by_head(used)
            apart = [ups, _vector(op.gate_bias), _vector(op.up_bias)]
            self._allow_temporaries(row_floats=used * max(op.width, op.down.columns))
        self._emit("start_experts", layer, x, *choices, lists, hidden, products, apart)
        out = self._rows(op)
        arguments = [layer, *choices, products, _vector(op.down_bias), out]
        self._unfinished = out, Instruction("finish_experts", arguments)
        return out

    def _finish_experts(self) -> None:
        if self._unfinished:
            self.spec.body.append(self._unfinished[1])
        self._unfinished = None

"""Turns a graph into a spec: fuses its ops and cuts them into shards.

Attention, delta nets, MLPs, experts and the output head are sharded; each shard ends in a partial
sum. Sums and scales stay lists of terms until a norm needs them, which then adds, normalises and
encodes in one pass. Everything else, the residual stream included, is repeated on every team.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from runtime import _native
from runtime._native import RowSet
from runtime.backends.common.experts import expert_extras
from runtime.backends.common.formats import format_of
from runtime.backends.common.shards import Shards
from runtime.backends.common.slices import BLOCK, Slice
from runtime.backends.cpu.attention import AttentionLowering
from runtime.backends.cpu.delta_net import lower_delta_net
from runtime.backends.cpu.spec import Buffer, Call, CpuProgramSpec, ExpertShard, Vector
from runtime.backends.cpu.wiring import BY_BLOCK, BY_ROW, Summand, Wiring, floats
from runtime.graph import Graph, Weight, ops


@dataclass(frozen=True)
class _Term:
    by_team: list[Buffer]  # each team's own copy, or one shard's partial sum for all
    factor: float = 1.0
    gates: list[Buffer] | None = None  # each team's copy


def lower(
    graph: Graph, kernels: _native.Kernels, shards: Shards, deterministic: bool
) -> CpuProgramSpec:
    lowering = _Lowering(graph, Wiring(kernels, deterministic), shards)
    # Taking the sums in order keeps the recursion to the depth of one block.
    for op in graph.ops:
        if isinstance(op, ops.Add):
            lowering.terms(op)
    lowering.logits(graph.logits)
    return lowering.wiring.spec


class _Lowering:
    def __init__(self, graph: Graph, wiring: Wiring, shards: Shards) -> None:
        self.wiring = wiring
        self._shards = shards
        self._teams = range(shards.teams)
        self._attention = AttentionLowering(self.wiring, shards, self._columns)
        self._users = Counter(source for op in graph.ops for source in op.inputs)
        self._terms: dict[ops.Op, list[_Term]] = {}
        self._row_sets: dict[ops.Op, RowSet] = {}
        for op in graph.ops:
            picked = any(self._row_sets[source] is RowSet.OUTPUTS for source in op.inputs)
            picked |= isinstance(op, ops.OutputRows)
            self._row_sets[op] = RowSet.OUTPUTS if picked else RowSet.TOKENS

    def logits(self, op: ops.Op, scale: float = 1.0) -> None:
        if isinstance(op, ops.Scale):
            return self.logits(op.x, scale * op.factor)
        ports = self.wiring.spec.ports
        if isinstance(op, ops.StageOutput):
            ports.results = [
                self.wiring.combine(self._summands(op.x, 0), floats(self._buffer(op, 0)))
            ]
            return
        if not isinstance(op, ops.Linear):
            raise ValueError("a graph must end in a linear layer")
        if op.update:
            ports.results = [self._linear(op, *shard) for shard in self._shards.columns(op.width)]
            ports.result_scale = scale
            return
        for team, rows in self._shards.columns(op.width):
            weight = Slice.of(op.weight, team, rows=rows)
            x = self.wiring.encoded(self._whole(op.x, team), weight)
            call = Call(_native.Linear, x, weight, Vector(op.bias, rows), rows.start, scale)
            self.wiring.spec.add("output head", team, call)

    def terms(self, op: ops.Op) -> list[_Term]:
        if op not in self._terms:
            self._terms[op] = self._lower(op)
        return self._terms[op]

    def _lower(self, op: ops.Op) -> list[_Term]:
        match op:
            case ops.Add():
                # Lowering a branch may collapse the residual's terms, so read them afterwards.
                self.terms(op.left)
                right = self.terms(op.right)
                return self.terms(op.left) + right
            case ops.Scale():
                return [replace(t, factor=t.factor * op.factor) for t in self.terms(op.x)]
            case ops.SigmoidGate():
                gates = [self._whole(op.logit, team) for team in self._teams]
                if any(term.gates for term in self.terms(op.x)):
                    self._whole(op.x, 0)  # a term has room for one gate
                return [replace(term, gates=gates) for term in self.terms(op.x)]
            case ops.OutputRows():
                return self.terms(op.x)
            case ops.Linear(
                x=ops.Attention() | ops.LatentAttention() | ops.DeltaNet() | ops.GatedActivation()
            ):
                return [_Term([part] * len(self._teams)) for part in self._project_shards(op)]
            case ops.Experts():
                return [_Term([part] * len(self._teams)) for part in self._experts(op)]
            case ops.RmsNorm():
                return [_Term(self._norm(op))]
            case ops.Linear():
                return [_Term([self._linear(op, team, range(op.width)) for team in self._teams])]
            case ops.Embed() | ops.StageInput():
                return [_Term([self._embed(op, team) for team in self._teams])]
            case ops.Route():
                return [_Term([self._route(op, team) for team in self._teams])]
        raise ValueError(f"{type(op).__name__} must be followed by a linear layer")

    def _buffer(self, op: ops.Op, team: int, width: int = 0) -> Buffer:
        return Buffer(team, width or op.width, self._row_sets[op])

    def _is_whole(self, op: ops.Op) -> bool:
        first, *others = self.terms(op)
        at_home = all(buffer.team == team for team, buffer in enumerate(first.by_team))
        same_rows = first.by_team[0].row_set is self._row_sets[op]
        return not others and first.factor == 1 and not first.gates and at_home and same_rows

    def _summands(self, op: ops.Op, team: int) -> list[Summand]:
        return [
            Summand(term.by_team[team], term.factor, term.gates[team] if term.gates else None)
            for term in self.terms(op)
        ]

    def _whole(self, op: ops.Op, team: int) -> Buffer:
        if not self._is_whole(op):
            sums = [
                self.wiring.combine(self._summands(op, t), self._buffer(op, t)) for t in self._teams
            ]
            self._terms[op] = [_Term(sums)]
        return self.terms(op)[0].by_team[team]

    def _columns(self, op: ops.Op, team: int, columns: range) -> tuple[Buffer, int]:
        """A buffer that holds these columns, and where they start in it."""
        if len(columns) < op.width and self._users[op] == 1:
            if isinstance(op, ops.Linear):
                return self._linear(op, team, columns), 0
            if isinstance(op, ops.RmsNorm) and len(columns) % op.weight.columns == 0:
                x, start = self._columns(op.x, team, columns)
                output = self._buffer(op, team, x.width)
                return self.wiring.combine([Summand(x)], output, norm=op), start
        return self._whole(op, team), columns.start

    def _norm(self, op: ops.RmsNorm) -> list[Buffer]:
        keeps_sum = self._users[op.x] > 1 and not self._is_whole(op.x)
        sums = [self._buffer(op.x, team) for team in self._teams]
        outputs = [
            self.wiring.combine(
                self._summands(op.x, team),
                self._buffer(op, team),
                op,
                sums[team] if keeps_sum else None,
            )
            for team in self._teams
        ]
        if keeps_sum:
            self._terms[op.x] = [_Term(sums)]
        return outputs

    def _embed(self, op: ops.Embed | ops.StageInput, team: int) -> Buffer:
        spec = self.wiring.spec
        if isinstance(op, ops.StageInput):
            output = spec.given(floats(self._buffer(op, team)))
            spec.ports.needs_embeddings = True
        else:
            output = self._look_up(op.table, team)
            if op.update:
                spec.ports.lookups.append(reduced := self._look_up(op.update.down, team))
                self.wiring.add_update(reduced, Slice.of(op.update.up, team), output)
        spec.ports.embeddings.append(output)
        return output

    def _look_up(self, table: Weight, team: int) -> Buffer:
        # Cut as the output head is, so that a tied table is stored once.
        shares = self._shards.columns(table.rows)
        slices = [Slice.of(table, owner, rows=rows) for owner, rows in shares]
        output = floats(Buffer(team, table.columns))
        self.wiring.spec.add("embed", team, Call(_native.Embed, slices, output), output)
        return output

    def _linear(self, op: ops.Linear, team: int, rows: range) -> Buffer:
        x, weight = self._whole(op.x, team), Slice.of(op.weight, team, rows=rows)
        return self.wiring.linear("linear", x, weight, Vector(op.bias, rows), op.update)

    def _project_shards(self, op: ops.Linear) -> Iterator[Buffer]:
        unit = min(BLOCK, format_of(op.weight).source_columns)
        if isinstance(op.x, ops.GatedActivation):
            label, shares = "mlp down", self._gated(op.x)
        elif isinstance(op.x, ops.DeltaNet):
            label = "delta net output"
            shares = lower_delta_net(op.x, unit, self.wiring.spec, self._shards, self._columns)
        else:
            label, shares = "attention output", self._attention.lower(op.x, unit)
        for x, columns in shares:
            bias = Vector(op.bias if columns.start == 0 else None)
            weight = Slice.of(op.weight, x.team, columns=columns)
            yield self.wiring.linear(label, x, weight, bias, op.update)

    def _gated(self, op: ops.GatedActivation) -> Iterator[tuple[Buffer, range]]:
        for team, rows in self._shards.columns(op.width):
            if op.updates:
                yield self._gated_apart(op, team, rows), rows
                continue
            gate, up = (Slice.of(weight, team, rows=rows) for weight in (op.gate, op.up))
            x = self.wiring.encoded(self._whole(op.x, team), gate, up)
            output = replace(self._buffer(op, team, len(rows)), can_encode=BY_BLOCK)
            gate_bias, up_bias = Vector(op.gate_bias, rows), Vector(op.up_bias, rows)
            call = Call(_native.GatedActivation, x, gate, gate_bias, up, up_bias, output)
            self.wiring.spec.add("mlp gate and up", team, call, output)
            yield output, rows

    def _gated_apart(self, op: ops.GatedActivation, team: int, rows: range) -> Buffer:
        gate = self._linear(ops.Linear(op.x, op.gate, op.gate_bias, op.gate_update), team, rows)
        up = self._linear(ops.Linear(op.x, op.up, op.up_bias, op.up_update), team, rows)
        output = replace(self._buffer(op.x, team, len(rows)), can_encode=BY_ROW)
        self.wiring.spec.add("adapter", team, Call(_native.SiluMultiply, gate, up, output), output)
        return output

    def _route(self, op: ops.Route, team: int) -> Buffer:
        scoring = (op.top_k, op.scoring == "sigmoid", op.normalize, op.scale, Vector(op.bias))
        rule = Call(_native.RoutingRule, *scoring, op.groups, op.groups_used, op.group_rank)
        output = floats(self._buffer(op, team, 2 * op.top_k))
        call = Call(_native.Route, floats(self._whole(op.logits, team)), rule, output)
        self.wiring.spec.add("route", team, call, output)
        return output

    def _experts(self, op: ops.Experts) -> Iterator[Buffer]:
        for team, inner in self._shards.columns(op.down.columns):
            gate, up = (Slice.of(weight, team, rows=inner) for weight in (op.gate, op.up))
            down = Slice.of(op.down, team, columns=inner)
            x = self.wiring.encoded(self._whole(op.x, team), gate, up)
            hidden = Buffer(team, len(inner), rows_per_token=op.route.top_k, can_encode=BY_ROW)
            self.wiring.encoded(hidden, down)
            output = floats(self._buffer(op, team))
            routes = self._whole(op.route, team)
            extras = Call(expert_extras, op, inner)
            call = Call(_native.Experts, x, routes, gate, up, down, hidden, output, extras)
            phase = self.wiring.spec.add("experts", team, call, hidden, output)
            self.wiring.spec.experts.append(ExpertShard(phase, routes, (gate, up, down)))
            yield output

"""Tensor parallelism: rewrites a graph as one whose every op runs on one team.

A value of the original is held in one of three ways:

- replicated: each team that needs it computes all of it, as with the residual stream;
- split: each shard has some columns, as with heads, an MLP's inner width and the logits;
- partial: each shard has one term of a sum, as after a product over split columns.

A team reads another's rows only in a `Reduce` of partial values or a `Concat` of split ones.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeVar

from runtime.graph import ops
from runtime.graph.graph import Graph
from runtime.graph.passes.shards import Shards, scaled, unscaled
from runtime.graph.patterns import ends_block, shared_expert
from runtime.graph.weight import BLOCK, Weight, block_size
from runtime.graph.weight_parts import part_of, rows_of

_O = TypeVar("_O", bound=ops.Op)
_Shares = list[tuple[int, range]]  # each shard's team and columns
_MAX_REPEATED = 0.045  # of the weights that a token reads
_HeadOp = ops.Attend | ops.AttendLatent | ops.DeltaNet | ops.StateSpace


class CacheShare(NamedTuple):
    """Equal for the copies that several teams keep of the same rows."""

    whole: ops.Cache
    heads: range


@dataclass(frozen=True)
class ShardedGraph:
    graph: Graph
    shards: Shards
    teams: dict[ops.Op, int]
    caches: dict[ops.Cache, CacheShare]
    twins: dict[ops.Select, list[ops.Select]]  # all the teams' copies, which can share the work
    originals: dict[ops.Op, ops.Op]  # of replicated values, which are the same on every team


def shard(graph: Graph, shards: Shards) -> ShardedGraph:
    sharder = _Sharder(graph, shards)
    sharded = graph.with_outputs(sharder.outputs())
    twins = {copy: copies for copies in sharder.choices.values() for copy in copies}
    return ShardedGraph(sharded, shards, sharder.teams, sharder.caches, twins, sharder.originals)


def plan_shards(graph: Graph, count: int, teams: int) -> Shards:
    """Dividing a replicated product costs a meeting, so as few neighbours do as will keep the
    copies to a small share of what a token reads."""
    if teams == 1:
        return Shards(count, teams)
    trial = _Sharder(graph, Shards(2, 1))
    trial.outputs()
    copy, allowed = sum(w.nbytes for w in trial.repeated), _MAX_REPEATED * graph.bytes_read(1)
    runs = (n for n in range(1, teams + 1) if teams % n == 0)
    return Shards(count, teams, next(n for n in runs if (teams // n - 1) * copy <= allowed))


def experts_part(op: ops.Experts, inner: range) -> ops.Experts:
    """Some columns of every expert's inner width. The first part adds the last bias."""
    return replace(
        op,
        gate=_part(op.gate, 1, inner),
        up=part_of(op.up, 1, inner),
        down=part_of(op.down, 2, inner),
        gate_bias=_part(op.gate_bias, 1, inner),
        up_bias=_part(op.up_bias, 1, inner),
        down_bias=None if inner.start else op.down_bias,
    )


def _part(weight: Weight | None, axis: int, cut: range) -> Weight | None:
    return weight and part_of(weight, axis, cut)


class _Sharder:
    def __init__(self, graph: Graph, shards: Shards) -> None:
        self.teams: dict[ops.Op, int] = {}
        self.caches: dict[ops.Cache, CacheShare] = {}
        self.choices: dict[tuple[ops.Select, range], list[ops.Select]] = {}
        self.originals: dict[ops.Op, ops.Op] = {}
        self.repeated: set[Weight] = set()
        self._graph, self._shards = graph, shards
        # Asking twice for a value gives the same op.
        self.replica = cache(self._replica)
        self._rows = cache(self._rows_of)
        self._split = cache(self._columns)
        self._partial = cache(self._terms)
        self._cache = cache(self._cached_heads)
        self._choice = cache(self._chosen_for)
        self._shares = cache(self._shares_of)

    def outputs(self) -> dict[str, ops.Op]:
        for op in self._graph.ops:
            for team in range(self._shards.teams) if ends_block(op) else ():
                self.replica(op, team)
        return {name: self.output(op) for name, op in self._graph.outputs.items()}

    def output(self, op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Scale | ops.SoftCap):
            return self._on(0, replace(op, x=self.output(op.x)))
        if not isinstance(op, ops.Linear | ops.AdapterLinear) or self._partial(op):
            return self.replica(op, 0)
        return self._gather(op, 0, list(self._shards.columns(op.width)))

    def _on(self, team: int, op: _O) -> _O:
        self.teams[op] = team
        return op

    def _replica(self, op: ops.Op, team: int) -> ops.Op:
        copy = self._whole(op, team)
        self.originals[copy] = op
        return copy

    def _whole(self, op: ops.Op, team: int) -> ops.Op:
        if terms := self._partial(op):
            return self._on(team, ops.Reduce(terms))
        if isinstance(op, _HeadOp) or (
            isinstance(op, ops.Rotate | ops.GroupedLinear) and self._shares(op)
        ):
            return self._gather(op, team, self._shares(op))
        if isinstance(op, ops.Cache):
            return self._cache(op, team, range(op.heads))
        if isinstance(op, ops.Linear):
            self.repeated.add(op.weight)
            if len(shares := self._shards.among_neighbours(team, op.width)) > 1:
                return self._on(team, ops.Concat(tuple(self._rows(op, *s) for s in shares)))
        return self._on(team, op.with_inputs(lambda x: self.replica(x, team)))

    def _rows_of(self, op: ops.Linear, team: int, cut: range) -> ops.Op:
        weight, bias = part_of(op.weight, 0, cut), _part(op.bias, 0, cut)
        return self._on(team, ops.Linear(self.replica(op.x, team), weight, bias))

    def _gather(self, op: ops.Op, team: int, shares: _Shares) -> ops.Op:
        in_order = sorted(shares, key=lambda share: share[1].start)
        parts = tuple(self._split(op, *share) for share in in_order)
        at_home = len(parts) == 1 and self.teams[parts[0]] == team
        return parts[0] if at_home else self._on(team, ops.Concat(parts))

    def _terms(self, op: ops.Op) -> tuple[ops.Op, ...]:
        """Each shard's term, or none if the op is not a sum over shards. The first adds a bias."""
        terms: list[ops.Op] = []
        match op:
            case ops.Linear():
                for team, cut in self._shares(op.x):
                    x, bias = self._split(op.x, team, cut), None if cut.start else op.bias
                    terms.append(self._on(team, ops.Linear(x, part_of(op.weight, 1, cut), bias)))
                is_adapted = any(isinstance(x, ops.AdapterLinear) for x in self._graph.users[op])
                if isinstance(op.x, ops.DeltaNet) and not is_adapted:
                    return self._by_shard(op.x, terms)
            case ops.Add() if shared := shared_expert(self._graph, op):
                return self._with_shared(*shared)
            case ops.AdapterLinear(base=None):
                for team, cut in self._shares(op.x):
                    x, stack = self._split(op.x, team, cut), part_of(op.stack, 2, cut)
                    terms.append(self._on(team, ops.AdapterLinear(x, stack)))
            case ops.AdapterLinear(base=ops.Op() as base):
                for x, term in zip(self._partial(op.x), self._partial(base), strict=True):
                    terms.append(self._on(self.teams[x], ops.AdapterLinear(x, op.stack, term)))
            case ops.Experts():
                terms += (self._experts(op, *cut) for cut in self._shards.columns(op.down.columns))
        return tuple(terms)

    # What a shard adds before the merge does not depend on its team, and so neither does rounding.
    def _by_shard(self, net: ops.DeltaNet, terms: list[ops.Op]) -> tuple[ops.Op, ...]:
        runs = len(net.heads_that_read(range(1)))
        if runs == 1 or len(terms) % runs:
            return tuple(terms)
        groups = (tuple(terms[first : first + runs]) for first in range(0, len(terms), runs))
        return tuple(self._on(self.teams[group[0]], ops.Add(group)) for group in groups)

    def _with_shared(
        self, experts: ops.Experts, down: ops.Linear, gate: ops.Op | None
    ) -> tuple[ops.Op, ...]:
        routed, shared = self._partial(experts), self._partial(down)
        cuts = (self._shards.holders(width) for width in (experts.down.columns, down.x.width))
        if len(routed) != len(shared) or next(cuts) != next(cuts):
            return ()
        terms = []
        for ours, theirs in zip(routed, shared, strict=True):
            team = self.teams[ours]
            gated = self._on(team, theirs * self.replica(gate, team)) if gate else theirs
            terms.append(self._on(team, ours + gated))
        return tuple(terms)

    def _experts(self, op: ops.Experts, team: int, inner: range) -> ops.Op:
        return self._on(team, experts_part(op, inner).with_inputs(lambda x: self.replica(x, team)))

    def _shares_of(self, op: ops.Op) -> _Shares:
        """How an op is split for the products that read it; nothing if it is replicated."""
        match op:
            case ops.Attend() | ops.AttendLatent():
                cuts = self._shards.heads(op.heads, op.cache.heads, op.value_width, self._unit(op))
                return [(team, scaled(heads, op.value_width)) for team, heads in cuts]
            case ops.DeltaNet():
                shards = Shards(1, 1) if op.value_width % self._unit(op) else self._shards
                return [
                    (team, scaled(heads, op.value_width))
                    for team, keys in shards.columns(op.key_heads, unit=1)
                    for heads in op.heads_that_read(keys)
                ]
            case ops.StateSpace():
                group = op.width // op.groups
                shards = Shards(1, 1) if group % self._unit(op) else self._shards
                return [(team, scaled(cut, group)) for team, cut in shards.columns(op.groups, 1)]
            case ops.RmsNorm(x=ops.StateSpace() as x) if op.weight.rows == x.groups:
                return self._shares(x)
            case ops.Multiply() | ops.Activation() | ops.Rotate():
                return self._shares(op.x)
            case ops.Gated():
                return self._shares(op.gate)
            case ops.GroupedLinear():
                inner, outer, shares = op.stack.columns, op.group_width, self._shares(op.x)
                if outer % self._unit(op) or any(cut.start % inner for _, cut in shares):
                    return []
                return [(team, scaled(unscaled(cut, inner), outer)) for team, cut in shares]
            case ops.Experts() | ops.RmsNorm(x=ops.Experts()):  # coming back from a latent width
                return list(self._shards.columns(op.width))
            case ops.Linear() | ops.AdapterLinear() if self._is_hidden(op):
                return list(self._shards.columns(op.width))
        return []

    def _is_hidden(self, op: ops.Op) -> bool:
        """Whether a product is an MLP's first, as opposed to one of a chain of products."""
        activated = all(
            isinstance(user, ops.Activation | ops.Gated) for user in self._graph.users[op]
        )
        return activated and not self._partial(op)

    def _unit(self, op: ops.Op) -> int:
        """The columns that no cut may divide, for the sake of the products that follow."""
        units = [1]
        for user in self._graph.users[op]:
            if isinstance(user, ops.Linear):
                units.append(min(BLOCK, block_size(user.weight.type)[0]))
            elif isinstance(user, ops.GroupedLinear):
                units.append(user.stack.columns)
            elif isinstance(user, ops.Multiply | ops.Activation | ops.Rotate) or (
                isinstance(op, ops.StateSpace) and isinstance(user, ops.RmsNorm)
            ):
                units.append(self._unit(user))
        return max(units)

    def _columns(self, op: ops.Op, team: int, cut: range) -> ops.Op:
        """Computes only these columns, if no one needs the others on this team."""
        is_share = (team, cut) in self._shares(op)
        if len(cut) == op.width and not is_share:
            return self.replica(op, team)
        narrow = None
        if isinstance(op, _HeadOp):
            narrow = self._heads(op, team, unscaled(cut, op.value_width)) if is_share else None
        elif is_share or isinstance(op, ops.Rotate) or self._is_private(op):
            narrow = self._narrowed(op, team, cut)
        return self._on(team, narrow or ops.Slice(self.replica(op, team), cut))

    def _is_private(self, op: ops.Op) -> bool:
        return self._graph.has_one_user(op) and not self._partial(op)

    def _narrowed(self, op: ops.Op, team: int, cut: range) -> ops.Op | None:
        def fits(unit: int) -> bool:
            return cut.start % unit == cut.stop % unit == 0

        def narrow(x: ops.Op) -> ops.Op:
            return self._split(x, team, cut)

        match op:
            case ops.Linear():
                return self._rows_of(op, team, cut)
            case ops.AdapterLinear(base=ops.Linear() as base):
                x, stack = self.replica(op.x, team), part_of(op.stack, 1, cut)
                return ops.AdapterLinear(x, stack, narrow(base))
            case ops.GroupedLinear() if fits(op.group_width):
                groups = unscaled(cut, op.group_width)
                x = self._split(op.x, team, scaled(groups, op.stack.columns))
                return ops.GroupedLinear(x, part_of(op.stack, 0, groups))
            case ops.Activation() | ops.Gated():
                return op.with_inputs(narrow)
            case ops.Multiply() if fits(run := op.width // op.by.width):
                return narrow(op.x) * self._split(op.by, team, unscaled(cut, run))
            case ops.RmsNorm() if fits(op.weight.rows * op.weight.columns):
                return op.with_inputs(narrow)
            case ops.RmsNorm(x=ops.StateSpace()) if fits(op.weight.columns):
                gains = part_of(op.weight, 0, unscaled(cut, op.weight.columns))
                return op.with_inputs(narrow, weight=gains)
            case ops.Convolve():
                taps, bias = part_of(op.weight, 0, cut), _part(op.bias, 0, cut)
                return op.with_inputs(narrow, weight=taps, bias=bias)
            case ops.Rotate() if fits(op.head_width):
                return op.with_inputs(narrow, heads=len(cut) // op.head_width)
        return None

    def _heads(self, op: _HeadOp, team: int, heads: range) -> ops.Op:
        if isinstance(op, ops.DeltaNet):
            return self._delta_net_heads(op, team, heads)
        if isinstance(op, ops.StateSpace):
            return self._state_space_heads(op, team, heads)
        query = self._split(op.query, team, scaled(heads, op.key_width))
        keys = unscaled(heads, op.heads // op.cache.heads)
        cached, choice = self._cache(op.cache, team, keys), op.choice
        choice = choice and self._choice(choice, team, keys if choice.groups > 1 else range(1))
        sinks = _part(op.sinks, 0, heads)
        if isinstance(op, ops.Attend):
            compressed = op.compressed and self._cache(op.compressed, team, keys)
            seen = (compressed, choice, op.block)
            return ops.Attend(query, cached, len(heads), op.scale, sinks, *seen)
        to_latent, to_key, to_value = (part_of(weight, 0, heads) for weight in op.projections)
        return ops.AttendLatent(query, cached, to_latent, to_key, to_value, op.scale, choice, sinks)

    def _chosen_for(self, op: ops.Select, team: int, groups: range) -> ops.Select:
        heads = scaled(groups, op.heads // op.groups)
        share = replace(
            op,
            query=self._split(op.query, team, scaled(heads, op.keys.width)),
            keys=self._cache(op.keys, team, range(1)),
            head_weights=op.head_weights and self._split(op.head_weights, team, heads),
            groups=len(groups),
            within=op.within and self._choice(op.within, team, range(1)),
        )
        self.choices.setdefault((op, groups), []).append(share)
        return self._on(team, share)

    def _cached_heads(self, op: ops.Cache, team: int, heads: range) -> ops.Cache:
        parts = (self._split(x, team, scaled(heads, x.width // op.heads)) for x in op.parts)
        share = self._on(team, replace(op, parts=tuple(parts), heads=len(heads)))
        self.caches[share] = CacheShare(op, heads)
        return share

    def _state_space_heads(self, op: ops.StateSpace, team: int, heads: range) -> ops.Op:
        groups = unscaled(heads, op.heads // op.groups)
        return op.with_inputs(
            lambda x: self._split(x, team, scaled(groups, x.width // op.groups)),
            decay_scale=part_of(op.decay_scale, 0, heads),
            step_bias=part_of(op.step_bias, 0, heads),
            skip=part_of(op.skip, 0, heads),
            groups=len(groups),
        )

    def _delta_net_heads(self, op: ops.DeltaNet, team: int, heads: range) -> ops.Op:
        keys = range(op.key_head_of(heads[0]), op.key_head_of(heads[-1]) + 1)
        keyed, valued = scaled(keys, op.key_width), scaled(heads, op.value_width)
        decaying = scaled(heads, op.decay.width // op.heads)
        channels = [
            range(first + cut.start, first + cut.stop)
            for first, cut in ((0, keyed), (op.key.width, keyed), (2 * op.key.width, valued))
        ]
        return replace(
            op,
            query=self._split(op.query, team, keyed),
            key=self._split(op.key, team, keyed),
            value=self._split(op.value, team, valued),
            gate=self._split(op.gate, team, valued),
            rate=self._split(op.rate, team, heads),
            decay=self._split(op.decay, team, decaying),
            convolution=rows_of(op.convolution, channels),
            decay_scale=part_of(op.decay_scale, 0, heads),
            decay_bias=part_of(op.decay_bias, 0, decaying),
            key_heads=len(keys),
        )

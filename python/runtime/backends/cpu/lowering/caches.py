"""Lowers caches, the heads that go into them, and the ops that compress or choose their rows."""

from collections.abc import Callable
from functools import cache

from runtime import _native
from runtime._native import CacheType, Pairing
from runtime.backends.common.slices import padded
from runtime.backends.cpu.lowering.wiring import BY_ROW, Located, Wiring, floats
from runtime.backends.cpu.spec import Buffer, CachePages, Call
from runtime.graph import Weight, ops
from runtime.graph.passes.tensor_parallel import ShardedGraph

_SPLIT_TOKENS = 8  # of a full cache's depth, whose scores can be kept apart for the workers' sake


def choice_rule(op: ops.Select | None) -> _native.ChoiceRule:
    if not op:
        return _native.ChoiceRule()
    return _native.ChoiceRule(op.top_k, op.keys.period, op.block, op.local, op.groups)


def is_gathered(op: ops.Attend) -> bool:
    """Whether each token takes rows from a list of its own, even early in a text."""
    return op.compressed is not None or len(op.cache.parts) == 1


def _reads_pages(op: ops.Op | str) -> bool:
    if isinstance(op, ops.Select):
        return op.keys.period == 1
    if not isinstance(op, ops.Attend) or is_gathered(op):
        return False
    return not op.choice or op.choice.span % _native.PAGE_TOKENS == 0


def _gathers(op: ops.Op | str) -> bool:
    """Latents are keys and values at once, so their rows are only interleaved as they are read."""
    if isinstance(op, ops.Attend):
        return bool(op.choice) or is_gathered(op)
    return isinstance(op, ops.Select | ops.AttendLatent)


def _flat(weight: Weight | None) -> list[float]:
    return list(weight.floats().ravel().tolist()) if weight else []


class CacheLowering:
    def __init__(
        self, wiring: Wiring, sharded: ShardedGraph, located: Callable[[ops.Op], Located]
    ) -> None:
        self._kernels, self._spec = wiring.kernels, wiring.spec
        self._sharded, self._located = sharded, located
        # Each is lowered once, however many read it.
        self.pages, self.choices = cache(self._pages), cache(self._choices)
        self._table, self._choices_among = cache(self._cos_sin), cache(self._select)

    def head_part(self, op: ops.Op, heads: int, columns: range | None = None) -> Call:
        """These columns of each head."""
        stride = op.width // heads
        columns = columns or range(stride)
        source, rope, turned_from = ops.unrotated(op, heads, columns)
        buffer, start = self._located(source)
        layout = (start + columns.start, stride, len(columns))
        return Call(_native.HeadPart, buffer, *layout, *self.turn(rope, buffer.team), turned_from)

    def turn(self, rope: ops.Rope | None, team: int) -> tuple[Buffer | None, Pairing]:
        if not rope:
            return None, Pairing.HALF
        return self._table(rope, team), Pairing[rope.pairing.upper()]

    def keys(self, op: ops.Cache) -> Call:
        """A cache of keys and values, or of rows that are both."""
        key, value = op.head_widths
        layout = (key, padded(key), value) if value else (key, 0, key)
        return Call(_native.CachedKeys, self._kernels, self.pages(op), *layout)

    def compress(self, op: ops.Compress) -> Buffer:
        raw = self.pages(op.raw)
        output = Buffer(raw.team, op.width, can_encode=BY_ROW)
        call = Call(_native.Compress, raw, op.period, op.runs, Call(_flat, op.bias), output)
        self._spec.add("compress", raw.team, call, output)
        return output

    def _cos_sin(self, rope: ops.Rope, team: int) -> Buffer:
        table, pairing = floats(Buffer(team, 2 * rope.width)), Pairing[rope.pairing.upper()]
        call = Call(_native.RopeTable, rope.frequencies, pairing, rope.magnitude, table, rope.lag)
        self._spec.add("rope table", team, call, table)
        return table

    def _pages(self, op: ops.Cache) -> CachePages:
        parts, users = (
            [self.head_part(x, op.heads) for x in op.parts],
            self._sharded.graph.users[op],
        )
        if all(map(_reads_pages, users)) and op.head_widths[1] % _native.VALUE_STRIP == 0:
            sixteen_bits = CacheType.FIXED
        else:
            sixteen_bits = CacheType.I16 if any(map(_gathers, users)) else CacheType.F16
        pages = CachePages(
            self._sharded.teams[op],
            op.heads,
            sum(map(padded, op.head_widths)),
            sixteen_bits,
            content=self._sharded.caches[op],
            window=op.window,
            period=op.period,
            can_quantize=not any(isinstance(user, ops.Compress) for user in users),
        )
        self._spec.add("cache write", pages.team, Call(_native.CacheWrite, parts, pages), pages)
        return pages

    def _choices(self, op: ops.Select) -> Buffer:
        """Teams that need the same choice each score a share of the keys."""
        twins = self._sharded.twins[op]
        shares = [self._choices_among(twin, index, len(twins)) for index, twin in enumerate(twins)]
        if len(shares) == 1:
            return shares[0]
        output = floats(Buffer(self._sharded.teams[op], shares[0].width))
        call = Call(_native.MergeChoices, shares, choice_rule(op), output)
        self._spec.add("indexer", output.team, call, output)
        return output

    def _select(self, op: ops.Select, index: int, count: int) -> Buffer:
        team, rule = self._sharded.teams[op], choice_rule(op)
        given = op.head_weights
        weights = given and Call(_native.Columns, *self._located(given), op.heads)
        scoring = (self.head_part(op.query, op.heads), op.heads, weights, op.relu)
        rows = -(-_SPLIT_TOKENS * op.groups // op.keys.period)
        ranks = floats(
            Buffer(team, _native.SEGMENT_TOKENS, rows_per_token=0, rows_per_segment=rows)
        )
        output, share = floats(Buffer(team, rule.width)), Call(_native.KeyShare, index, count)
        width = op.keys.head_widths[0]
        keys = Call(_native.CachedKeys, self._kernels, self.pages(op.keys), width, padded(width), 0)
        outer = op.within
        within = outer and Call(_native.Candidates, self.choices(outer), choice_rule(outer))
        call = Call(_native.Select, *scoring, keys, rule, share, ranks, output, within)
        self._spec.add("indexer", team, call, ranks, output)
        return output

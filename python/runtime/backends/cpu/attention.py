"""Lowers caches, and the two kinds of attention that read them."""

from collections.abc import Callable

from runtime import _native
from runtime._native import Lengths, Pairing
from runtime.backends.common.slices import Slice, padded
from runtime.backends.cpu.spec import Buffer, CachePages, Call, Vector
from runtime.backends.cpu.wiring import Located, Wiring, floats, head_part, heads_buffer
from runtime.graph import ops
from runtime.graph.passes.tensor_parallel import ShardedGraph


def shortest_expanded_chunk(op: ops.AttendLatent) -> int:
    """The number of new tokens from which expanding the cache costs less than absorbing.

    For each head and cached token, expanding is one projection, on kernels about three times as
    fast as attention's; each query then saves the difference between the two forms' widths.
    """
    head = op.plain_width + op.value_width
    saved = max(1, 2 * op.latent_width - head)
    return max(2, op.latent_width * head // (3 * saved))


class AttentionLowering:
    def __init__(
        self, wiring: Wiring, sharded: ShardedGraph, located: Callable[[ops.Op], Located]
    ) -> None:
        self._kernels, self._spec = wiring.kernels, wiring.spec
        self._sharded, self._located = sharded, located
        self._cos_sin: dict[tuple[ops.Rope, int], Buffer] = {}
        self._caches: dict[ops.Cache, CachePages] = {}

    def grouped(self, op: ops.Attend, gate: ops.Op | None = None) -> Buffer:
        """The result is multiplied by the sigmoid of `gate`."""
        query, cache = self._part(op.query, op.heads), self._cache(op.cache)
        layout = (op.key_width, padded(op.key_width), op.value_width)
        keys = Call(_native.CachedKeys, self._kernels, cache, *layout)
        gates = self._located(gate) if gate else (None, 0)
        extras = Call(_native.AttentionExtras, op.cache.window, Vector(op.sinks), *gates)
        output = heads_buffer(cache.team, op.heads, op.value_width)
        self._attend(op, [query], keys, Lengths(), output, extras)
        return output

    def latent(self, op: ops.AttendLatent) -> Buffer:
        if op.cache.window:
            raise ValueError("latent attention takes no window")
        plain = self._part(op.query, op.heads, range(op.plain_width))
        rotated = self._part(op.query, op.heads, range(op.plain_width, op.key_width))
        cache, latent = self._cache(op.cache), op.latent_width
        team = cache.team
        to_latent, to_key, to_value = (Slice.of(weight, team) for weight in op.weights)
        output, short = heads_buffer(team, op.heads, op.value_width), Lengths()
        if not self._spec.deterministic:  # the two forms round differently
            threshold = shortest_expanded_chunk(op)
            short, long = Lengths(1, threshold - 1), Lengths(threshold)
            expanded = Call(_native.ExpandedKeys, self._kernels, cache, to_key, to_value)
            self._attend(op, [plain, rotated], expanded, long, output)

        absorbed, mixed = Buffer(team, op.heads * latent), Buffer(team, op.heads * latent)
        call = Call(_native.HeadLinear, plain, to_latent, short, absorbed)
        self._spec.add("absorb", team, call, absorbed)
        latents = Call(_native.CachedKeys, self._kernels, cache, cache.width, 0, latent)
        self._attend(op, [head_part((absorbed, 0), latent), rotated], latents, short, mixed)
        call = Call(_native.HeadLinear, head_part((mixed, 0), latent), to_value, short, output)
        self._spec.add("absorb", team, call, output)
        return output

    def _part(self, op: ops.Op, heads: int, columns: range | None = None) -> Call:
        """These columns of each head."""
        stride = op.width // heads
        columns = columns or range(stride)
        source, rope, lead = ops.unrotated(op, heads, columns)
        if lead:
            raise ValueError("RoPE must turn the leading values of a part")
        buffer, start = self._located(source)
        cos_sin = rope and self._table(rope, buffer.team)
        pairing = Pairing[rope.pairing.upper()] if rope else Pairing.HALF
        layout = (start + columns.start, stride, len(columns))
        return Call(_native.HeadPart, buffer, *layout, cos_sin, pairing)

    def _table(self, rope: ops.Rope, team: int) -> Buffer:
        if (rope, team) not in self._cos_sin:
            table = self._cos_sin[rope, team] = floats(Buffer(team, 2 * rope.width))
            pairing = Pairing[rope.pairing.upper()]
            call = Call(_native.RopeTable, rope.frequencies, pairing, rope.magnitude, table)
            self._spec.add("rope table", team, call, table)
        return self._cos_sin[rope, team]

    def _cache(self, op: ops.Cache) -> CachePages:
        if op not in self._caches:
            parts = [self._part(part, op.heads) for part in op.parts]
            grouped = all(isinstance(user, ops.Attend) for user in self._sharded.graph.users[op])
            cache = self._caches[op] = CachePages(
                self._sharded.teams[op],
                op.heads,
                sum(map(padded, op.head_widths)),
                can_be_fixed=grouped and op.head_widths[1] % _native.VALUE_STRIP == 0,
                content=self._sharded.caches[op],
                window=op.window,
            )
            self._spec.add("cache write", cache.team, Call(_native.CacheWrite, parts, cache), cache)
        return self._caches[op]

    def _attend(
        self,
        op: ops.Attend | ops.AttendLatent,
        query: list[Call],
        keys: Call,
        lengths: Lengths,
        output: Buffer,
        *extras: Call,
    ) -> None:
        width = _native.softmax_width(output.width // op.heads)
        partials = floats(Buffer(output.team, width, rows_per_token=0, rows_per_segment=op.heads))
        arguments = (query, op.heads, op.scale, keys, lengths, partials, output, *extras)
        call = Call(_native.Attention, *arguments)
        self._spec.add("attention", output.team, call, partials, output)

"""Lowers both kinds of attention, one range of heads for each shard."""

from collections.abc import Callable, Iterator

from runtime import _native
from runtime._native import Lengths, Pairing
from runtime.backends.common.shards import Shards, scaled
from runtime.backends.common.slices import BLOCK, Slice, padded
from runtime.backends.cpu.spec import Buffer, CachePages, Call, Vector
from runtime.backends.cpu.wiring import BY_BLOCK, Wiring, floats
from runtime.graph import ops

Located = tuple[Buffer, int]  # a buffer, and the column where a shard's heads start


def shortest_expanded_chunk(op: ops.LatentAttention) -> int:
    """The number of new tokens from which expanding the cache costs less than absorbing.

    For each head and cached token, expanding is one projection, on kernels about three times as
    fast as attention's; each query then saves the difference between the two forms' widths.
    """
    head = op.plain_width + op.value_width
    saved = max(1, 2 * op.latent.width - head)
    return max(2, op.latent.width * head // (3 * saved))


class AttentionLowering:
    def __init__(
        self, wiring: Wiring, shards: Shards, columns: Callable[[ops.Op, int, range], Located]
    ) -> None:
        self._wiring = wiring
        self._spec = wiring.spec
        self._shards = shards
        self._columns = columns
        self._turns: dict[tuple[ops.Rope, int], Buffer] = {}

    def lower(self, op: ops.Op, unit: int) -> Iterator[tuple[Buffer, range]]:
        """Each shard's output, and its columns, which are cut at multiples of `unit`."""
        assert isinstance(op, ops.Attention | ops.LatentAttention)
        kv_heads = op.kv_heads if isinstance(op, ops.Attention) else op.heads
        caches: dict[tuple[int, range], CachePages] = {}  # shards on one team share them
        for team, heads, keys in self._shards.heads(op.heads, kv_heads, op.value_width, unit):
            aligned = op.value_width % BLOCK == 0
            output = Buffer(team, len(heads) * op.value_width)
            output.can_encode = BY_BLOCK if aligned else frozenset()
            query = self._columns(op.query, team, scaled(heads, op.query.width // op.heads))
            cached = (team, keys if isinstance(op, ops.Attention) else range(1))
            if cached not in caches:
                caches[cached] = self._write_cache(op, *cached)
            if isinstance(op, ops.Attention):
                self._grouped(op, query, heads, caches[cached], output)
            else:
                self._latent(op, query, heads, caches[cached], output)
            yield output, scaled(heads, op.value_width)

    def _part(
        self, source: Located, width: int, rope: ops.Rope | None = None, *, stride: int = 0
    ) -> Call:
        buffer, start = source
        pairing = Pairing[rope.pairing.upper()] if rope else Pairing.HALF
        if rope and (rope, buffer.team) not in self._turns:
            table = self._turns[rope, buffer.team] = floats(Buffer(buffer.team, 2 * rope.width))
            call = Call(_native.RopeTable, rope.frequencies, pairing, rope.magnitude, table)
            self._spec.add("rope table", buffer.team, call, table)
        turns = self._turns[rope, buffer.team] if rope else None
        return Call(_native.HeadPart, floats(buffer), start, stride or width, width, turns, pairing)

    def _write_cache(
        self, op: ops.Attention | ops.LatentAttention, team: int, heads: range
    ) -> CachePages:
        if isinstance(op, ops.Attention):
            cached = [(op.key, op.key_width, op.rope), (op.value, op.value_width, None)]
        else:
            cached = [(op.latent, op.latent.width, None), (op.rotary_key, op.rope.width, op.rope)]
        parts = [
            self._part(self._columns(value, team, scaled(heads, width)), width, rope)
            for value, width, rope in cached
        ]
        in_strips = isinstance(op, ops.Attention) and op.value_width % _native.VALUE_STRIP == 0
        row_width = sum(padded(width) for _, width, _ in cached)
        cache = CachePages(team, len(heads), row_width, can_be_fixed=in_strips, content=(op, heads))
        self._spec.add("cache write", team, Call(_native.CacheWrite, parts, cache), cache)
        return cache

    def _attend(
        self,
        query: list[Call],
        heads: int,
        scale: float,
        keys: Call,
        lengths: Lengths,
        output: Buffer,
        *extras: Call,
    ) -> None:
        width = _native.softmax_width(output.width // heads)
        partials = floats(Buffer(output.team, width, rows_per_token=0, rows_per_segment=heads))
        call = Call(
            _native.Attention, query, heads, scale, keys, lengths, partials, output, *extras
        )
        self._spec.add("attention", output.team, call, partials, output)

    def _grouped(
        self, op: ops.Attention, query: Located, heads: range, cache: CachePages, output: Buffer
    ) -> None:
        layout = (op.key_width, padded(op.key_width), op.value_width)
        keys = Call(_native.CachedKeys, self._wiring.kernels, cache, *layout)
        gate, start = None, 0
        if op.gate:
            gate, start = self._columns(op.gate, output.team, scaled(heads, op.value_width))
        sinks = Vector(op.sinks, heads)
        extras = Call(_native.AttentionExtras, op.window, sinks, gate and floats(gate), start)
        part = self._part(query, op.key_width, op.rope)
        self._attend([part], len(heads), op.scale, keys, Lengths(), output, extras)

    def _latent(
        self,
        op: ops.LatentAttention,
        query: Located,
        heads: range,
        cache: CachePages,
        output: Buffer,
    ) -> None:
        team, count, latent = output.team, len(heads), op.latent.width
        to_latent, to_key, to_value = (
            Slice.of(weight, team, matrices=heads)
            for weight in (op.query_to_latent, op.latent_to_key, op.latent_to_value)
        )
        stride = op.plain_width + op.rope.width
        plain = self._part(query, op.plain_width, stride=stride)
        rotated = self._part(
            (query[0], query[1] + op.plain_width), op.rope.width, op.rope, stride=stride
        )
        short = Lengths()
        if not self._spec.deterministic:  # the two forms round differently
            threshold = shortest_expanded_chunk(op)
            short, long = Lengths(1, threshold - 1), Lengths(threshold)
            expanded = Call(_native.ExpandedKeys, self._wiring.kernels, cache, to_key, to_value)
            self._attend([plain, rotated], count, op.scale, expanded, long, output)

        absorbed, mixed = Buffer(team, count * latent), Buffer(team, count * latent)
        call = Call(_native.HeadLinear, plain, to_latent, short, absorbed)
        self._spec.add("absorb", team, call, absorbed)
        latents = Call(_native.CachedKeys, self._wiring.kernels, cache, cache.width, 0, latent)
        self._attend(
            [self._part((absorbed, 0), latent), rotated], count, op.scale, latents, short, mixed
        )
        call = Call(_native.HeadLinear, self._part((mixed, 0), latent), to_value, short, output)
        self._spec.add("absorb", team, call, output)

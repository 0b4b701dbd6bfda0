"""Lowers the two kinds of attention.

Under an indexer, the first tokens of a text see every key and take the dense forms.
"""

from collections.abc import Callable, Hashable

from runtime import _native
from runtime._native import Lengths
from runtime.backends.common.slices import Slice
from runtime.backends.cpu.lowering.caches import CacheLowering, choice_rule, is_gathered
from runtime.backends.cpu.lowering.wiring import Located, Wiring, floats, head_part, heads_buffer
from runtime.backends.cpu.spec import Buffer, CachePages, Call, Vector
from runtime.graph import ops
from runtime.graph.passes.tensor_parallel import ShardedGraph

_NO_LIMIT = 2**31 - 1


def shortest_expanded_chunk(op: ops.AttendLatent) -> int:
    """The number of new tokens from which expanding the cache costs less than absorbing.

    For each head and cached token, expanding is one projection, on kernels about three times as
    fast as attention's; each query then saves the difference between the two forms' widths.
    """
    head = op.plain_width + op.value_width
    saved = max(1, 2 * op.latent_width - head)
    return max(2, op.latent_width * head // (3 * saved))


def _dense_length(op: ops.Attend | ops.AttendLatent) -> int:
    if isinstance(op, ops.Attend) and is_gathered(op):
        return 0
    return op.choice.dense_length if op.choice else _NO_LIMIT


class AttentionLowering:
    def __init__(
        self, wiring: Wiring, sharded: ShardedGraph, located: Callable[[ops.Op], Located]
    ) -> None:
        self.caches = CacheLowering(wiring, sharded, located)
        self._kernels, self._spec = wiring.kernels, wiring.spec
        self._teams, self._located = sharded.teams, located
        self._shares, self._twins = sharded.caches, sharded.twins
        self._contents: dict[Hashable, int] = {}

    def grouped(
        self, op: ops.Attend, gate: ops.Op | None = None, turn: ops.Rotate | None = None
    ) -> Buffer:
        """The result is turned, or multiplied by the sigmoid of `gate`."""
        query, team = [self.caches.head_part(op.query, op.heads)], self._teams[op]
        sources = [self.caches.keys(cache) for cache in (op.cache, op.compressed) if cache]
        gates = self._located(gate) if gate else (None, 0)
        rope = (*self.caches.turn(turn.rope if turn else None, team), turn.start if turn else 0)
        extras = Call(_native.AttentionExtras, op.cache.window, Vector(op.sinks), *gates, *rope)
        output = heads_buffer(team, op.heads, op.value_width)
        if dense := _dense_length(op):
            self._dense(op, query, sources[0], Lengths(end_position=dense), output, extras)
        if dense < _NO_LIMIT:
            self._sparse(op, query, sources, output, extras)
        return output

    def latent(self, op: ops.AttendLatent) -> Buffer:
        """Expanding takes every page of a text, so a window is always absorbed."""
        parts = (range(op.plain_width), range(op.plain_width, op.key_width))
        plain, *rotated = (self.caches.head_part(op.query, op.heads, x) for x in parts if x)
        cache, latent, dense = self.caches.pages(op.cache), op.latent_width, _dense_length(op)
        team = cache.team
        to_latent, to_key, to_value = (Slice.of(weight, team) for weight in op.projections)
        output, short = heads_buffer(team, op.heads, op.value_width), Lengths(end_position=dense)
        unfused = (None, 0, *self.caches.turn(None, team), 0)  # no gate and no RoPE
        extras = Call(_native.AttentionExtras, op.cache.window, Vector(op.sinks), *unfused)
        if not self._spec.deterministic and not op.cache.window:  # the two forms round differently
            threshold = shortest_expanded_chunk(op)
            short = Lengths(1, threshold - 1, end_position=dense)
            long = Lengths(threshold, end_position=dense)
            expanded = self._expanded(cache, long, to_key, to_value)
            self._dense(op, [plain, *rotated], expanded, long, output, extras, from_copy=False)

        absorbing = [short, Lengths(first_position=dense)] if op.choice else [short]
        absorbed, mixed = Buffer(team, op.heads * latent), Buffer(team, op.heads * latent)
        for rows in absorbing:
            call = Call(_native.HeadLinear, plain, to_latent, rows, absorbed)
            self._spec.add("absorb", team, call, absorbed)
        query = [head_part((absorbed, 0), latent), *rotated]
        latents = Call(_native.CachedKeys, self._kernels, cache, cache.width, 0, latent)
        self._dense(op, query, latents, short, mixed, extras)
        if op.choice:
            self._sparse(op, query, [latents], mixed, extras)
        for rows in absorbing:
            call = Call(_native.HeadLinear, head_part((mixed, 0), latent), to_value, rows, output)
            self._spec.add("absorb", team, call, output)
        return output

    def _content(self, op: ops.Attend | ops.AttendLatent) -> int:
        """The same number for the teams' ops that attend to copies of the same rows."""
        caches = [self._shares[x] for x in op.inputs if isinstance(x, ops.Cache)]
        rows = (*caches, op.choice and self._twins[op.choice][0])
        return self._contents.setdefault(rows, len(self._contents) + 1)

    def _expanded(self, cache: CachePages, lengths: Lengths, *weights: Slice) -> Call:
        """The latents are encoded once for all heads, in each way that the weights read them."""
        width, encoded = len(weights[0].columns), {}
        encodings = [self._kernels.input_of(weight.format) for weight in weights]
        for encoding in dict.fromkeys(encodings):
            room = Buffer(cache.team, _native.EncodedLatents.room_width(width, encoding))
            room.rows_per_token = 0
            room.rows_per_segment = _native.SEGMENT_TOKENS // _native.PAGE_TOKENS
            encoded[encoding] = Call(_native.EncodedLatents, cache, width, encoding, floats(room))
            call = Call(_native.EncodeLatents, encoded[encoding], lengths)
            self._spec.add("absorb", cache.team, call, room)
        return Call(
            _native.ExpandedKeys, self._kernels, cache, *weights, *map(encoded.get, encodings)
        )

    def _dense(
        self,
        op: ops.Attend | ops.AttendLatent,
        query: list[Call],
        keys: Call,
        lengths: Lengths,
        output: Buffer,
        extras: Call,
        *,
        from_copy: bool = True,
    ) -> None:
        """`from_copy`: another team's copy of the cache would give the same `keys`."""
        partials = _partials(output, op.heads)
        arguments = (query, op.heads, op.scale, keys, lengths, partials, output)
        call = Call(_native.Attention, *arguments, extras, self._content(op) if from_copy else 0)
        self._spec.add("attention", output.team, call, partials, output)

    def _sparse(
        self,
        op: ops.Attend | ops.AttendLatent,
        query: list[Call],
        sources: list[Call],
        output: Buffer,
        extras: Call,
    ) -> None:
        partials = _partials(output, op.heads)
        choices = op.choice and self.caches.choices(op.choice)
        seen = (sources, choices, choice_rule(op.choice), _dense_length(op))
        arguments = (query, op.heads, op.scale, *seen, partials, output)
        block = op.block if isinstance(op, ops.Attend) else 0
        call = Call(_native.SparseAttention, *arguments, extras, self._content(op), block)
        self._spec.add("attention", output.team, call, partials, output)


def _partials(output: Buffer, heads: int) -> Buffer:
    """Room for the softmaxes of separate runs of pages."""
    width, rows = _native.softmax_width(output.width // heads), _native.PARTIALS_PER_WORKER
    return floats(Buffer(output.team, width, rows_per_token=0, rows_per_worker=rows))

"""Lowers caches, and the ops that read them.

Head norms, RoPE and the write of a two-part cache are one instruction.
"""

from collections.abc import Callable
from functools import cache

from runtime.backends.gpu import instructions as do
from runtime.backends.gpu.spec import (
    SPARSE_FLOATS,
    Buffer,
    CachePages,
    Element,
    GpuProgramSpec,
    HeadPart,
    Instruction,
    Rows,
    Shared,
    Stack,
    Vector,
)
from runtime.graph import Graph, ops

_Attention = ops.Attend | ops.AttendLatent


def _rows(width: int, element: Element = "float16") -> Rows:
    return Rows(Buffer(width, element, on_outputs=False), 0, width)


def _leads(op: ops.Op, first_column: int = 0) -> bool:
    """Whether `PlaceHeads` can apply any RoPE that the op has."""
    return not isinstance(op, ops.Rotate) or (op.start == first_column and not op.rope.lag)


class AttentionLowering:
    def __init__(
        self,
        graph: Graph,
        spec: GpuProgramSpec,
        whole: Callable[[ops.Op], Rows],
        emit: Callable[[Instruction], None],
    ) -> None:
        self._users, self._spec, self._whole, self._emit = graph.users, spec, whole, emit
        self._caches: dict[ops.Cache, CachePages] = {}
        self._choices = cache(self._select)

    def lower(self, op: _Attention | ops.Compress | ops.Rotate) -> Rows:
        match op:
            case ops.Attend():
                query = self._query(op, range(op.key_width))
                return self._attend(op, [query], op.value_width)
            case ops.AttendLatent():
                return self._attend_latent(op)
            case ops.Compress():
                raw, bias = self._cache(op.raw), Vector(op.bias) if op.bias else None
                self._emit(
                    do.Compress(Shared.STEP, op, raw, bias, out := _rows(op.width, "float32"))
                )
                return out
        return self._rotate(op, "float32")

    def _rotate(self, op: ops.Rotate, element: Element) -> Rows:
        x, out = self._whole(op.x).by_head(op.heads), _rows(op.width, element)
        self._emit(do.Rotate(Shared.STEP, op, x, Vector(op.rope), out.by_head(op.heads)))
        return out

    def _head_part(
        self, op: ops.Op, heads: int, columns: range | None = None
    ) -> tuple[HeadPart, ops.Rope | None]:
        width = op.width // heads
        columns = columns or range(width)
        op, rope, _ = ops.unrotated(op, heads, columns)
        norm, eps = None, 0.0
        if isinstance(op, ops.RmsNorm) and op.weight.shape == (width,) == (len(columns),):
            norm, eps, op = Vector(op.weight), op.eps, op.x
        source = self._whole(op).by_head(heads).columns(columns.start, len(columns))
        return HeadPart(source, norm, eps, rope is not None), rope

    def _pages(self, op: ops.Cache) -> CachePages:
        is_raw = any(isinstance(user, ops.Compress) for user in self._users[op])
        self._caches[op] = CachePages(op.heads, op.head_widths, op.window, op.period, not is_raw)
        return self._caches[op]

    def _cache(self, op: ops.Cache) -> CachePages:
        if op not in self._caches:
            parts = [self._whole(part).by_head(op.heads) for part in op.parts]
            self._emit(do.WriteCache(Shared.STEP, parts, self._pages(op)))
        return self._caches[op]

    def _query(self, op: _Attention, columns: range) -> Rows:
        """These columns of the queries, rotated. The first reader of a cache may write it too."""
        if isinstance(op.query, ops.Rotate) and not _leads(op.query, columns.start):
            if len(columns) < op.key_width:
                raise ValueError("RoPE must turn all that follows the plain part of a latent query")
            return self._rotate(op.query, "float16").by_head(op.heads)
        query, rope = self._head_part(op.query, op.heads, columns)
        first, second, parts = None, None, op.cache.parts
        if op.cache not in self._caches and len(parts) == 2 and all(map(_leads, parts)):
            placed = [self._head_part(part, op.cache.heads) for part in parts]
            if any(other not in (rope, None) for _, other in placed):
                raise ValueError("keys must have the RoPE of their queries")
            first, second = (part for part, _ in placed)
            self._pages(op.cache)
        out, pages = _rows(op.heads * len(columns)).by_head(op.heads), self._cache(op.cache)
        frequencies = Vector(rope) if rope else None
        self._emit(do.PlaceHeads(Shared.STEP, query, first, second, rope, frequencies, out, pages))
        return out

    def _attend(self, op: _Attention, queries: list[Rows], width: int) -> Rows:
        caches, result = [self._cache(op.cache)], _rows(op.heads * width)
        sinks = Vector(op.sinks) if op.sinks else None
        if isinstance(op, ops.Attend):
            if op.block:
                raise ValueError("only the CPU attends to a block at once")
            caches += [self._cache(op.compressed)] if op.compressed else []
        step, scratch, out = Shared.STEP, Shared.SCRATCH, result.by_head(op.heads)
        if op.choice or len(caches) > 1:
            seen = (queries, caches, self._choices(op.choice) if op.choice else None)
            self._emit(do.AttendSparsely(step, Shared.WHOLE_STEP, op, *seen, scratch, sinks, out))
        else:
            parts = (queries[0], queries[1] if len(queries) > 1 else None, caches[0])
            self._emit(do.Attend(step, *parts, op.scale, scratch, out, op.cache.window, sinks))
        return result

    def _attend_latent(self, op: ops.AttendLatent) -> Rows:
        columns = range(op.plain_width, op.key_width)
        rotated = [self._query(op, columns)] if columns else []
        source, rope, _ = ops.unrotated(op.query, op.heads, range(op.plain_width))
        if rope:
            raise ValueError("latent attention takes no RoPE on its plain part")
        plain = self._whole(source).by_head(op.heads).columns(0, op.plain_width)
        absorbed, out = _rows(op.heads * op.latent_width).by_head(op.heads), _rows(op.width)
        stacks = [Stack((op.query_to_latent,)), Stack((op.latent_to_value,))]
        if op.choice or op.sinks or op.cache.window:
            self._emit(do.Linear(plain, stacks[0], None, absorbed))
            mixed = self._attend(op, [absorbed, *rotated], op.latent_width).by_head(op.heads)
            self._emit(do.Linear(mixed, stacks[1], None, out.by_head(op.heads)))
        else:
            given = (
                plain,
                rotated[0] if rotated else None,
                stacks,
                self._cache(op.cache),
                op.scale,
            )
            room = (Shared.SCRATCH, absorbed, out.by_head(op.heads))
            self._emit(do.AttendLatent(Shared.STEP, *given, *room))
        return out

    def _select(self, op: ops.Select) -> Rows:
        query = self._whole(op.query).by_head(op.heads)
        weights = self._whole(op.head_weights) if op.head_weights else None
        keys, out = self._cache(op.keys), _rows(op.width, "int32")
        within = self._choices(op.within) if op.within else None
        self._emit(do.Select(Shared.STEP, op, query, weights, keys, within, out))
        self._spec.allow_temporaries(2 * SPARSE_FLOATS)  # recordings keep their own
        self._spec.reads_whole_tables = True
        return out

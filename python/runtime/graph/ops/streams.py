"""Several residual streams, which lie side by side in a row, and each token's weights for them."""

from dataclasses import dataclass
from functools import cached_property

from runtime.graph.ops.basic import Op, expect, expect_shape
from runtime.graph.weight import Weight

MAX_STREAMS = 64
_MAX_ITERATIONS = 1 << 10


def _count_streams(width: int, stream_width: int) -> int:
    count, rest = divmod(width, stream_width)
    expect(not rest, f"{width} values are not whole streams of {stream_width}")
    expect(count <= MAX_STREAMS, f"{count} residual streams are past the limit of {MAX_STREAMS}")
    return count


@dataclass(frozen=True, eq=False, repr=False)
class WriteStreams(Op):
    """Adds `by[j] * branch` to each stream `j` of `n`.

    With `n * n` further weights, stream `j` first becomes the sum over `i` of stream `i` times
    `by[n + i * n + j]`.
    """

    streams: Op
    branch: Op
    by: Op

    def __post_init__(self) -> None:
        n = self.count
        expect(self.by.width in (n, n + n * n), f"{self.by.width} weights of {n} streams")

    @property
    def count(self) -> int:
        return _count_streams(self.streams.width, self.branch.width)


@dataclass(frozen=True, eq=False, repr=False)
class ReadStreams(Op):
    """The weighted sum of all the streams in `parts`.

    There is a weight for each stream, or else a logit for each value, whose sigmoid is its weight.
    """

    parts: tuple[Op, ...]
    by: Op
    stream_width: int

    def __post_init__(self) -> None:
        n, given = self.count, self.by.width
        expect(given in (n, n * self.stream_width), f"{given} weights of {n} streams")

    @cached_property
    def count(self) -> int:
        counts = (_count_streams(part.width, self.stream_width) for part in self.parts)
        return _count_streams(sum(counts), 1)

    @property
    def width(self) -> int:
        return self.stream_width


@dataclass(frozen=True, eq=False, repr=False)
class HyperWeights(Op):
    """A hyper-connection's weights: `n` to read by, and then maybe `n + n * n` to write by.

    Each comes from a logit, `scale * (projection · norm(streams)) + bias`. The three runs are
    sigmoid + eps; 2 * sigmoid; and a matrix, whose rows' softmax + eps is then divided by the sums
    + eps of its columns, rows, columns and so on, the columns `iterations` times (Sinkhorn).
    """

    streams: Op
    count: int
    projection: Weight
    scale: Weight  # one for each run
    bias: Weight
    norm_eps: float
    eps: float
    iterations: int = 1

    def __post_init__(self) -> None:
        expect(self.count > 0 and self.streams.width % self.count == 0, f"{self.count} streams")
        _count_streams(self.count, 1)
        expect(0 < self.iterations <= _MAX_ITERATIONS, f"{self.iterations} Sinkhorn iterations")
        expect_shape(self.projection, self.width, self.streams.width)
        expect_shape(self.scale, len(self.runs))
        expect_shape(self.bias, self.width)

    @property
    def parts(self) -> tuple[Op, ...]:
        return (self.streams,)

    @property
    def stream_width(self) -> int:
        return self.streams.width // self.count

    @property
    def runs(self) -> tuple[int, ...]:
        n = self.count
        return (n,) if self.projection.rows == n else (n, n, n * n)

    @property
    def width(self) -> int:
        return sum(self.runs)


@dataclass(frozen=True, eq=False, repr=False)
class StreamScores(Op):
    """The softmax over `parts`, which are one stream each, of query · norm(part).

    The first is the running sum. The rest are banked: earlier sums that every later layer reads.
    """

    parts: tuple[Op, ...]
    query: Weight
    eps: float

    def __post_init__(self) -> None:
        _count_streams(self.width, 1)
        for part in self.parts:
            expect_shape(self.query, part.width)

    @property
    def stream_width(self) -> int:
        return self.query.columns

    @property
    def width(self) -> int:
        return len(self.parts)


@dataclass(frozen=True, eq=False, repr=False)
class MatchGate(Op):
    """For each stream, `value` times the sigmoid of the signed root of key · query / √width.

    The size under the root is at least 1e-6.
    """

    keys: Op
    queries: Op
    value: Op

    def __post_init__(self) -> None:
        expect(self.keys.width == self.queries.width, "queries and keys differ in width")
        _count_streams(self.width, self.value.width)

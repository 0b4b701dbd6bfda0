# The C++ core. Its headers, under cpp/, document each class.
from collections.abc import Callable, Sequence
from enum import Enum, IntEnum
from typing import TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

_Integers: TypeAlias = NDArray[np.int32]
_Floats: TypeAlias = Sequence[float]

VALUE_STRIP: int
PAGE_TOKENS: int
SEGMENT_TOKENS: int

class Encoding(IntEnum):
    F32 = ...
    BF16 = ...
    Q8 = ...
    Q8_ROW = ...

class RowSet(Enum):
    TOKENS = ...
    OUTPUTS = ...

class CacheType(Enum):
    F32 = ...
    F16 = ...
    Q8_0 = ...
    FIXED = ...

class Pairing(Enum):
    ADJACENT = ...
    HALF = ...

class Kernels:
    @property
    def name(self) -> str: ...
    def input_of(self, format: Format, /) -> Encoding: ...

class Arena:
    @property
    def binding_denied(self) -> bool: ...
    def __init__(self, node: int, /) -> None: ...

class Pool:
    @property
    def pinning_denied(self) -> bool: ...
    def __init__(self, teams: Sequence[Sequence[Sequence[int]]], spin: bool, /) -> None: ...

def select_kernels(cap: str, /) -> Kernels: ...
def deterministic_kernels(tier: Kernels, /) -> Kernels: ...
def available_kernels() -> list[Kernels]: ...
def measure_read_rate(
    pool: Pool, kernels: Kernels, nodes: Sequence[int], size: int, /
) -> float: ...
def measure_multiply_rate(pool: Pool, kernels: Kernels, /) -> float: ...

class Format:
    @property
    def name(self) -> str: ...
    @property
    def source_columns(self) -> int: ...
    @property
    def source_bytes(self) -> int: ...
    @property
    def zero(self) -> int: ...
    @property
    def needs_codebook(self) -> bool: ...
    def packed_bytes(self, count: int, rows: int, columns: int, skipped: int, /) -> int: ...

class Codebook:
    def __init__(self, codes: _Integers, grid: _Integers, /) -> None: ...

class Matrix:
    def __init__(
        self,
        arena: Arena,
        format: Format,
        count: int,
        rows: int,
        columns: int,
        skipped: int,
        codebook: Codebook | None,
        /,
    ) -> None: ...

class OneDnnMatmul:
    @property
    def declined(self) -> bool: ...
    def __init__(self, kernels: Kernels, format: Format, columns: int, /) -> None: ...
    @staticmethod
    def handles(format: Format, /) -> bool: ...
    def speedup(self) -> float: ...
    def take_over(self, weight: Matrix, /) -> None: ...

def onednn_version() -> str: ...
def uses_tiles(kernels: Kernels, format: Format, /) -> bool: ...
def all_formats() -> list[Format]: ...
def pack(
    pool: Pool, loads: Sequence[tuple[Matrix, int, int, int, NDArray[np.uint8]]], /
) -> None: ...
def encoded_bytes(encoding: Encoding, columns: int, /) -> int: ...
def cache_bytes(type: CacheType, columns: int, /) -> int: ...
def softmax_width(value_width: int, /) -> int: ...

class Activations:
    def __init__(
        self,
        kernels: Kernels,
        arena: Arena,
        capacity: int,
        width: int,
        row_set: RowSet,
        encodings: Sequence[Encoding],
        /,
    ) -> None: ...

class Term:
    def __init__(
        self, value: Activations, factor: float, gate: Activations | None = ..., /
    ) -> None: ...

class Norm:
    def __init__(self, weight: _Floats, eps: float, /) -> None: ...

class RoutingRule:
    def __init__(
        self,
        top_k: int,
        sigmoid: bool,
        normalize: bool,
        scale: float,
        bias: _Floats,
        groups: int,
        top_groups: int,
        group_rank: int,
        /,
    ) -> None: ...

class Lengths:
    def __init__(self, min: int = ..., max: int = ..., /) -> None: ...

class HeadPart:
    def __init__(
        self,
        source: Activations,
        offset: int,
        stride: int,
        width: int,
        cos_sin: Activations | None,
        pairing: Pairing,
        /,
    ) -> None: ...

class Cache:
    def __init__(
        self, arena: Arena, type: CacheType, pages: int, heads: int, width: int, /, pool: int = 0
    ) -> None: ...
    def copy_page(self, source: int, target: int, /) -> None: ...
    def pages(self) -> NDArray[np.uint8]: ...

class KeySource: ...

class CachedKeys(KeySource):
    def __init__(
        self, kernels: Kernels, cache: Cache, key_width: int, value_column: int, value_width: int, /
    ) -> None: ...

class ExpandedKeys(KeySource):
    def __init__(
        self, kernels: Kernels, cache: Cache, to_key: Matrix, to_value: Matrix, /
    ) -> None: ...

class Op: ...

def float_view(rows: Activations, /) -> NDArray[np.float32]: ...

GIVEN_TOKEN: int

class AdapterLinear(Op):
    def __init__(
        self,
        input: Activations,
        stack: Matrix,
        picks: Activations,
        output: Activations,
        adds: bool,
        /,
    ) -> None: ...

class SiluMultiply(Op):
    def __init__(self, gate: Activations, up: Activations, output: Activations, /) -> None: ...

class Embed(Op):
    def __init__(self, slices: Sequence[Matrix], output: Activations, /) -> None: ...

class Combine(Op):
    def __init__(
        self, terms: Sequence[Term], sum: Activations | None, norm: Norm, output: Activations, /
    ) -> None: ...

class Linear(Op):
    @overload
    def __init__(
        self, input: Activations, weight: Matrix, bias: _Floats, output: Activations, /
    ) -> None: ...
    @overload
    def __init__(
        self, input: Activations, weight: Matrix, bias: _Floats, first_column: int, scale: float, /
    ) -> None: ...

class GatedActivation(Op):
    def __init__(
        self,
        input: Activations,
        gate: Matrix,
        gate_bias: _Floats,
        up: Matrix,
        up_bias: _Floats,
        output: Activations,
        /,
    ) -> None: ...

class Route(Op):
    def __init__(self, logits: Activations, rule: RoutingRule, output: Activations, /) -> None: ...

class ExpertExtras:
    def __init__(
        self,
        gate_bias: NDArray[np.float32],
        up_bias: NDArray[np.float32],
        down_bias: NDArray[np.float32],
        slope: float,
        limit: float,
        /,
    ) -> None: ...

class Experts(Op):
    def __init__(
        self,
        input: Activations,
        routes: Activations,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        hidden: Activations,
        output: Activations,
        extras: ExpertExtras = ...,
        /,
    ) -> None: ...

class RopeTable(Op):
    def __init__(
        self, frequencies: _Floats, pairing: Pairing, magnitude: float, output: Activations, /
    ) -> None: ...

class CacheWrite(Op):
    def __init__(self, parts: Sequence[HeadPart], cache: Cache, /) -> None: ...

class HeadLinear(Op):
    def __init__(
        self, input: HeadPart, weights: Matrix, lengths: Lengths, output: Activations, /
    ) -> None: ...

class AttentionExtras:
    def __init__(
        self, window: int, sinks: _Floats, gate: Activations | None, gate_column: int, /
    ) -> None: ...

class Attention(Op):
    def __init__(
        self,
        query: Sequence[HeadPart],
        heads: int,
        scale: float,
        source: KeySource,
        lengths: Lengths,
        partials: Activations,
        output: Activations,
        extras: AttentionExtras = ...,
        /,
    ) -> None: ...

def head_state_bytes(key_width: int, value_width: int, taps: int, /) -> int: ...

class StateSlots:
    def __init__(self, arena: Arena, count: int, /) -> None: ...

class DeltaWeights:
    def __init__(
        self,
        key_heads: Sequence[int],
        convolution: _Floats,
        decay_scales: _Floats,
        decay_biases: _Floats,
        norm: _Floats,
        eps: float,
        /,
    ) -> None: ...

class DeltaNet(Op):
    def __init__(
        self,
        keyed: Sequence[HeadPart],
        valued: Sequence[HeadPart],
        weights: DeltaWeights,
        slots: StateSlots,
        output: Activations,
        /,
    ) -> None: ...

class Phase:
    def __init__(self, teams: Sequence[Sequence[Op]], crosses_teams: bool, /) -> None: ...

class Program:
    def __init__(self, pool: Pool, arenas: Sequence[Arena], phases: Sequence[Phase], /) -> None: ...
    def run(
        self,
        tokens: _Integers,
        offsets: _Integers,
        past: _Integers,
        pages: _Integers,
        outputs: _Integers,
        logits_width: int,
        states: _Integers | None = ...,
        pauses: dict[int, Callable[[], None]] | None = ...,
        /,
    ) -> NDArray[np.float32]: ...
    def take_phase_seconds(self) -> list[float]: ...

def locate_rows(
    tokens: _Integers,
    offsets: _Integers,
    past: _Integers,
    pages: _Integers,
    outputs: _Integers,
    vocabulary: int,
    page_count: int,
    /,
) -> _Integers: ...
def best_logits(logits: NDArray[np.float32], count: int, /) -> tuple[list[int], list[float]]: ...
def likely_tokens(
    logits: NDArray[np.float32], count: int, temperature: float, top_p: float, min_p: float, /
) -> tuple[list[int], list[float]]: ...
def form_of(format: Format, /) -> dict[str, int]: ...
def packed_view(matrix: Matrix, /) -> NDArray[np.uint8]: ...
def codebook_words(codebook: Codebook, /) -> _Integers: ...
def unpack(
    kernels: Kernels,
    format: Format,
    columns: int,
    skipped: int,
    codebook: Codebook | None,
    packed: NDArray[np.uint8],
    /,
) -> NDArray[np.float32]: ...

class ExpertShard:
    def __init__(
        self, team: int, op: Op, input: Activations, routes: Activations, output: Activations, /
    ) -> None: ...

class ExpertQueue:
    def __init__(
        self,
        pool: Pool,
        arenas: Sequence[Arena],
        layers: Sequence[Sequence[ExpertShard]],
        posted: _Integers,
        answered: _Integers,
        inputs: NDArray[np.float32],
        routes: NDArray[np.float32],
        results: NDArray[np.float32],
    ) -> None: ...
    def serve(self, first: int, stop: int, rows: int, patience: float, /) -> int: ...
    def take_busy_seconds(self) -> float: ...

"""What the modules `kernels` and `torch_ops.reference` both give. The latter defines each."""

from typing import Protocol

from torch import Tensor

from runtime.backends.gpu.inputs import Inputs
from runtime.backends.gpu.memory import (
    Cache,
    ExpertRows,
    Fetch,
    Lists,
    Mailbox,
    NormedSum,
    Packed,
    Partials,
    States,
)
from runtime.backends.gpu.spec import HeadPart, Store
from runtime.graph import ops


class KernelSet(Protocol):
    def embed(self, table: Packed, step: Inputs, out: Tensor) -> None: ...

    def combine(
        self,
        terms: list[Tensor],
        factors: tuple[float, ...],
        picks: Inputs | None,
        total: Tensor | None,
        norm: Tensor | None,
        eps: float,
        out: Tensor,
    ) -> None: ...

    def activate(
        self, gate: Tensor, up: Tensor, glu: ops.Glu, out: Tensor, experts: ExpertRows | None = None
    ) -> None: ...

    def hyper_weights(
        self, op: ops.HyperWeights, streams: Tensor, weights: list[Tensor], out: Tensor
    ) -> None: ...

    def mix_streams(
        self, op: ops.WriteStreams | ops.ReadStreams, xs: list[Tensor], out: Tensor
    ) -> None: ...

    def convolve(
        self,
        step: Inputs,
        op: ops.Convolve,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: States,
        out: Tensor,
    ) -> None: ...

    def state_space(
        self,
        step: Inputs,
        op: ops.StateSpace,
        inputs: list[Tensor],
        weights: list[Tensor],
        states: States,
        out: Tensor,
    ) -> None: ...

    def delta_net(
        self,
        step: Inputs,
        op: ops.DeltaNet,
        inputs: list[Tensor],
        weights: list[Tensor],
        states: States,
        work: Tensor,
        out: Tensor,
    ) -> None: ...

    def gemv(
        self,
        x: Tensor,
        weight: Packed,
        out: Tensor,
        store: Store,
        bias: Tensor | None = None,
        picks: Tensor | None = None,
        gate: Packed | None = None,
    ) -> None: ...

    def packed_gemm(
        self,
        x: Tensor,
        weight: Packed,
        out: Tensor,
        store: Store,
        bias: Tensor | None = None,
        lists: Lists | None = None,
        gate: Packed | None = None,
        partials: Partials | None = None,
    ) -> None: ...

    def unpack(self, weight: Packed, scratch: Tensor) -> Tensor: ...

    def gemm(
        self,
        x: Tensor,
        unpacked: Tensor,
        out: Tensor,
        store: Store,
        bias: Tensor | None = None,
        lists: Lists | None = None,
    ) -> None: ...

    def place_heads(
        self,
        step: Inputs,
        query: HeadPart,
        first: HeadPart | None,
        second: HeadPart | None,
        rope: ops.Rope | None,
        frequencies: Tensor | None,
        out: Tensor,
        cache: Cache,
    ) -> None: ...

    def attend(
        self,
        step: Inputs,
        query: Tensor,
        second_query: Tensor | None,
        cache: Cache,
        scale: float,
        scratch: Tensor,
        out: Tensor,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> None: ...

    def expand_latents(self, cache: Cache, pages: Tensor, weights: Tensor, out: Tensor) -> None: ...

    def attend_expanded(
        self,
        query: Tensor,
        second_query: Tensor | None,
        keys: Tensor,
        values: Tensor,
        scale: float,
        out: Tensor,
    ) -> None: ...

    def rotate(
        self, step: Inputs, op: ops.Rotate, x: Tensor, frequencies: Tensor, out: Tensor
    ) -> None: ...

    def write_cache(self, step: Inputs, parts: list[Tensor], cache: Cache) -> None: ...

    def compress(
        self, step: Inputs, op: ops.Compress, raw: Cache, bias: Tensor | None, out: Tensor
    ) -> None: ...

    def index_scores(
        self,
        step: Inputs,
        op: ops.Select,
        query: Tensor,
        weights: Tensor | None,
        keys: Cache,
        first_row: int,
        out: Tensor,
    ) -> None: ...

    def choose(self, op: ops.Select, scores: Tensor, positions: Tensor, out: Tensor) -> None: ...

    def attend_listed(
        self,
        steps: list[Inputs],
        op: ops.Attend | ops.AttendLatent,
        queries: list[Tensor],
        caches: list[Cache],
        choices: Tensor | None,
        scratch: Tensor,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None: ...

    def route(
        self,
        logits: Tensor,
        rule: ops.Route,
        bias: Tensor | None,
        residency_of: Tensor,
        picks: Tensor,
        live: Tensor,
        routes: Tensor,
        indices: Tensor,
    ) -> None: ...

    def list_choices(self, indices: Tensor, lists: Tensor, lengths: Tensor) -> None: ...

    def post(
        self,
        x: Tensor,
        routes: Tensor,
        indices: Tensor,
        on_device: int,
        mailbox: Mailbox,
        ticket: int,
        fetch: Fetch | None = None,
    ) -> None: ...

    def post_guesses(
        self, routes: Tensor, indices: Tensor, on_device: int, words: Tensor
    ) -> None: ...

    def fetch_experts(
        self, sources: list[Tensor], routes: Tensor, places: Tensor, targets: list[Tensor]
    ) -> None: ...

    def gather_experts(
        self, sources: list[Tensor], experts: Tensor, targets: list[Tensor]
    ) -> None: ...

    def collect(
        self,
        products: Tensor,
        routes: Tensor,
        indices: Tensor,
        on_device: int,
        mailbox: Mailbox | None,
        ticket: int,
        out: Tensor,
        then: NormedSum | None = None,
    ) -> None: ...

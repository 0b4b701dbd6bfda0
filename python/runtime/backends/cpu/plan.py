"""Where a model's memory will go, node by node, worked out from its header alone."""

from bisect import bisect_left
from dataclasses import astuple, dataclass

from runtime import _native
from runtime.backends.common.hardware import select_kernels
from runtime.backends.common.options import MAX_CONTEXT, BackendOptions
from runtime.backends.cpu.lowering import lower
from runtime.errors import ModelError
from runtime.graph import Graph
from runtime.graph.passes.shards import Shards
from runtime.graph.passes.tensor_parallel import shard
from runtime.machine import read_machine

_DEFAULT_CHUNK = 512
_LONGEST_DEFAULT_CHUNK = 2048
_ROWS_PER_EXPERT = 64  # with fewer, reading and unpacking an expert is much of its time
_SHORTEST_CONTEXT = 256  # below this, cutting the default is no help
_WORKER_SCRATCH = 4 << 20
_CACHE_SHARE = 0.9  # of the memory left, so that a full default cache does not starve the host
_MIN_STATES, _MAX_STATES = 4, 32


def states_that_fit(slot_bytes: int, spare: int) -> int:
    """Recurrent states take up to a quarter of the memory that the weights leave."""
    return slot_bytes and max(_MIN_STATES, min(_MAX_STATES, spare // 4 // slot_bytes))


def rows_to_fill_experts(graph: Graph) -> float:
    """The tokens of a step at which each weight gets enough rows to be worth reading."""
    return _ROWS_PER_EXPERT / min((share for _, share in graph.weights_per_token()), default=1)


def size_text(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


@dataclass(frozen=True)
class Usage:
    """Bytes."""

    weights: int
    cache: int
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working

    def __str__(self) -> str:
        weights, cache, working = map(size_text, astuple(self))
        return f"{size_text(self.total)} (weights {weights}, cache {cache}, working {working})"


class MemoryPlan:
    def __init__(self, graph: Graph, options: BackendOptions) -> None:
        context, chunk, tensor_parallel = options.context, options.chunk, options.tensor_parallel
        self.cache_type = _native.CacheType[options.kv_type.upper()]
        self.kernels = select_kernels()
        if options.deterministic:
            self.kernels = _native.deterministic_kernels(self.kernels)
        self.machine = options.machine or read_machine()
        self.teams = self.machine.plan_teams(options.threads, tensor_parallel)
        self.shards = Shards(tensor_parallel or len(self.teams), len(self.teams))
        self.spec = lower(shard(graph, self.shards), self.kernels, options.deterministic)
        self.buffer_owners = self.spec.share_buffers()

        self._weights = [0] * len(self.teams)
        for part in self.spec.slices:
            self._weights[part.team] += part.nbytes
        self._per_token = [0] * len(self.teams)
        for cache in self.spec.caches:
            self._per_token[cache.team] += cache.bytes_per_token(self.cache_type)
        self._per_state = [0] * len(self.teams)
        for states in self.spec.states:
            self._per_state[states.team] += states.slot_bytes
        spare = self.machine.available_memory - sum(self._weights)
        self.state_count = states_that_fit(sum(self._per_state), spare)
        self._buffers = set(self.buffer_owners.values())

        longest = context or min(graph.context_length, MAX_CONTEXT)
        self.chunk = min(chunk or _DEFAULT_CHUNK, longest)
        self.context = context or self._longest_that_fits(longest)
        if chunk is None:
            self._lengthen_chunk(graph)

    @property
    def page_count(self) -> int:
        return -(-self.context // _native.PAGE_TOKENS)

    def by_team(self, context: int | None = None) -> list[Usage]:
        context = context or self.context
        working = [len(team.workers) * _WORKER_SCRATCH for team in self.teams]
        for buffer in self._buffers:
            working[buffer.team] += buffer.capacity(self.chunk, context) * buffer.row_bytes
        caches = [
            context * token + self.state_count * state
            for token, state in zip(self._per_token, self._per_state, strict=True)
        ]
        return [Usage(*sizes) for sizes in zip(self._weights, caches, working, strict=True)]

    def total(self, context: int | None = None) -> Usage:
        return Usage(*map(sum, zip(*map(astuple, self.by_team(context)), strict=True)))

    def check(self) -> None:
        """Raises ModelError if the model does not fit."""
        for place, usage, available in self._places(self.context):
            if usage.total <= available:
                continue
            if usage.total - usage.cache < available:
                advice = "use a shorter context (-c) or --kv-type q8_0"
            elif self.total().total <= self.machine.available_memory:
                advice = "--tensor-parallel 1 lets it spill to other nodes"
            else:
                advice = "use a smaller quantization"
            raise ModelError(
                f"the model needs {usage} {place} with a context of {self.context}, "
                f"but {size_text(available)} is available; {advice}"
            )

    def lines(self) -> list[str]:
        shards = f"{self.shards.count} shard" + "s" * (self.shards.count > 1)
        return [f"context {self.context}, chunk {self.chunk}, {shards}"] + [
            f"{usage} {place}, of {size_text(available)} available"
            for place, usage, available in self._places(self.context)
        ]

    def _places(self, context: int) -> list[tuple[str, Usage, int]]:
        places = [("in all", self.total(context), self.machine.available_memory)]
        for index, (team, usage) in enumerate(zip(self.teams, self.by_team(context), strict=True)):
            if len(self.teams) > 1 or team.node is not None:
                name = f"node group {index}" if team.node is None else f"node {team.node}"
                places.append((f"on {name}", usage, team.available_memory))
        return places

    def _is_tight(self, context: int) -> bool:
        return any(
            usage.cache + usage.working > _CACHE_SHARE * (available - usage.weights)
            for _, usage, available in self._places(context)
        )

    def _lengthen_chunk(self, graph: Graph) -> None:
        """For the experts' sake, and only into memory that the context leaves."""
        wanted, most = rows_to_fill_experts(graph), min(self.context, _LONGEST_DEFAULT_CHUNK)
        while self.chunk < wanted and 2 * self.chunk <= most:
            self.chunk *= 2
            if self._is_tight(self.context):
                self.chunk //= 2
                return

    def _longest_that_fits(self, longest: int) -> int:
        if not self._is_tight(longest):
            return longest
        lengths = range(_SHORTEST_CONTEXT, longest, _SHORTEST_CONTEXT)
        fitting = bisect_left(lengths, True, key=self._is_tight)
        return lengths[fitting - 1] if fitting else min(longest, _SHORTEST_CONTEXT)

"""Where a model's memory will go, node by node, worked out from its header alone."""

from collections import Counter
from dataclasses import astuple, dataclass
from functools import partial

from runtime import _native
from runtime.backends.common.hardware import select_kernels
from runtime.backends.common.late import room
from runtime.backends.common.options import MAX_CONTEXT, BackendOptions
from runtime.backends.common.pools import (
    SHORTEST,
    context_text,
    most_that_fits,
    pages_for,
    plan_pools,
)
from runtime.backends.cpu.lowering import lower
from runtime.errors import ModelError
from runtime.graph import Graph
from runtime.graph.backend import Pool
from runtime.graph.passes.rows import window_lookbacks
from runtime.graph.passes.tensor_parallel import plan_shards, shard
from runtime.machine import Machine

_DEFAULT_CHUNK = 512
_LONGEST_DEFAULT_CHUNK = 2048
_ROWS_PER_EXPERT = 64  # with fewer, reading and unpacking an expert is much of its time
_WORKER_SCRATCH = 9 << 20
# Of the memory that the weights leave. Past prompts fill a default cache in time, which must not
# starve the host.
_SHARE_FOR_ONE_SEQUENCE, _SHARE_FOR_SEVERAL = 0.9, 0.5
# Of what the dense weights leave, when the rest decides how many experts stay on disk.
_SHARE_FOR_CACHE, _SHARE_FOR_WORKING = 1 / 8, 1 / 4
_USEFUL_CONTEXT = 4096
_MIN_STATES, _MAX_STATES = 4, 32


def states_that_fit(slot_bytes: int, spare: int) -> int:
    """Recurrent states take up to a quarter of the memory that the weights leave."""
    return slot_bytes and max(_MIN_STATES, min(_MAX_STATES, spare // 4 // slot_bytes))


def rows_to_fill_experts(graph: Graph) -> float:
    """The tokens of a step at which each weight gets enough rows to be worth reading."""
    return _ROWS_PER_EXPERT / min((share for _, share in graph.weights_per_token()), default=1)


def size_text(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


def available_text(nbytes: int, machine: Machine) -> str:
    text = f"{size_text(nbytes)} is available"
    return f"{text} within --memory {machine.limit / 2**30:.3g}" if machine.limit else text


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
    """The cache holds `capacity` tokens, of which one sequence may have `context`."""

    def __init__(self, graph: Graph, options: BackendOptions) -> None:
        chunk, tensor_parallel = options.chunk, options.tensor_parallel
        self.cache_type = _native.CacheType[options.kv_type.upper()]
        self.kernels = select_kernels()
        if options.deterministic:
            self.kernels = _native.deterministic_kernels(self.kernels)
        self.machine = options.usable_machine()
        self.reserved = 0 if options.machine else options.reserve  # left out of its memory
        self.teams = self.machine.plan_teams(options.threads, tensor_parallel)
        self.shards = plan_shards(graph, tensor_parallel or len(self.teams), len(self.teams))
        self.spec = lower(shard(graph, self.shards), self.kernels, options.deterministic)
        self.buffer_owners = self.spec.share_buffers(len(self.teams))

        self._weights = [0] * len(self.teams)
        for part in self.spec.slices:
            self._weights[part.team] += part.nbytes
        self._sequences, self._lookbacks = options.max_sequences, window_lookbacks(graph)
        self._per_token = [Counter[int]() for _ in self.teams]  # by window
        for cache in self.spec.caches:
            self._per_token[cache.team][cache.window] += cache.bytes_per_token(self.cache_type)
        self._per_state = [0] * len(self.teams)
        for states in self.spec.states:
            self._per_state[states.team] += states.slot_bytes
        spare = self.machine.available_memory - sum(self._weights)
        self.state_count = states_that_fit(sum(self._per_state), spare)
        self._buffers = set(self.buffer_owners.values())
        self.expert_layers = room.layers_of(shard.stacks for shard in self.spec.experts)
        self.slots: list[room.SlotClass] = []  # none if memory holds every expert

        limit = options.sequence_limit(graph)
        self.chunk = min(chunk or _DEFAULT_CHUNK, options.context or limit)
        self.capacity = options.asked_capacity or most_that_fits(SHORTEST, limit, self._fits)
        if chunk is None:
            self._lengthen_chunk(graph)
        if options.context is None:
            for_all = options.max_sequences * pages_for(limit) * _native.PAGE_TOKENS
            fits = partial(self._fits, share=_SHARE_FOR_SEVERAL)
            self.capacity = most_that_fits(self.capacity, min(for_all, MAX_CONTEXT), fits)
        if self.expert_layers and self.total().total > self.machine.available_memory:
            self._leave_experts_on_disk(options, limit)
        self.context = min(limit, self.capacity)

    @property
    def pools(self) -> list[Pool]:
        return self._pools(self.capacity)

    @property
    def share_on_disk(self) -> float:
        return room.share_on_disk(self.slots)

    def by_team(self, capacity: int | None = None) -> list[Usage]:
        capacity = capacity or self.capacity
        working = [len(team.workers) * _WORKER_SCRATCH for team in self.teams]
        for index, team in enumerate(self.teams if self.slots else ()):
            working[index] += room.working_bytes(team, self.expert_layers, len(self.teams))
        for buffer in self._buffers:
            rows = buffer.capacity(self.chunk, capacity, len(self.teams[buffer.team].workers))
            working[buffer.team] += rows * buffer.row_bytes
        tokens = {pool.window: pool.pages * _native.PAGE_TOKENS for pool in self._pools(capacity)}
        caches = [
            sum(tokens[window] * size for window, size in token.items()) + self.state_count * state
            for token, state in zip(self._per_token, self._per_state, strict=True)
        ]
        return [Usage(*sizes) for sizes in zip(self._weights, caches, working, strict=True)]

    def total(self, capacity: int | None = None) -> Usage:
        return Usage(*map(sum, zip(*map(astuple, self.by_team(capacity)), strict=True)))

    def check(self) -> None:
        """Raises ModelError if the model does not fit."""
        for place, usage, available in self._places(self.capacity):
            if usage.total <= available:
                continue
            if usage.total - usage.cache < available:
                advice = "use a shorter context (-c) or --kv-type q8_0"
            elif self.total().total <= self.machine.available_memory:
                advice = "--tensor-parallel 1 lets it spill to other nodes"
            else:
                advice = "use a smaller quantization"
            on_disk = " and its experts on disk" * bool(self.slots)
            raise ModelError(
                f"the model needs {usage} {place} with a cache of {self.capacity} tokens{on_disk}, "
                f"but {available_text(available, self.machine)}; {advice}"
            )

    def lines(self) -> list[str]:
        shards = f"{self.shards.count} shard" + "s" * (self.shards.count > 1)
        return [f"{context_text(self.context, self.capacity)}, chunk {self.chunk}, {shards}"] + [
            f"{usage} {place}, of {size_text(available)} available"
            for place, usage, available in self._places(self.capacity)
        ]

    def _pools(self, capacity: int) -> list[Pool]:
        return plan_pools(
            sum(self._per_token, Counter[int]()),
            capacity,
            self.chunk,
            self._sequences,
            self._lookbacks,
        )

    def _places(self, capacity: int) -> list[tuple[str, Usage, int]]:
        places = [("in all", self.total(capacity), self.machine.available_memory)]
        for index, (team, usage) in enumerate(zip(self.teams, self.by_team(capacity), strict=True)):
            if len(self.teams) > 1 or team.node is not None:
                name = f"node group {index}" if team.node is None else f"node {team.node}"
                places.append((f"on {name}", usage, team.available_memory))
        return places

    def _fits(self, capacity: int, share: float = _SHARE_FOR_ONE_SEQUENCE) -> bool:
        return all(
            usage.cache + usage.working <= share * (available - usage.weights)
            for _, usage, available in self._places(capacity)
        )

    def _leave_experts_on_disk(self, options: BackendOptions, limit: int) -> None:
        """Sizes the cache and the chunk anew, and gives all that they leave to slots."""
        dense, teams = self._weights.copy(), len(self.teams)
        for part in {part for layer in self.expert_layers for part in layer}:
            dense[part.team] -= part.nbytes
        by_phase = {(shard.phase, shard.stacks[0].weight) for shard in self.spec.experts}
        at_once = max(Counter(phase for phase, _ in by_phase).values())
        fillable = self.machine.fillable_memory / max(1, self.machine.available_memory)

        def fits(slot_bytes: list[int]) -> bool:
            self._weights = [a + b for a, b in zip(dense, slot_bytes, strict=True)]
            places = self._places(self.capacity)
            return all(usage.total <= fillable * available for _, usage, available in places)

        fewest = room.plan_slots(self.expert_layers, teams, lambda _: False, at_once)
        if not room.share_on_disk(fewest):
            return
        self.slots = fewest
        affordable = (self.total().total - self.machine.fillable_memory) / 2
        for each in self.spec.experts:  # the next layer's router reads them
            each.inputs.encodings.add(_native.Encoding.F32)
        self.buffer_owners = self.spec.share_buffers(teams)
        self._buffers = set(self.buffer_owners.values())

        spare = self.machine.fillable_memory - sum(dense) - sum(room.bytes_by_team(fewest))
        self.state_count = states_that_fit(sum(self._per_state), spare // 4)
        # A model that nearly fits must not lose many more experts to a long context or chunk.
        useful = self.total(min(limit, _USEFUL_CONTEXT)).cache
        for_cache = min(_SHARE_FOR_CACHE * spare, max(useful, affordable))
        self.capacity = options.asked_capacity or most_that_fits(
            SHORTEST, limit, lambda tokens: self.total(tokens).cache <= for_cache
        )
        self.chunk = min(options.chunk or SHORTEST, self.capacity)
        short = self.total()
        left = spare - short.cache - short.working
        most = short.working + min(_SHARE_FOR_WORKING * left, affordable)
        while not options.chunk and self.chunk < min(self.capacity, room.LONGEST_CHUNK):
            shorter, self.chunk = self.chunk, min(2 * self.chunk, self.capacity)
            if self.total().working + self.total().cache - short.cache > most:
                self.chunk = shorter
                break
        self.slots = room.plan_slots(self.expert_layers, teams, fits, at_once)
        fits(room.bytes_by_team(self.slots))

    def _lengthen_chunk(self, graph: Graph) -> None:
        """For the experts' sake, and only into memory that one sequence leaves."""
        # Tiles multiply faster, so unpacking an expert takes more rows to repay.
        factor = 2 if self.kernels.name == "amx" else 1
        wanted = factor * rows_to_fill_experts(graph)
        most = min(self.capacity, factor * _LONGEST_DEFAULT_CHUNK)
        while self.chunk < wanted and 2 * self.chunk <= most:
            self.chunk *= 2
            if not self._fits(self.capacity):
                self.chunk //= 2
                return

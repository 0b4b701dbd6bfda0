"""What goes on the GPU, worked out from a model's header alone.

In order: every weight but the routed experts, working memory, room to stream a layer's experts
through, the cache, and then as many experts as still fit. A default cache takes at most half of
what is left for it and those experts. A step too long to be recorded borrows the rest of its
working memory from the resident experts, and then from streaming.
"""

from collections import Counter
from dataclasses import dataclass

from runtime import _native
from runtime.backends.common.late.room import (
    SlotClass,
    Stacks,
    bytes_by_team,
    layers_of,
    plan_slots,
    share_on_disk,
)
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pools import SHORTEST, context_text, most_that_fits, plan_pools
from runtime.backends.common.slices import Slice, padded
from runtime.backends.cpu.plan import MemoryPlan, available_text, size_text, states_that_fit
from runtime.backends.gpu.lowering.program import lower
from runtime.backends.gpu.sizes import (
    ALIGNMENT,
    aligned,
    host_working_bytes,
    largest_unpacked_expert,
    scratch_bytes,
)
from runtime.backends.gpu.spec import (
    FEW_ROWS,
    MAX_RECORDINGS,
    RECORDED_PROMPTS,
    CachePages,
    Stack,
    StateSlots,
    Vector,
)
from runtime.errors import ModelError
from runtime.graph import Graph, ops
from runtime.graph.backend import Pool
from runtime.graph.passes.rows import window_lookbacks
from runtime.graph.passes.shards import Shards
from runtime.graph.passes.tensor_parallel import experts_part

_DEFAULT_CHUNK, _LONGEST_CHUNK = 4096, 32768
_OPERATIONS_PER_STREAMED_BYTE = 6000  # that a card does while its link brings one
_CONTEXT_BEFORE_WHOLE = 8192  # a default context is cut this far if the whole model then fits
_CONTEXT_BEFORE_EXPERTS = 32768  # and only this far for the experts' sake: agents need as much
_STREAMING_SHARE = 1 / 16  # of the absent experts: the most that its room may add to them
_SMALL_RING = 512 << 20  # is always affordable; smaller groups would take too many launches
_MAX_SCRATCH = 512 << 20
_RECORDED_BYTES = 5 << 10  # for an instruction of two kernels, in the driver's memory


@dataclass(frozen=True)
class Card:
    name: str
    free: int  # bytes
    overhead: int  # what the driver takes for a process: its context, kernels and graphs

    def budget(self, options: BackendOptions) -> int:
        return min(self.free, int(options.gpu_memory * 2**30)) if options.gpu_memory else self.free


def expert_slices(op: ops.Experts, shards: Shards) -> list[tuple[Slice, ...]]:
    """Any gate, then up and down, of each shard."""
    parts = [(team, experts_part(op, inner)) for team, inner in shards.columns(op.down.columns)]
    return [tuple(Slice.of(stack, team) for stack in part.stacks) for team, part in parts]


class HybridPlan:
    """`resident_share` caps the experts kept on the GPU."""

    def __init__(
        self,
        graph: Graph,
        card: Card,
        options: BackendOptions,
        *,
        resident_share: float = 1.0,
    ) -> None:
        self.host = MemoryPlan(graph, options)  # forms the teams
        self.experts_late = options.experts_late
        self.slots: list[SlotClass] = []  # none if the host holds every expert
        self.card, self.graph, self.vocab_size = card, graph, graph.vocab_size
        self.budget = card.budget(options)
        self.quantized_cache = self.host.cache_type is _native.CacheType.Q8_0
        self.spec = spec = lower(graph)
        self.buffer_offsets, self.row_bytes = spec.lay_out_buffers()
        self.counts = [op.route.logits.width for op in spec.experts]
        self._weights = sum(aligned(x.nbytes) for x in spec.every(Stack) + spec.every(Vector))
        self._sequences, self._lookbacks = options.max_sequences, window_lookbacks(graph)
        self._token_bytes = Counter[int]()  # by window
        for cache in spec.every(CachePages):
            self._token_bytes[cache.window] += cache.bytes_per_token(self.quantized_cache)

        spare = self.budget - card.overhead - self._weights
        # The cache's bounds. Unlike the host's, its memory is taken whether it is used or not.
        limit, asked = options.sequence_limit(graph), options.asked_capacity
        most = options.context or max(limit, min(graph.context_length, self._sequences * limit))
        least = asked or min(SHORTEST, most)
        self.chunk = self._chunk(options.chunk, most, spare // 4)
        self.scratch = self._scratch(min(_MAX_SCRATCH, spare // 16), most)
        self.logit_rows = min(FEW_ROWS, self.chunk)
        self._working = self.chunk * self.row_bytes + self.scratch + self._small_tables()
        self._working += 4 * self.logit_rows * padded(spec.head.width)
        rows = self.chunk + min(self.chunk, RECORDED_PROMPTS[-1])  # recordings keep their own
        self.temporary_bytes = spec.temporary_bytes + rows * spec.temporary_row_bytes
        self.temporary_bytes += MAX_RECORDINGS * len(spec.body) * _RECORDED_BYTES
        self.short_chunk, self.working_bytes = self.chunk, self.chunk * self.row_bytes
        self._owned_rows = self.chunk  # whose working memory is never borrowed
        self._working += self.temporary_bytes
        slots = spec.every(StateSlots)
        slot_bytes = sum(states.slot_bytes for states in slots)
        self.state_count = states_that_fit(slot_bytes, spare - self._working)
        self._states = (self.state_count + 1) * slot_bytes + 3 * ALIGNMENT * len(slots)
        spare -= self._working + self._states

        self._cut_experts(Shards(1, 1))
        short_cache = self._cache_bytes(max(least, min(most, _CONTEXT_BEFORE_WHOLE)))
        self.is_whole = not self.counts or (
            resident_share == 1 and self._bytes_of(self.counts) + short_cache <= spare
        )
        if self.is_whole:
            self.resident, self.group_size, self.ring_slots = self.counts, 0, 0
            self.capacity = self._tokens_in(least, most, spare - self._bytes_of(self.counts))
        else:
            self._cut_experts(self.host.shards)
            self.group_size = min(max(self.counts), self.scratch // largest_unpacked_expert(spec))
            ring_room = spare - self._cache_bytes(asked) if asked else spare // 4
            ring_room = min(ring_room, max(_SMALL_RING, self._affordable(spare, resident_share)))
            while self.group_size > 1 and 2 * self.slot_bytes > ring_room:
                self.group_size //= 2
            useful = max(least, min(most, _CONTEXT_BEFORE_EXPERTS))
            least = self._tokens_in(least, useful, spare - 2 * self.slot_bytes)
            rest = spare - max(2, self._slots_in_layer()) * self.slot_bytes
            self.capacity = self._tokens_in(least, most, rest // 2)
            # Experts on disk do not stream, so no step outgrows the CPU or borrows their room.
            streams = not self._leave_on_disk()
            if streams and not options.chunk:
                spare -= self._lengthen_chunk(spare, min(limit, self.capacity), resident_share)
            room = spare - self._cache_bytes(self.capacity)
            self._place_experts(room + (streams and self._give_up_rows(room)), resident_share)
            self._cover_long_steps()
        self.context = min(limit, self.capacity)
        self.chunk = min(self.chunk, self.capacity)
        self.short_chunk = min(self.short_chunk, self.capacity)

    def rows_for(self, rows: int) -> int:
        """That the working memory is laid out for, in a step of so many."""
        return min(self.chunk, self._owned_rows << ((rows - 1) // self._owned_rows).bit_length())

    def lent_bytes(self, rows: int) -> int:
        """Of the experts' room, which follows the working memory."""
        return max(0, self.rows_for(rows) * self.row_bytes - self.working_bytes)

    @property
    def expert_room(self) -> int:
        """For the resident and the streamed experts, with the padding between their matrices."""
        if self.is_whole:
            return 0
        padding = 3 * ALIGNMENT * sum(map(len, self.slices))
        return self._bytes_of(self.resident) + self.ring_slots * self.slot_bytes + padding

    @property
    def pools(self) -> list[Pool]:
        return plan_pools(
            self._token_bytes, self.capacity, self.chunk, self._sequences, self._lookbacks
        )

    @property
    def slot_bytes(self) -> int:
        """Room for one shard of a group of streamed experts."""
        sizes = (
            sum(aligned(self.group_size * part.nbytes // len(part.matrices)) for part in shard)
            for shards in self.slices
            for shard in shards
        )
        return max(sizes, default=0)

    @property
    def usage(self) -> dict[str, int]:
        """Bytes of GPU memory."""
        return {
            "weights": self._weights,
            "experts": self._bytes_of(self.resident),
            "cache": self._cache_bytes(self.capacity),
            "states": self._states,  # with a spare slot, like the cache's spare page
            "streaming": self.ring_slots * self.slot_bytes,
            "working": self._working,
            "driver": self.card.overhead,
        }

    @property
    def total(self) -> int:
        return sum(self.usage.values())

    @property
    def host_bytes(self) -> int:
        """The host keeps every expert if it can, so that any can leave the GPU."""
        if self.slots:
            return sum(bytes_by_team(self.slots)) + host_working_bytes(
                self.host, self.spec.experts, self.short_chunk
            )
        return self.wanted_host_bytes

    @property
    def wanted_host_bytes(self) -> int:
        return 0 if self.is_whole else self._bytes_of(self.counts)

    @property
    def share_on_disk(self) -> float:
        return share_on_disk(self.slots, sum(self.resident))

    @property
    def expert_layers(self) -> list[Stacks]:
        return layers_of(shard for layer in self.slices for shard in layer)

    @property
    def host_bytes_per_token(self) -> float:
        """What the CPU reads in decode, if the routers favour no expert."""
        layers = zip(self.spec.experts, self.resident, self.expert_bytes, strict=True)
        return sum(
            op.route.top_k * size * (1 - n / op.route.logits.width) for op, n, size in layers
        )

    @property
    def fits(self) -> bool:
        return self.total <= self.budget

    def check_gpu(self) -> None:
        if not self.fits:
            shorter = self.total - self.usage["cache"] < self.budget
            advice = "a shorter context (-c), --kv-type q8_0" if shorter else "more GPU memory"
            raise ModelError(
                f"the model needs {self._usage_text()} on the GPU with a cache of "
                f"{self.capacity} tokens, but {size_text(self.budget)} is available; "
                f"use {advice} or --device cpu"
            )

    def check(self) -> None:
        """Raises ModelError if the model does not fit."""
        self.check_gpu()
        machine = self.host.machine
        if self.host_bytes > machine.available_memory:
            raise ModelError(
                f"the model's experts need {size_text(self.host_bytes)} of host memory even if they"
                f" stay on disk, but {available_text(machine.available_memory, machine)}; "
                "use a smaller quantization"
            )

    def placement(self) -> str:
        if self.is_whole:
            return "the whole model on the GPU"
        return f"{sum(self.resident)} of {sum(self.counts)} experts on the GPU"

    def lines(self) -> list[str]:
        available = size_text(self.host.machine.available_memory)
        return [
            f"{context_text(self.context, self.capacity)}, chunk {self.chunk}, {self.placement()}",
            f"{self._usage_text()} on {self.card.name}, of {size_text(self.budget)} available",
            f"{size_text(self.host_bytes)} of experts in host memory, of {available} available",
        ]

    def _usage_text(self) -> str:
        parts = (f"{name} {size_text(size)}" for name, size in self.usage.items() if size)
        return f"{size_text(self.total)} ({', '.join(parts)})"

    def _chunk(self, wanted: int | None, longest: int, room: int) -> int:
        chunk = wanted or _DEFAULT_CHUNK
        while not wanted and chunk > SHORTEST and chunk * self.row_bytes > room:
            chunk //= 2
        return min(chunk, longest)

    def _scratch(self, room: int, longest: int) -> int:
        return scratch_bytes(self.graph, self.spec, room, longest)

    def _small_tables(self) -> int:
        """Ranks and counts of experts, codebooks, and the padding between allocations."""
        layers = len(self.spec.every(CachePages)) + len(self.counts) * self.host.shards.count
        return 16 * (len(self.counts) + 1) * max(self.counts, default=0) + 1024 * layers + (1 << 18)

    def _cache_bytes(self, capacity: int) -> int:
        """With a spare page in each pool, which the padding rows of a captured step write to."""
        pools = plan_pools(
            self._token_bytes, capacity, self.chunk, self._sequences, self._lookbacks
        )
        return _native.PAGE_TOKENS * sum((p.pages + 1) * self._token_bytes[p.window] for p in pools)

    def _tokens_in(self, least: int, most: int, room: int) -> int:
        return most_that_fits(least, most, lambda tokens: self._cache_bytes(tokens) <= room)

    def _slots_in_layer(self) -> int:
        return -(-max(self.counts) // self.group_size) * max(map(len, self.slices))

    def _cut_experts(self, shards: Shards) -> None:
        self.slices = [expert_slices(op, shards) for op in self.spec.experts]
        self.expert_bytes = [
            sum(part.nbytes for shard in layer for part in shard) // count
            for layer, count in zip(self.slices, self.counts, strict=True)
        ]

    def _leave_on_disk(self) -> bool:
        """Plans slots if the host cannot hold every expert, and says whether it did."""
        machine, teams = self.host.machine, len(self.host.teams)
        if self.host_bytes > machine.available_memory:
            room = machine.fillable_memory - host_working_bytes(
                self.host, self.spec.experts, self.short_chunk
            )
            self.slots = plan_slots(self.expert_layers, teams, lambda sizes: sum(sizes) <= room)
        return bool(self.slots)

    def _bytes_of(self, counts: list[int]) -> int:
        return sum(count * size for count, size in zip(counts, self.expert_bytes, strict=True))

    def _kept_for_streaming(self) -> int:
        """Bytes that are never lent: enough for the link to go on while a layer attends."""
        return max(2, self._slots_in_layer() // 4) * self.slot_bytes

    def _lengthen_chunk(self, spare: int, longest: int, most_share: float) -> int:
        """Doubles it until its arithmetic hides the streaming. Returns what that takes for good."""
        cache, all_experts = self._cache_bytes(self.capacity), self._bytes_of(self.counts)
        room, temporaries = spare - cache, 0
        absent = all_experts - min(most_share * all_experts, room - self._kept_for_streaming())
        operations = sum(2 * w.rows * w.columns * n for w, n in self.graph.weights_per_token())
        wanted = min(_LONGEST_CHUNK, longest, _OPERATIONS_PER_STREAMED_BYTE * absent / operations)
        while self.chunk < wanted:
            shorter, self.chunk = self.chunk, min(2 * self.chunk, longest)
            rows = self.chunk - self.short_chunk
            # Torch's temporaries and the pools of windows grow too, and cannot be borrowed.
            cost = rows * self.spec.temporary_row_bytes + self._cache_bytes(self.capacity) - cache
            if 8 * cost > room or cost + rows * self.row_bytes > room - self._kept_for_streaming():
                self.chunk = shorter
                break
            temporaries = rows * self.spec.temporary_row_bytes
        self.temporary_bytes += temporaries
        self._working += temporaries
        return temporaries

    def _give_up_rows(self, room: int) -> int:
        """Leaves to the experts the working memory that only a long step needs, and counts it."""
        if room < self._kept_for_streaming():
            return 0
        self._owned_rows = min(self.short_chunk, RECORDED_PROMPTS[-1])
        freed = (self.short_chunk - self._owned_rows) * self.row_bytes // ALIGNMENT * ALIGNMENT
        self.working_bytes -= freed
        self._working -= freed
        return freed

    def _affordable(self, room: int, most_share: float) -> int:
        """Of the experts' room, what streaming can have at little cost to decode."""
        experts = self._bytes_of(self.counts)
        return int(max(room - most_share * experts, _STREAMING_SHARE * (experts - room)))

    def _cover_long_steps(self) -> None:
        """Adds to the working memory what the longest step cannot borrow."""
        lendable = self._bytes_of(self.resident) + self.ring_slots * self.slot_bytes
        lendable = max(0, lendable - self._kept_for_streaming())
        lacking = aligned(max(0, self.chunk * self.row_bytes - self.working_bytes - lendable))
        self.working_bytes += lacking
        self._working += lacking

    def _place_experts(self, room: int, most_share: float) -> None:
        layer_slots, fitting = self._slots_in_layer(), room // self.slot_bytes
        wanted = max(min(layer_slots, fitting), min(2 * layer_slots, fitting // 2))
        affordable = self._affordable(room, most_share) // self.slot_bytes
        self.ring_slots = max(2, min(wanted, affordable))
        room = max(0, room - self.ring_slots * self.slot_bytes)
        share = min(most_share, room / self._bytes_of(self.counts))
        self.resident = [int(share * count) for count in self.counts]
        room -= self._bytes_of(self.resident)
        for layer, size in enumerate(self.expert_bytes):
            if size <= room and self.resident[layer] + 1 <= most_share * self.counts[layer]:
                self.resident[layer] += 1
                room -= size

"""How many experts memory holds when not all fit, from the header alone.

A slot holds one expert: on each team, that team's part of its gate, up and down. Layers whose
experts are equally large share a class of slots.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from runtime.backends.common.disk import read_rate
from runtime.backends.common.readers import READER_BYTES, reader_count
from runtime.backends.common.slices import Slice
from runtime.graph import Graph, ops
from runtime.machine import Team

# Every shard's stacks of one layer.
Stacks = tuple[Slice, ...]

LONGEST_CHUNK = 4096  # by default. Each chunk of a prompt reads the absent experts once.
_GROWTH_BYTES = 40 << 20  # of the interpreter, once requests come
_CONVERSION_BYTES = 8 << 20  # of a reader that quantizes or rearranges what it reads
_CACHE_LINE = 64
_SHARE_STEPS = 24


@dataclass(frozen=True)
class SlotClass:
    layers: tuple[Stacks, ...]
    sizes: tuple[int, ...]  # of a slot, on each team
    count: int

    @property
    def experts(self) -> int:
        return sum(map(expert_count, self.layers))


def expert_count(layer: Stacks) -> int:
    return len(layer[0].matrices)


def layers_of(shards: Iterable[Stacks]) -> list[Stacks]:
    """Joins the shards of the same weights."""
    layers: dict[object, dict[Slice, None]] = defaultdict(dict)
    for stacks in shards:
        layers[tuple(map(attrgetter("weight"), stacks))] |= dict.fromkeys(stacks)
    return list(map(tuple, layers.values()))


def slot_layout(layer: Stacks, teams: int) -> tuple[list[int], tuple[int, ...]]:
    """Each stack's offset in its team's part of a slot, and the size of each team's part."""
    offsets, ends = [], [0] * teams
    for part in layer:
        offsets.append(ends[part.team])
        ends[part.team] += -(-part.nbytes // (len(part.matrices) * _CACHE_LINE)) * _CACHE_LINE
    return offsets, tuple(ends)


def bytes_by_team(classes: Sequence[SlotClass]) -> list[int]:
    parts = ([each.count * size for size in each.sizes] for each in classes)
    return list(map(sum, zip(*parts, strict=True)))


def share_on_disk(classes: Sequence[SlotClass], elsewhere: int = 0) -> float:
    """Of the experts, of which a device holds `elsewhere`."""
    held = elsewhere + sum(each.count for each in classes)
    return max(0, 1 - held / sum(each.experts for each in classes)) if classes else 0


def outlook(graph: Graph, share: float, *, measures: bool = True) -> list[str]:
    """A line on the share that stays on disk and, by a few reads, the speed that this allows."""
    text = f"{max(0.01, share):.0%} of the experts on disk"
    if not (share and measures):
        return [text] * bool(share)
    layers = [op for op in graph.ops if isinstance(op, ops.Experts)]
    rate = read_rate([weight for op in layers for weight in op.stacks])
    picked = sum(w.nbytes * op.route.top_k / w.shape[0] for op in layers for w in op.stacks)
    speed = rate / max(1, share * picked)
    return [f"{text} (at {rate / 1e9:.1f} GB/s, about {speed:.1f} tokens/s if routing is even)"]


def working_bytes(team: Team, layers: Sequence[Stacks], teams: int) -> int:
    """What a team needs beside the slots: its readers, and its share of the routers' copies."""
    routers = sum(4 * expert_count(layer) * layer[0].weight.columns for layer in layers)
    is_stored = all(part.weight.place(0, 1) for layer in layers for part in layer)
    reader = READER_BYTES + (0 if is_stored else _CONVERSION_BYTES)
    return reader_count(team) * reader + (routers + _GROWTH_BYTES) // teams


def plan_slots(
    layers: Sequence[Stacks], teams: int, fits: Callable[[list[int]], bool], at_once: int = 1
) -> list[SlotClass]:
    """The most that `fits` allows of each team's bytes, or else the fewest that can run.

    A step may pick every expert of `at_once` layers together. If each size cannot have so many
    slots of its own, all layers share slots of the largest.
    """
    by_size: dict[tuple[int, ...], list[Stacks]] = defaultdict(list)
    for layer in layers:
        by_size[slot_layout(layer, teams)[1]].append(layer)

    def fewest(members: Sequence[Stacks], sizes: tuple[int, ...]) -> SlotClass:
        count = sum(sorted(map(expert_count, members))[-at_once:])
        return SlotClass(tuple(members), sizes, count)

    least = [fewest(members, sizes) for sizes, members in by_size.items()]
    if not fits(bytes_by_team(least)):
        least = [fewest(layers, tuple(map(max, zip(*by_size, strict=True))))]

    def holding(share: float) -> list[SlotClass]:
        return [replace(c, count=max(c.count, round(share * c.experts))) for c in least]

    low, high = 0.0, 1.0
    for _ in range(_SHARE_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(bytes_by_team(holding(middle))) else (low, middle)
    return holding(low)

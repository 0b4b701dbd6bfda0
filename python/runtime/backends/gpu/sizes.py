"""Sizes in device memory that follow from a program alone."""

from collections.abc import Sequence

from runtime.backends.common.late.room import working_bytes
from runtime.backends.common.slices import padded, whole_panels
from runtime.backends.cpu.plan import MemoryPlan
from runtime.backends.gpu.spec import GpuProgramSpec, Stack
from runtime.graph import Graph, ops

ALIGNMENT = 256  # of everything in device memory


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def unpacked_bytes(rows: int, columns: int) -> int:
    return 2 * whole_panels(rows) * padded(columns)


def largest_unpacked_expert(spec: GpuProgramSpec) -> int:
    weights = (weight for op in spec.experts for weight in (op.up, op.down))
    return max((unpacked_bytes(*weight.shape[1:]) for weight in weights), default=0)


def scratch_bytes(graph: Graph, spec: GpuProgramSpec, room: int, longest: int) -> int:
    """For unpacked weights, and the expanded latents of the longest sequence.

    A matrix can be taken a panel at a time, but not a stack.
    """
    latent = (op for op in graph.ops if isinstance(op, ops.AttendLatent))
    most = max((2 * longest * (op.query.width + op.width) for op in latent), default=0)
    least = expert = largest_unpacked_expert(spec)
    for stack in spec.every(Stack):
        count, _, columns, _ = stack.slices[0].shape
        whole = count * unpacked_bytes(stack.rows, columns)
        least = max(least, whole if count > 1 else unpacked_bytes(1, columns))
        most = max(most, whole)
    most = max([most, *(op.route.logits.width * expert for op in spec.experts)])
    return aligned(max(least, min(room, most)))


def host_working_bytes(host: MemoryPlan, layers: Sequence[ops.Experts], rows: int) -> int:
    """Beside the slots of experts on disk: the readers', and the mailbox's and shards' rows."""
    copies = 2 + 3 * host.shards.count
    floats = max(copies * op.width + op.route.top_k * op.down.columns for op in layers)
    readers = sum(working_bytes(team, host.expert_layers, len(host.teams)) for team in host.teams)
    return readers + 4 * floats * rows

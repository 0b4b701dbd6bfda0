"""`hybrid-runtime doctor`"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.backends.common.hardware import isa_name
from runtime.backends.common.late.room import outlook
from runtime.backends.cpu.dispatch import choose_linears, describe_linears, describe_onednn
from runtime.backends.cpu.forecast import expected_speed
from runtime.backends.cpu.limits import Limits, measure_limits
from runtime.backends.cpu.plan import MemoryPlan, size_text
from runtime.cli import flags
from runtime.cli.common import Parser, printable, report_error
from runtime.cli.obstacles import Findings, examine
from runtime.graph import Graph
from runtime.graph.ops import Lookup
from runtime.loader import Loader
from runtime.locate import locate_model, named_model
from runtime.machine import Machine, read_machine

if TYPE_CHECKING:
    from runtime.cli.preview import Preview


def main() -> int:
    parser = Parser(
        "hybrid-runtime doctor",
        description="Describe this machine and, with -m or -hf, what a model needs of it. "
        "Only the model's headers are read, also from Hugging Face.",
    )
    flags.add_model_flags(parser)
    flags.add_draft_flags(parser)
    loader = flags.loader_from(flags.parse(parser), several_adapters=True)
    found, preview = _examine(loader)

    print(f"instruction set: {isa_name()}")
    print(describe_onednn())
    print(*describe_machine(read_machine()), sep="\n")
    print(f"GPU: {', '.join(find_gpus(Path('/'))) or 'none'}", flush=True)
    if found is None:
        _report_limits(loader)
        return 0
    # The plan comes from the header at once; the measurements after it take seconds.
    if checkpoint := found.checkpoint:
        print(f"\nmodel: {loader.name(checkpoint)} ({printable(checkpoint.architecture)})")
    if preview:
        print(f"download: {size_text(preview.size)}")
    graph, plan = found.graph, found.plan
    on_disk = []
    if graph and plan and not found.obstacles:
        on_disk = outlook(graph, plan.share_on_disk, measures=not preview)
    on_disk += describe_tables(graph) if graph else ()
    notes = (f"note: {printable(note)}" for note in found.notes)
    planned = [line for each in (plan, found.head) if each for line in each.lines()]
    print(*planned, *on_disk, *notes, "", sep="\n", flush=True)
    if found.obstacles or not (graph and plan):
        for obstacle in found.obstacles:
            report_error(obstacle)
        if preview:
            print(f"instead: {preview.advice()}", file=sys.stderr)
        return 1
    limits = _report_limits(loader)
    if isinstance(plan, MemoryPlan):
        print(*describe_linears(choose_linears(plan.kernels, plan.spec)), sep="\n")
        print(f"decode: up to {limits.decode_rate(graph):.1f} tokens/s, by the bandwidth")
        print(f"prefill: up to {limits.prefill_rate(graph):.0f} tokens/s, by the arithmetic")
        if not on_disk:
            print(*expected_speed(graph, loader.backend_options()), sep="\n")
    elif plan.host_bytes_per_token:
        rate = limits.bytes_per_second / plan.host_bytes_per_token
        print(f"decode: up to {rate:.1f} tokens/s, by the bandwidth, if routing is even")
    return 0


def _examine(loader: Loader) -> "tuple[Findings | None, Preview | None]":
    if loader.model is None and loader.hf is None:
        return None, None
    given = None if loader.model is None else os.fspath(loader.model)
    named = named_model(given, loader.hf)
    if isinstance(named, Path) or loader.offline or named.find_cached():
        return examine(loader, locate_model(given, hf=loader.hf, offline=True)), None
    from runtime.cli.preview import Preview

    preview = Preview(loader, named)
    return preview.findings, preview


def _report_limits(loader: Loader) -> Limits:
    limits = measure_limits(loader.threads, loader.memory)
    print(f"memory bandwidth: {limits.bytes_per_second / 1e9:.1f} GB/s")
    print(f"arithmetic: {limits.ops_per_second / 1e12:.2f} TOPS")
    return limits


def describe_machine(machine: Machine) -> Iterator[str]:
    quota = "" if machine.cpu_quota is None else f" (the CPU quota is {machine.cpu_quota:g})"
    yield f"usable threads: {machine.usable_threads}{quota}"
    yield f"usable memory: {machine.available_memory / 2**30:.1f} GiB"
    yield f"NUMA nodes: {len(machine.nodes)}"
    for node in machine.nodes:
        yield f"  node {node.id}: {len(node.cores)} cores, {node.available_memory / 2**30:.1f} GiB"


def describe_tables(graph: Graph) -> Iterator[str]:
    if parameters := sum(table.rows * table.columns for table in graph.tables):
        lookups = (op for op in graph.ops if isinstance(op, Lookup))
        rows = sum(op.width // op.table.columns for op in lookups)
        yield (
            f"lookup tables: {parameters:,} parameters stay in the model's file, which must not"
            f" move or change; a token reads {rows} row{'s' * (rows > 1)}"
        )


def find_gpus(root: Path) -> Iterator[str]:
    """From the drivers' own files, so that no GPU library is loaded."""
    named = False
    for file in sorted(root.glob("proc/driver/nvidia/gpus/*/information")):
        with suppress(OSError):
            if model := re.search(r"^Model:\s*(.+)", file.read_text(errors="replace"), re.M):
                named = True
                yield model[1].strip()
    if not named:  # a container may have the devices without the driver's descriptions
        yield from ("NVIDIA" for _ in root.glob("dev/nvidia[0-9]*"))
    if (root / "dev/kfd").exists():
        yield "AMD"

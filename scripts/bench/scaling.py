#!/usr/bin/env python3
"""Predict a model's speed on a server with many cores and NUMA nodes, or check the predictor.

    scaling.py predict MODEL [--sockets 2] [--nodes 8] [--cores 128] [--rate NAME=VALUE]
    scaling.py check MODEL [-t THREADS]

`predict` reads only the header. It builds the program that would run on such a server, asks each
op for its tasks and what they cost, and plays them out. `check` measures this machine's rates,
loads the model, and prints predicted beside measured.
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from statistics import median, mode

import numpy as np

from runtime import ModelError
from runtime.backends.common.options import BackendOptions
from runtime.backends.common.pools import pages_for
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.forecast import Forecaster, Round, StepForecast
from runtime.backends.cpu.rates import TASK_SECONDS, Rates, commonest_type, measure_rates
from runtime.families import build_graph
from runtime.graph import Batch, Graph
from runtime.loader import Loader
from runtime.machine import Machine
from runtime.machine.topology import Node

PREFILL = 2048
DEPTHS, DRAFT_ROWS = (4096, 100_000), (1, 2, 8)
# docs/numa.md gives the source of each.
SOCKET_BANDWIDTH, LINK_BANDWIDTH = 0.8 * 12 * 4800e6 * 8, 100e9
CORE_RATES = {
    "core_bandwidth": 10e9,
    "cache_bandwidth": 20e9,
    "int8_macs": 110e9,
    "int16_macs": 80e9,
    "float_macs": 40e9,
    "task_seconds": TASK_SECONDS,
    "barrier_seconds": 2e-6,
    "meeting_seconds": 2e-6,
}


def server_rates(sockets: int, nodes: int) -> Rates:
    """Of what a node reads from the others, only the part that crosses sockets shares a link."""
    local, per_socket = SOCKET_BANDWIDTH * sockets / nodes, nodes / sockets
    crossing = (nodes - per_socket) / max(1, nodes - 1)
    remote = min(local, LINK_BANDWIDTH / per_socket / crossing) if crossing > 0 else local
    return Rates(team_bandwidth=local, remote_bandwidth=remote, **CORE_RATES)


def forecaster_for(graph: Graph, nodes: int, cores: int) -> Forecaster:
    memory, cpus = 1 << 44, np.array_split(range(cores), nodes)
    every_node = (
        Node(i, tuple((cpu,) for cpu in own.tolist()), memory, {}) for i, own in enumerate(cpus)
    )
    machine = Machine(tuple(every_node), nodes * memory, None)
    longest = max(DEPTHS) + PREFILL
    options = BackendOptions(machine=machine, max_model_len=longest, context=longest, chunk=PREFILL)
    return Forecaster(graph, options)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(header) + " |\n|---|" + "---:|" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |")


def by_label(step: StepForecast) -> dict[str, list[Round]]:
    groups = defaultdict(list)
    for each in step.rounds:
        groups[each.label].append(each)
    return dict(sorted(groups.items(), key=lambda item: -StepForecast(item[1]).seconds))


def print_phases(title: str, step: StepForecast) -> None:
    def row(label: str, rounds: list[Round]) -> list[object]:
        counts, part = [each.counts for each in rounds], StepForecast(rounds)
        local = part.memory_bytes + sum(c.cost.row_bytes for c in counts)
        return [
            label,
            max(c.tasks for c in counts),
            f"{max(c.longest_task for c in counts) * 1e6:,.0f}",
            sum(c.has_barrier for c in counts),
            sum(c.meeting > 1 for c in counts),
            f"{local / 1e6:,.1f}",
            f"{sum(c.cost.remote_bytes for c in counts) / 1e6:,.1f}",
            f"{part.seconds * 1e3:,.2f}",
        ]

    columns = ["Most tasks a team", "Longest, µs", "Barriers", "Meetings", "Local MB", "Remote MB"]
    rows = [row(*item) for item in by_label(step).items()] + [row("All", step.rounds)]
    print_table([title, *columns, "Predicted ms"], rows)


def least_seconds(serial: StepForecast, cores: int, bandwidth: float) -> float:
    """One core's program, with each stage spread evenly over all cores or all memory."""
    return sum(
        max(counts.work / cores, (counts.cost.memory_bytes + counts.cost.row_bytes) / bandwidth)
        for _, counts in serial.rounds
    )


def attention_in(step: StepForecast) -> StepForecast:
    kinds = {"attention", "indexer"}
    return StepForecast([r for r in step.rounds if kinds & set(r.label.split(" + "))])


def seconds_waited(step: StepForecast, rates: Rates) -> float:
    return sum(
        counts.has_barrier * rates.barrier_seconds + (counts.meeting > 1) * rates.meeting_seconds
        for _, counts in step.rounds
    )


def attention_bounds(
    ours: StepForecast, serial: StepForecast, even: float, rates: Rates
) -> list[str]:
    """Efficiencies with one barrier for each attention and each indexer, and no other wait: of our
    tasks, and of work that is spread evenly at no cost."""
    barriers = len({counts.phase for _, counts in serial.rounds}) * rates.barrier_seconds
    busy = ours.seconds - seconds_waited(ours, rates)
    return [f"{even / (each + barriers):.0%}" if ours.rounds else "none" for each in (busy, even)]


def waits_in_a_layer(step: StepForecast, teams: int) -> str:
    """The commonest count from the end of one layer's experts, or MLP, to the next."""
    label = "experts" if any("experts" in r.label for r in step.rounds) else "mlp down"
    ends = {counts.phase: i + 1 for i, (kinds, counts) in enumerate(step.rounds) if label in kinds}
    edges, layers = [0, *ends.values()], []
    for rounds in map(step.rounds.__getitem__, map(slice, edges, edges[1:])):
        meetings = Counter(counts.meeting for _, counts in rounds if counts.meeting > 1)
        barriers = sum(counts.has_barrier for _, counts in rounds)
        layers.append(f"{barriers}, {meetings[teams]}, {meetings.total() - meetings[teams]}")
    return mode(layers or ["none"])


def predict(graph: Graph, args: argparse.Namespace) -> None:
    alone, summary = forecaster_for(graph, 1, 1), defaultdict[str, list[str]](list)
    for nodes in args.nodes:
        rates = replace(server_rates(args.sockets, nodes), **dict(args.rate))
        server, bandwidth = forecaster_for(graph, nodes, args.cores), nodes * rates.team_bandwidth
        least = partial(least_seconds, cores=args.cores, bandwidth=bandwidth)
        decode, serial = server.step(rates, 1), alone.step(rates, 1)
        prefill = server.step(rates, PREFILL)
        print(f"\n{args.cores} cores in {nodes} nodes on {args.sockets} sockets, if")
        print(rates)
        print_phases("Decode", decode)
        print_phases(f"Prefill of {PREFILL:,}", prefill)
        figures = {
            "Decode, tokens/s": f"{1 / decode.seconds:.1f}",
            "Decode, share of bandwidth": f"{serial.memory_bytes / decode.seconds / bandwidth:.0%}",
            "Decode, bytes over one node's": f"{decode.memory_bytes / serial.memory_bytes:.3f}",
            "Waits in a layer: team, pool-wide, neighbours": waits_in_a_layer(decode, nodes),
            "Prefill, tokens/s": f"{PREFILL / prefill.seconds:,.0f}",
            "Prefill, efficiency": f"{least(alone.step(rates, PREFILL)) / prefill.seconds:.0%}",
        }
        details = []
        for depth in DEPTHS:
            shares = []
            for rows in DRAFT_ROWS:
                ours, one = (
                    attention_in(f.step(rates, rows, depth, rows)) for f in (server, alone)
                )
                times = (least(one), seconds_waited(ours, rates), ours.seconds)
                bounds = attention_bounds(ours, one, times[0], rates)
                details.append([f"{depth:,}", rows, *(f"{t * 1e6:,.0f}" for t in times), *bounds])
                shares.append(f"{least(one) / ours.seconds:.0%}" if ours.rounds else "none")
            name = f"Attention at {depth:,}, efficiency with {DRAFT_ROWS} rows"
            figures[name] = ", ".join(shares)
        columns = ["Spread evenly, µs", "Waits, µs", "Predicted, µs"]
        columns += ["With the fewest waits", "Any schedule's bound"]
        print_table(["Attention at depth", "Rows", *columns], details)
        for name, figure in figures.items():
            summary[name].append(figure)
    header = ["Predicted", *(f"{nodes} nodes" for nodes in args.nodes)]
    print_table(header, ([name, *figures] for name, figures in summary.items()))


def timed_steps(backend: CpuBackend, rows: int, repeats: int) -> tuple[float, dict[str, float]]:
    """The median step, and each kind of phase's mean."""
    rng, times = np.random.default_rng(0), []
    pages = np.arange(pages_for(rows)) % min(pool.pages for pool in backend.pools)
    for repeat in range(repeats + 1):
        if repeat == 1:  # the first step touches new memory
            backend.take_profile()
        fields = (rng.integers(backend.vocab_size, size=rows), [0, rows], [0], [pages], [rows - 1])
        batch = Batch(*(np.array(field, np.int32) for field in fields))  # type: ignore[arg-type]
        start = time.perf_counter()
        backend.step(batch)
        times.append(time.perf_counter() - start)
    return median(times[1:]), {k: v / repeats for k, v in backend.take_profile().items()}


def check(graph: Graph, args: argparse.Namespace) -> None:
    options = BackendOptions(
        threads=args.threads,
        tensor_parallel=args.tensor_parallel,
        context=args.prefill,
        chunk=args.prefill,
    )
    forecaster = Forecaster(graph, options)
    plan = forecaster.plan
    rates = measure_rates(plan.machine, plan.teams, plan.kernels, commonest_type(graph))
    with closing(CpuBackend(graph, options)) as backend:
        print(backend.describe())
        print(rates)
        for title, rows, repeats in (
            ("Decode", 1, 16),
            (f"Prefill of {plan.chunk}", plan.chunk, 2),
        ):
            step, (seconds, phases) = (
                forecaster.step(rates, rows),
                timed_steps(backend, rows, repeats),
            )
            pairs = {k: (StepForecast(v).seconds, phases[k]) for k, v in by_label(step).items()}
            print_table(
                [title, "Predicted ms", "Measured ms", "Error"],
                (
                    [label, f"{ours * 1e3:,.2f}", f"{real * 1e3:,.2f}", f"{ours / real - 1:+.0%}"]
                    for label, (ours, real) in (pairs | {"All": (step.seconds, seconds)}).items()
                    if real
                ),
            )


def count(text: str) -> int:
    if not 1 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError(f"{text} is not from 1 to 4096")
    return int(text)


def rate(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    if name not in (names := asdict(server_rates(1, 1))) or not 0 < float(value) < float("inf"):
        raise argparse.ArgumentTypeError(f"give NAME=VALUE above 0, for one of {', '.join(names)}")
    return name, float(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    predicting, checking = commands.add_parser("predict"), commands.add_parser("check")
    for command, run in ((predicting, predict), (checking, check)):
        command.add_argument("model")
        command.set_defaults(run=run)
    predicting.add_argument("--sockets", type=count, default=2)
    predicting.add_argument("--nodes", type=count, nargs="+", default=[2, 8], help="in all")
    predicting.add_argument("--cores", type=count, default=128, help="in all")
    predicting.add_argument("--rate", type=rate, action="append", default=[], metavar="NAME=VALUE")
    checking.add_argument("-t", "--threads", type=count)
    checking.add_argument("--tensor-parallel", type=count)
    checking.add_argument("--prefill", type=count, default=512, metavar="TOKENS")
    args = parser.parse_args()
    if args.run is predict and max(args.nodes) > min(args.cores, 64):
        parser.error("every node needs a core, and there may be up to 64")
    try:
        args.run(build_graph(Loader(model=args.model, offline=True).checkpoint()), args)
    except (ModelError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

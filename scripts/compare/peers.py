#!/usr/bin/env python3
"""Compare speed with llama.cpp and ik_llama.cpp, on the same files and with the same threads.

Machines drift, so the engines take turns for several rounds and the table gives ratios of
medians. Each peer runs at every setting known to help it and is credited with its best. A setting
that ends the first round far behind the fastest peer is not run again, and its figure is starred.

    compare/peers.py run a.gguf b.gguf --llama-cpp BIN --ik BIN -s prefill decode -o first.json
    compare/peers.py report first.json second.json --chart speed.svg

Scenarios: prefill[:TOKENS][@DEPTH] (512, 0), decode[:DEPTH] (0), parallel[:SEQUENCES] (8), and
start[:TOKENS] (1), the time from launch to the first token after a prompt of that length, with the
file cached and the peers repacking. A deep cache is filled from a few computed tokens.

Three more time `serve` from its launch: reply[:TOKENS] (32), to the end of a reply with that many
in and out; load, to the end of the load, against the peers repacking; and cold, the same with the
file not cached, against reading it and nothing else. --cap puts each engine in a cgroup.
"""

import argparse
import os
import platform
import re
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compare.lib import results, table
from compare.lib.engines import Disk, Engine, IkLlamaCpp, Job, LlamaCpp, Ours
from compare.lib.memory import back_free_memory, cache_file, capped, evict_file
from compare.lib.process import EngineError
from compare.lib.scenario import Scenario, launches
from runtime.machine import read_machine

_HOPELESS = 1.4  # times slower than the fastest peer: more than a machine drifts
_BACKED_SHARE = 1.15  # of the file: more than any engine allocates


def describe_conditions(threads: int) -> str:
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cap = os.environ.get("RUNTIME_ISA")
    processor = named[1] if named else platform.machine()
    return f"{processor}, {threads} threads" + (f", RUNTIME_ISA={cap}" if cap else "")


def alternate(engines: list[Engine], job: Job, rounds: int) -> dict[Scenario, list[results.Sample]]:
    turns = [(engine, flags, job) for engine in engines for flags in engine.settings(job)]
    samples: dict[Scenario, list[results.Sample]] = {scenario: [] for scenario in job.scenarios}
    for round_index in range(rounds):
        # Every other round runs backwards, so that a steady drift favours nobody.
        for engine, settings, part in turns[:: -1 if round_index % 2 else 1]:
            # A cgroup pays only for the pages that it is the first to cache.
            (evict_file if job.cap or job.kind == "cold" else cache_file)(job.model)
            if not isinstance(engine, Disk):
                back_free_memory(job.backed)
            for scenario, sample in zip(
                part.scenarios, engine.measure(part, settings), strict=True
            ):
                samples[scenario].append(sample)
                label = f"{job.model.stem}, {scenario.title}, {engine.name} {settings}".strip()
                print(f"{label}: {sample.value:.2f}", file=sys.stderr)
        if round_index == 0:
            kept = {scenario: contenders(scenario, first) for scenario, first in samples.items()}
            turns = [
                (engine, settings, replace(job, scenarios=left))
                for turn, (engine, settings, _) in enumerate(turns)
                if (left := tuple(scenario for scenario in kept if turn in kept[scenario]))
            ]
    return samples


def contenders(scenario: Scenario, first_round: list[results.Sample]) -> list[int]:
    """The turns to repeat. The first is ours, and always stays."""
    speeds = [scenario.speed(sample.value) for sample in first_round]
    least = max(speeds[1:], default=0) / _HOPELESS
    return [turn for turn, speed in enumerate(speeds) if turn == 0 or speed >= least]


def run(args: argparse.Namespace) -> list[results.Row]:
    scenarios = [Scenario.parse(name) for name in args.scenarios]
    if min(args.rounds, args.repeats, args.generated) < 1:
        raise ValueError("--rounds, -r and -n must be at least 1")
    if min(args.warm_up, args.cap) < 0:
        raise ValueError("--cap and --warm-up must be at least 0")
    folders = [folder for folder in (args.llama_cpp, args.ik) if folder]
    for path in [*args.models, *(folder / "llama-bench" for folder in folders)]:
        if not path.is_file():
            raise ValueError(f"{path} is not a file")

    machine = read_machine()
    threads = args.threads or machine.usable_threads
    several_nodes = len(machine.plan_teams(threads)) > 1
    engines: list[Engine] = [Ours(), Disk()]
    if args.llama_cpp:
        engines.append(LlamaCpp(args.llama_cpp, several_nodes, args.llama_cpp_flags))
    if args.ik:
        engines.append(IkLlamaCpp(args.ik, several_nodes, args.ik_flags))

    rows = []
    for model in args.models:
        conditions, limit = describe_conditions(threads), int(args.cap * model.stat().st_size)
        conditions += f", memory capped at {args.cap:.0%} of the file" * bool(limit)
        conditions += ", free memory backed" * args.backed
        backed = int(_BACKED_SHARE * model.stat().st_size) * args.backed
        for together in launches(scenarios):
            with capped(limit) as cap:
                sizes = (args.generated, args.repeats, args.warm_up)
                job = Job(model, together, threads, *sizes, tuple(cap), backed)
                for scenario, samples in alternate(engines, job, args.rounds).items():
                    rows.append(results.Row(model.stem, scenario, conditions, samples))
            if args.output:
                results.save(rows, args.output)
    return rows


def report(args: argparse.Namespace) -> list[results.Row]:
    rows = results.load(args.files)
    if args.chart:
        from compare.lib.chart import draw

        draw(rows, args.chart)
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    runner = commands.add_parser("run", help="measure, and print the table")
    runner.set_defaults(action=run)
    runner.add_argument("models", nargs="+", type=Path, metavar="GGUF")
    runner.add_argument("--llama-cpp", type=Path, metavar="BIN", help="its folder of binaries")
    runner.add_argument("--ik", type=Path, metavar="BIN", help="ik_llama.cpp's folder of binaries")
    for peer in ("llama-cpp", "ik"):
        runner.add_argument(
            f"--{peer}-flags", action="append", metavar="FLAGS", help="try only these; repeatable"
        )
    runner.add_argument("-s", dest="scenarios", nargs="+", default=["prefill", "decode"])
    runner.add_argument("-t", dest="threads", type=int, help="default: the usable cores")
    runner.add_argument("-n", dest="generated", type=int, default=64, help="tokens to decode (64)")
    runner.add_argument("-r", dest="repeats", type=int, default=1, help="runs per launch (1)")
    runner.add_argument(
        "--warm-up", type=int, default=0, metavar="TOKENS", help="before a prefill (all of it)"
    )
    runner.add_argument(
        "--cap", type=float, default=0, metavar="SHARE", help="memory, over the size of the file"
    )
    runner.add_argument(
        "--backed", action="store_true", help="use the free memory once before each launch"
    )
    runner.add_argument("--rounds", type=int, default=3, help="launches of each engine (3)")
    runner.add_argument("-o", dest="output", type=Path, help="save every sample as JSON")

    reporter = commands.add_parser("report", help="merge saved runs; later rows replace earlier")
    reporter.set_defaults(action=report)
    reporter.add_argument("files", nargs="+", type=Path, metavar="JSON")
    reporter.add_argument("--chart", type=Path, metavar="SVG", help="also draw a chart")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    try:
        print(table.markdown(args.action(args)))
    except (EngineError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Compare hybrid speed with CUDA builds of llama.cpp and ik_llama.cpp, on one idle GPU.

    compare/hybrid.py MODEL... --llama-cpp BIN --ik BIN [-p host capped whole] [-o results.json]

All engines stay loaded and take turns at each test, so the card must hold them all. The table gives
the medians of the rounds at each engine's best settings. A peer that cannot be the better one skips
its last test. `peers.py report` reads the saved samples.

host    Every routed expert is in host memory. We keep within --gpu-memory; the peers need not.
capped  All get --gpu-memory. The peers keep on the card as many layers' experts as fit.
whole   The whole model is on the card.
"""

import argparse
import json
import math
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compare.lib import results, table
from compare.lib.process import EngineError
from compare.lib.scenario import Scenario
from compare.lib.turns import LlamaBench, Ours, Running, Speed
from compare.peers import describe_conditions
from runtime.backends.common.hardware import start_pool
from runtime.backends.common.tuning import tune
from runtime.families import build_graph
from runtime.graph import ops
from runtime.locate import open_checkpoint
from runtime.machine import read_machine

DECODE, DEEP = Scenario("decode", 0), Scenario("decode", 32768)
SHORT, LONG = Scenario("prefill", 512), Scenario("prefill", 16384)
SCENARIOS = {"host": [DECODE, SHORT, LONG, DEEP], "capped": [DECODE], "whole": [DECODE, SHORT]}
REPEATS = {"host": 1, "capped": 2, "whole": 3}  # in a turn, where a new context's first run is slow
TITLES = {
    "host": "every expert in host memory",
    "capped": "{} GiB of the card",
    "whole": "the whole model on the card",
}
PEERS_OVERHEAD = 768 << 20  # their CUDA context, cache and working memory, in a short decode
ENGINE_BYTES = 3 << 30  # of host memory, besides the experts

Speeds = dict[Scenario, dict[Running, float]]  # each peer's best


def serve_ours(model: Path, placement: str, args: argparse.Namespace) -> None:
    from runtime.backends.common.options import BackendOptions
    from runtime.backends.cpu.limits import measure_limits
    from runtime.backends.gpu.backend import HybridBackend
    from runtime.backends.gpu.device import Cuda
    from runtime.backends.gpu.plan import HybridPlan
    from runtime.cli.trials import Trial, context_for, run_trials

    def trial_of(scenario: Scenario) -> Trial:
        if scenario.kind == "decode":
            return Trial(0, args.generated, scenario.depth, 1)
        return Trial(scenario.size, 0, 0, 1)

    options = BackendOptions(
        gpu_memory=args.gpu_memory,
        threads=args.threads,
        max_model_len=max(4096, context_for(list(map(trial_of, SCENARIOS[placement])))),
        max_sequences=1,
    )
    graph, device = build_graph(open_checkpoint(model)), Cuda(0)
    plan = HybridPlan(graph, device.card(), options, resident_share=float(placement != "host"))
    if plan.slots or (placement == "whole" and not plan.is_whole):
        sys.exit(f"error: the model does not fit {'host memory' if plan.slots else '--gpu-memory'}")
    with closing(HybridBackend(plan, device)) as backend:
        print("planned", plan.total, flush=True)
        for turn, scenario in enumerate(map(Scenario.parse, map(str.strip, sys.stdin))):
            if not turn:  # the load's own timings were taken beside the peers' loads
                backend.calibrate()
            [speeds] = run_trials(
                backend, [trial_of(scenario)], REPEATS[placement], lambda *_: None
            )
            limit = None
            if (placement, scenario) == ("host", DECODE):
                limit = measure_limits(args.threads).bytes_per_second / plan.host_bytes_per_token
            print(json.dumps([max(speeds), limit]), flush=True)


def experts_in_host_memory(model: Path, memory: float) -> tuple[str, int]:
    """The `-ot` that leaves a peer as many experts as fit so many GiB, and the others' bytes."""
    checkpoint = open_checkpoint(model)
    graph = build_graph(checkpoint)
    experts = [op for op in graph.ops if isinstance(op, ops.Experts)]
    tables = (op.table for op in graph.ops if isinstance(op, ops.Embed))  # they stay on the host
    excess = sum(w.nbytes for w in graph.weights) - sum(w.nbytes for w in tables)
    excess += PEERS_OVERHEAD - int(memory * 2**30)
    layer, names, moved = checkpoint.metadata[f"{checkpoint.architecture}.block_count"], [], 0
    while experts and moved < excess:
        op, layer = experts.pop(), layer - 1
        whole = sum(weight.nbytes for weight in op.stacks)
        parts = {"down": op.down.nbytes, "(gate|up)": whole - op.down.nbytes, ".*": whole}
        part = next((name for name, size in parts.items() if moved + size >= excess), ".*")
        names.append(rf"{layer}\.ffn_{part}")
        moved += parts[part]
    return rf"-ot blk\.({'|'.join(names)})_exps=CPU" if names else "", moved


def peers(
    model: Path, placement: str, absent: str, args: argparse.Namespace
) -> Iterator[Callable[[], LlamaBench]]:
    def start(
        name: str, folder: Path, always: str, settings: str, tests: list[Scenario]
    ) -> LlamaBench:
        """Both run their decodes first, and then their prefills. Depths come last."""
        decodes = [None, *[DECODE] * args.rounds]
        prefills = [SHORT] * args.rounds * (SHORT in tests) + [LONG] * (LONG in tests)
        order = [*decodes, *[None] * bool(prefills), *prefills]
        flags = f"-ngl 99 {always} {absent} {settings} -r {REPEATS[placement]} -p 0 -n 2"
        flags += f",{args.generated}" * args.rounds
        flags += "".join(f" -pg {(test or SHORT).size},0" for test in order[len(decodes) :])
        if DEEP in tests:
            is_ik = folder == args.ik  # which fills its cache again for each decode
            flags += f" -b {args.ubatch} -ub {args.ubatch}"
            flags += f" -gp {DEEP.size},{args.generated}" if is_ik else f" -d 0,{DEEP.size}"
            order += [DEEP] if is_ik else [None, *[DEEP] * args.rounds]
        program = [str(folder.absolute() / "llama-bench"), "-m", str(model), "-o", "json"]
        command = [*program, "-t", str(args.threads), *flags.split()]
        engine = LlamaBench(name, settings, command, {"GGML_CUDA_HOST_MALLOC_THP": "1"})
        engine.tests = order
        return engine

    tests = SCENARIOS[placement]
    if args.llama_cpp:
        yield partial(start, "llama.cpp", args.llama_cpp, "-fa on -lm none --no-warmup", "", tests)
    if args.ik and placement != "capped":
        yield partial(start, "ik_llama.cpp", args.ik, "-mmp 0", "", tests)
    # Repacked experts run faster on the CPU, but cannot be streamed to the GPU for a long prompt.
    if args.ik and placement != "whole":
        yield partial(start, "ik_llama.cpp", args.ik, "-mmp 0", "-rtr 1 -thp 1", tests[:2])


def nvidia_smi(query: str) -> list[str]:
    return ["nvidia-smi", "-i", "0", f"--query-{query}", "--format=csv,noheader,nounits"]


@contextmanager
def peaks_by_process() -> Iterator[Counter[str]]:
    """Bytes of the GPU's memory, looked at once a second."""

    def watch() -> None:
        for line in watcher.stdout or ():
            pid, _, mebibytes = line.strip().partition(", ")
            peaks[pid] = max(peaks[pid], int(mebibytes) << 20 if mebibytes.isdigit() else 0)

    command, peaks = [*nvidia_smi("compute-apps=pid,used_memory"), "-l", "1"], Counter[str]()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        (reader := threading.Thread(target=watch)).start()
        try:
            yield peaks
        finally:
            watcher.terminate()
            reader.join()


def has_lost(peer: Running, scenario: Scenario, best: Speeds) -> bool:
    """Whether it has only this test left, and another peer is sure to be faster at it."""
    if not isinstance(peer, LlamaBench) or set(peer.tests) - {scenario, None}:
        return False
    own = 2 * best[scenario].get(peer, math.inf)
    if scenario == DEEP:  # which is never faster than at depth 0
        own = min(own, best[DECODE].get(peer, math.inf))
    others = (speed for other, speed in best[scenario].items() if other is not peer)
    return any(speed > own for speed in others)


def take_turns(
    ours: Ours, others: list[LlamaBench], placement: str, rounds: int, peaks: Counter[str]
) -> Iterator[tuple[Scenario, results.Sample]]:
    """A peer that fails is left out."""
    # Backwards, since ik_llama.cpp fills a depth the sooner, and that may spare llama.cpp's.
    engines: list[Running] = [ours, *reversed(others)]
    best: Speeds = defaultdict(dict)

    def attempt(engine: Running, action: Callable[[], Speed | None]) -> Speed | None:
        try:
            return action()
        except EngineError as error:
            if engine is ours:
                raise
            engines.remove(engine)
            log(f"warning: {error}")
            return None

    def load(engine: Running) -> None:
        attempt(engine, engine.load)
        log(f"{engine.name} {engine.settings}: loaded")

    with ThreadPoolExecutor(len(engines)) as threads:
        list(threads.map(load, others if ours.planned else list(engines)))
    for scenario in SCENARIOS[placement]:
        is_asked = not others or any(scenario in peer.tests for peer in others)
        for index in range(rounds * is_asked):
            # Every other round runs backwards, so that a steady drift favours nobody.
            for engine in engines[:: -1 if index % 2 else 1]:
                if has_lost(engine, scenario, best):
                    continue
                if found := attempt(engine, partial(engine.take_turn, scenario)):
                    (speed, limit), peak = found, peaks[str(engine.process.pid)]
                    if engine is not ours:
                        best[scenario][engine] = max(speed, best[scenario].get(engine, 0))
                    figures = f"{speed:.1f}, peak {peak / 2**30:.2f} GiB"
                    log(f"{engine.name} {engine.settings}: {scenario.title}, {figures}")
                    yield scenario, results.Sample(engine.name, engine.settings, speed, peak, limit)


def compare(
    model: Path, placement: str, args: argparse.Namespace
) -> Iterator[tuple[Scenario, results.Sample]]:
    """Peers that host memory cannot hold together take their turns with us one after another."""
    absent, nbytes = experts_in_host_memory(model, 0 if placement == "host" else args.gpu_memory)
    absent = {"host": "-ot exps=CPU", "capped": absent, "whole": ""}[placement]
    ours_bytes = experts_in_host_memory(model, 0)[1] * bool(absent) + ENGINE_BYTES
    at_once = max(1, (read_machine().available_memory - ours_bytes) // (nbytes + ENGINE_BYTES))
    waiting = list(peers(model, placement, absent, args))
    command = [sys.executable, str(Path(__file__).resolve()), "--ours", str(model), "-p", placement]
    command += f"-t {args.threads} --gpu-memory {args.gpu_memory} -n {args.generated}".split()
    with peaks_by_process() as peaks, closing(Ours(results.OURS, "", command, {})) as ours:
        for first in range(0, max(1, len(waiting)), at_once):
            with ExitStack() as running:
                starts = waiting[first : first + at_once]
                others = [running.enter_context(closing(start())) for start in starts]
                yield from take_turns(ours, others, placement, args.rounds, peaks)
                for peer in others:  # so that all give back their memory at once
                    peer.process.kill()
        peak, planned = peaks[str(ours.process.pid)] / 2**30, ours.planned / 2**30
        log(f"{ours.name}: peak {peak:.2f} GiB, planned {planned:.2f}")


def log(text: str) -> None:
    print(f"{time.strftime('%X')} {text}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, machine = parser.add_argument, read_machine()
    add("models", nargs="+", type=Path, metavar="MODEL")
    add("--llama-cpp", type=Path, metavar="BIN", help="its folder of binaries")
    add("--ik", type=Path, metavar="BIN", help="ik_llama.cpp's folder of binaries")
    add("-p", dest="placements", nargs="+", choices=TITLES, default=["host", "capped"])
    add("--gpu-memory", type=float, default=22, metavar="GIB")
    add("-t", dest="threads", type=int, default=machine.usable_threads)
    add("-n", dest="generated", type=int, default=64, help="tokens in a decode (64)")
    add("-ub", dest="ubatch", type=int, default=8192, help="the peers' chunk (8192)")
    add("--rounds", type=int, default=3, help="turns at each test; a peer's long ones get one (3)")
    add("-o", dest="output", type=Path, help="save every sample as JSON")
    add("--ours", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.ours:
        serve_ours(args.models[0], args.placements[0], args)
        return
    teams = machine.plan_teams(args.threads)
    tune(start_pool(machine, teams), teams, machine.available_memory)  # while nothing else runs
    rows: list[results.Row] = []
    try:
        card = subprocess.check_output(nvidia_smi("gpu=name"), text=True).strip()
        for model, placement in ((m, p) for m in args.models for p in args.placements):
            title, found = TITLES[placement].format(args.gpu_memory), dict[Scenario, results.Row]()
            conditions = f"{card}, {describe_conditions(args.threads)}, {title}"
            log(f"{model.stem}, {title}")
            for scenario, sample in compare(model.absolute(), placement, args):
                if scenario not in found:
                    rows.append(results.Row(model.stem, scenario, conditions, []))
                found.setdefault(scenario, rows[-1]).samples.append(sample)
                if args.output:
                    results.save(rows, args.output)
    except (EngineError, OSError) as error:
        sys.exit(f"error: {error}")
    print(table.markdown(rows))


if __name__ == "__main__":
    main()

"""`hybrid-runtime bench`"""

import json
import statistics
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from typing import Any

from runtime.backends.devices import uses_gpu
from runtime.cli import flags
from runtime.cli.common import Parser
from runtime.cli.screen import note
from runtime.cli.trials import Trial, context_for, run_trials
from runtime.families import build_graph
from runtime.graph import Graph
from runtime.loader import Loader
from runtime.progress import progress_bars


def main() -> None:
    args = _parse_flags()
    loader = flags.loader_from(args)
    sizes = [(prompt, 0) for prompt in args.n_prompt if prompt]
    sizes += [(0, generated) for generated in args.n_gen if generated]
    trials = [Trial(*size, depth, args.parallel) for depth in args.n_depth for size in sizes]
    if not trials:
        raise ValueError("-p 0 and -n 0 leave nothing to measure")
    context = loader.context or context_for(trials)
    # Random tokens are only timed, so they may run past the model's own limit.
    loader = replace(loader, context=context, max_model_len=context, max_sequences=args.parallel)

    with progress_bars() as progress:
        checkpoint = loader.checkpoint(progress)
        graph = build_graph(checkpoint)
        with closing(loader.backend(graph, progress)) as backend:
            setup = {"model": loader.name(checkpoint), "backend": backend.describe()}
            note(": ".join(setup.values()))
            shortcuts = {"warms_up": not args.no_warmup, "computed": args.computed}
            samples = run_trials(backend, trials, args.repetitions, progress, **shortcuts)
            on_gpu, chunk = uses_gpu(backend), backend.chunk

    # The limits are the CPU's, and say nothing of a step that a GPU shares.
    limits: list[float | None]
    limits = [None] * len(trials) if on_gpu else _limits(graph, trials, loader, chunk)
    rows = [setup | _row(*row) for row in zip(trials, samples, limits, strict=True)]
    print(json.dumps(rows, indent=2) if args.output == "json" else _table(trials, rows))


def _parse_flags() -> Namespace:
    def counts(text: str) -> list[int]:
        return [flags.at_least(0)(part) for part in text.split(",")]

    parser = Parser("hybrid-runtime bench", description="Measure prefill and decode speed.")
    add = parser.add_argument
    lists: dict[str, Any] = {"type": counts, "metavar": "N[,N...]"}
    add("-p", "--n-prompt", **lists, default=[512], help="tokens of prefill (512); 0 skips it")
    add("-n", "--n-gen", **lists, default=[128], help="tokens of decode (128); 0 skips it")
    add("-d", "--n-depth", **lists, default=[0], help="tokens already in the cache (0)")
    positive: dict[str, Any] = {"type": flags.at_least(1), "metavar": "N"}
    add("-r", "--repetitions", **positive, default=3, help="timed runs of each row (3)")
    add("--parallel", **positive, default=1, help="sequences at once; speed is their total (1)")
    add("--computed", **positive, help="tokens of a depth to compute (all); the rest are copies")
    add("--no-warmup", action="store_true", help="time each row's first run too")
    add("-o", "--output", choices=("md", "json"), default="md")
    flags.add_model_flags(parser)
    return flags.parse(parser)


def _limits(graph: Graph, trials: list[Trial], loader: Loader, chunk: int) -> list[float | None]:
    """The most tokens a second that this machine's arithmetic and bandwidth allow."""
    from runtime.backends.cpu.limits import measure_limits

    limits = measure_limits(loader.threads, loader.memory)

    def limit(trial: Trial) -> float:
        positions = range(trial.depth, trial.length)
        if trial.prompt:
            return limits.prefill_rate(graph, positions, chunk)
        return limits.decode_rate(graph, positions, trial.parallel, loader.kv_type)

    return [limit(trial) for trial in trials]


def _row(trial: Trial, samples: list[float], limit: float | None) -> dict[str, Any]:
    mean = statistics.fmean(samples)
    return {
        "n_prompt": trial.prompt,
        "n_gen": trial.generated,
        "n_depth": trial.depth,
        "n_parallel": trial.parallel,
        "avg_ts": mean,
        "stddev_ts": statistics.stdev(samples) if len(samples) > 1 else 0.0,
        "samples_ts": samples,
        "limit_ts": limit,
        "limit_share": limit and mean / limit,
    }


def _table(trials: list[Trial], rows: list[dict[str, Any]]) -> str:
    cells = [["model", "test", "t/s", "share of limit"]]
    for trial, row in zip(trials, rows, strict=True):
        speed = f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"
        share = f"{row['limit_share']:.0%}" if row["limit_ts"] else ""
        cells.append([row["model"], trial.name, speed, share])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in cells)

#!/usr/bin/env python3
"""Times steps whose rows of lookup tables come from the disk, and then from the page cache.

Each round drops the model's files from the cache, runs fresh random tokens, and runs them again.
"""

import argparse
import random
import re
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compare.lib.memory import evict_file
from runtime.checkpoint.fingerprint import model_files
from runtime.engine.batching import SequenceChunk, in_chunks, ring_tables
from runtime.families import build_graph
from runtime.graph import Batch
from runtime.graph.backend import Backend
from runtime.loader import Loader


def bytes_from_disk() -> int:
    return int(re.findall(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[0])


def run(backend: Backend, batches: list[Batch]) -> tuple[float, int]:
    """Seconds, and bytes that came from the disk."""
    before, start = bytes_from_disk(), time.perf_counter()
    for batch in batches:
        backend.step(batch)
    return time.perf_counter() - start, bytes_from_disk() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("-n", type=int, default=16, help="tokens to decode in a round (16)")
    parser.add_argument("-p", type=int, default=0, help="tokens to prefill in a round (0)")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    loader = Loader(model=args.model, device=args.device, context=max(args.n, args.p) + 256)
    graph = build_graph(loader.checkpoint(None))
    if not graph.tables:
        parser.error("the model has no lookup tables")
    with closing(loader.backend(graph, None)) as backend:
        pages = ring_tables(backend.pools, range(backend.pools[0].pages))
        for name, count, per_step in (("decode", args.n, 1), ("prefill", args.p, backend.chunk)):
            rounds = []
            for _ in range(args.rounds if count else 0):
                tokens = random.choices(range(graph.vocab_size), k=count)
                chunk = SequenceChunk(tokens, 0, pages, count if per_step == 1 else 1)
                batches = list(in_chunks(chunk, per_step))
                for path in model_files(args.model):
                    evict_file(path)
                rounds.append((*run(backend, batches), *run(backend, batches)))
            if rounds:
                cold, read, warm, again = map(median, zip(*rounds, strict=True))
                print(
                    f"{name}: {count / cold:.1f} tokens/s uncached, {count / warm:.1f} cached,"
                    f" {median(r[2] / r[0] for r in rounds):.3f}x; from the disk, a token read"
                    f" {read / count / 1024:.0f} KiB and then {again / count / 1024:.0f}"
                )


if __name__ == "__main__":
    main()

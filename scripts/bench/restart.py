#!/usr/bin/env python3
"""Measures the first token of a long conversation: cold, and from the disk cache after a restart.

Each start is a new process, and loading the model is not timed. The cache is a temporary folder.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from compare.lib.memory import evict_file
from runtime import LLM, Sampling


def first_token(model: str, length: int) -> tuple[float, int, list[int]]:
    prompt = random.Random(0).choices(range(300, 20000), k=length)
    with LLM(model, context=length + 64, disk_cache=64) as llm:
        started = time.perf_counter()
        reply = llm.generate(prompt, Sampling(temperature=0, max_tokens=1))
        return time.perf_counter() - started, reply.cached_tokens, reply.tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-p", type=int, default=4000, help="tokens in the conversation")
    args = parser.parse_args()
    spawn, cold = multiprocessing.get_context("spawn"), None
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RUNTIME_CACHE_DIR"] = folder
        for start in ("cold", "restarted", "restarted, entries not in memory"):
            entries = list(Path(folder).rglob("*.page"))
            if start.endswith("memory"):
                for entry in entries:
                    evict_file(entry)
            with ProcessPoolExecutor(1, spawn) as process:
                seconds, cached, token = process.submit(first_token, args.model, args.p).result()
            cold = cold or (seconds, token)
            print(
                f"{start}: {seconds:.2f} s ({cold[0] / seconds:.1f}x), {cached} tokens from "
                f"{sum(path.stat().st_size for path in entries) / 2**20:.0f} MiB, "
                f"{'the same' if token == cold[1] else 'ANOTHER'} first token"
            )


if __name__ == "__main__":
    main()

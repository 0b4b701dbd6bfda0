#!/usr/bin/env python3
"""Run a model and ask the kernel whether each shard's pages and threads are on its own node.

Needs a machine with two or more NUMA nodes; scripts/check/numa_guest supplies one. It reads
/proc and /sys itself, not through the code that it checks.
"""

import argparse
import os
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from runtime import LLM, ModelError, Sampling
from runtime.graph.backend import load_state

MIB = 1 << 20
# Shards may be uneven, and the embedding table may stay in the file.
LEAST_OF_EVEN_SHARE = 0.7
# Weights are bound to their node. Buffers only prefer it.
LEAST_AT_HOME = 0.99
# Room for buffers and rounding to huge pages, but not for a second copy of the weights.
MOST_OF_FILE = 1.1

Verdict = tuple[bool, str]


def cpus_in(text: str) -> set[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def cpus_by_node() -> dict[int, set[int]]:
    nodes = {
        node: cpus_in(Path(f"/sys/devices/system/node/node{node}/cpulist").read_text())
        for node in sorted(cpus_in(Path("/sys/devices/system/node/has_memory").read_text()))
    }
    return {node: cpus for node, cpus in nodes.items() if cpus}


def allowed_cpus(task: Path) -> set[int]:
    return cpus_in(re.findall(r"Cpus_allowed_list:(.*)", (task / "status").read_text())[0])


def run_and_watch_caller(llm: LLM) -> set[int]:
    """The narrowest affinity of the calling thread, which is pinned only during a step."""
    task = Path(f"/proc/self/task/{threading.get_native_id()}")
    finished = threading.Event()

    def watch() -> set[int]:
        narrowest = allowed_cpus(task)
        while not finished.wait(0.002):
            narrowest = min(narrowest, allowed_cpus(task), key=len)
        return narrowest

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            llm.generate([5, 6, 7, 8], Sampling(temperature=0, max_tokens=2))
        finally:
            finished.set()
        return watcher.result()


def wait_for_experts(llm: LLM) -> None:
    while (state := load_state(llm._responder.engine.backend)).done < state.total:
        if state.problem:
            raise state.problem
        time.sleep(0.1)


def check_threads(nodes: dict[int, set[int]], caller: set[int]) -> Iterator[Verdict]:
    workers = {(0, 0): caller}
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # some other thread is just ending
            if name := re.match(r"runtime-(\d+)-(\d+)", (task / "comm").read_text()):
                workers[int(name[1]), int(name[2])] = allowed_cpus(task)
    teams = {team for team, _ in workers}
    yield len(teams) == len(nodes), f"{len(teams)} teams of threads on {len(nodes)} nodes"
    for team, (node, own) in enumerate(nodes.items()):
        for index, cpus in sorted((key[1], workers[key]) for key in workers if key[0] == team):
            yield cpus <= own, f"node {node}: worker {team}-{index} runs on CPUs {sorted(cpus)}"


def check_pages(nodes: dict[int, set[int]], file_bytes: int) -> Iterator[Verdict]:
    resident: dict[int, Counter[int]] = defaultdict(Counter)  # intended node -> actual -> bytes
    for line in Path("/proc/self/numa_maps").read_text().splitlines():
        if policy := re.search(r" (?:bind|prefer):(\d+) .*kernelpagesize_kB=(\d+)", line):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                resident[int(policy[1])][int(node)] += int(pages) * int(policy[2]) * 1024
    for node in nodes:
        local = resident[node][node]
        remote = resident[node].total() - local
        share = local / max(1, local + remote)
        placed = share >= LEAST_AT_HOME and local >= LEAST_OF_EVEN_SHARE * file_bytes / len(nodes)
        yield placed, f"node {node}: shard has {local / MIB:.0f} MiB here, {share:.2%} of its pages"
    total = sum(shard.total() for shard in resident.values())
    yield (
        total <= MOST_OF_FILE * file_bytes,
        f"all shards hold {total / MIB:.0f} MiB of a {file_bytes / MIB:.0f} MiB file",
    )


def fill_page_cache(model: Path, cpus: set[int]) -> None:
    """From one node, as a download or an earlier run would have."""
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    with model.open("rb") as file:
        while file.read(MIB):
            pass
    os.sched_setaffinity(0, everywhere)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", dest="model", type=Path, required=True, help="a GGUF in one file")
    parser.add_argument("--tensor-parallel", type=int, help="with 1, the check must fail")
    args = parser.parse_args()
    nodes = cpus_by_node()
    if len(nodes) < 2:
        sys.exit("error: this machine has one NUMA node; scripts/check/numa_guest emulates two")
    for node, cpus in nodes.items():
        print(f"node {node} has CPUs {sorted(cpus)}")
    try:
        fill_page_cache(args.model, nodes[min(nodes)])
        with LLM(args.model, context=64, chunk=16, tensor_parallel=args.tensor_parallel) as llm:
            verdicts = list(check_threads(nodes, run_and_watch_caller(llm)))
            wait_for_experts(llm)
            verdicts += check_pages(nodes, args.model.stat().st_size)
    except (ModelError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    for passed, finding in verdicts:
        print(f"{'ok' if passed else 'FAILED':6} {finding}")
    sys.exit(0 if all(passed for passed, _ in verdicts) else 1)


if __name__ == "__main__":
    main()

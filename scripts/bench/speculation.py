#!/usr/bin/env python3
"""Measures decode with and without speculation on the tasks in speculation_tasks.toml.

Our engines take turns every few tokens, so that a drifting machine treats them alike. llama.cpp's
server then answers the same token ids, once with each set of flags. Prefill is not timed.
"""

import argparse
import json
import socket
import subprocess
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from runtime import Sampling
from runtime.loader import Loader
from runtime.machine import read_machine
from runtime.responder import Chat, Responder, Task

_TURN = 16  # tokens
_CONTEXT = 1024
_PLAIN_PEER_TOKENS = 24  # its speed does not depend on the text
_PEER_FLAGS = [
    "--spec-type none",
    "--spec-type ngram-cache",
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7",
]


@dataclass(frozen=True)
class Timing:
    kind: str
    tokens: int
    seconds: float


def race(
    engines: dict[str, Responder], prompt: list[int], sampling: Sampling, kind: str
) -> dict[str, Timing]:
    generations = {name: e.start(Task(prompt, sampling)) for name, e in engines.items()}
    replies = {name: generation.reply for name, generation in generations.items()}
    for name, reply in replies.items():
        while not reply.sampled:
            generations[name].read()
    seconds = dict.fromkeys(replies, 0.0)
    while unfinished := [name for name, reply in replies.items() if not reply.finish_reason]:
        name = min(unfinished, key=lambda name: replies[name].sampled)
        reply, goal = replies[name], replies[name].sampled + _TURN
        time.sleep(0.005)  # until the other engine's workers have stopped spinning
        started = time.perf_counter()
        while reply.sampled < goal and not reply.finish_reason:
            generations[name].read()
        seconds[name] += time.perf_counter() - started
    if len({tuple(reply.tokens) for reply in replies.values()}) > 1:
        print(f"note: the replies to a task ({kind}) differ")
    return {name: Timing(kind, r.sampled - 1, seconds[name]) for name, r in replies.items()}


def _post(url: str, body: object) -> dict[str, dict[str, float]]:
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return dict(json.load(response))


@contextmanager
def llama_server(binaries: Path, model: str, threads: int, flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags += f" --host 127.0.0.1 --port {port} -t {threads} -c {_CONTEXT} -np 1"
    command = [str(binaries / "llama-server"), "-m", model, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{port}/completion"
            while server.poll() is None:
                time.sleep(0.2)
                with suppress(OSError):
                    _post(url, {"prompt": "Hello", "n_predict": 1})
                    break
            else:
                raise SystemExit(f"error: {' '.join(command)} exited with {server.returncode}")
            yield url
        finally:
            server.terminate()


def ask_peer(url: str, prompt: list[int], temperature: float, most: int, kind: str) -> Timing:
    body = {"prompt": prompt, "n_predict": most, "temperature": temperature, "seed": 1}
    timings = _post(url, body)["timings"]
    return Timing(kind, int(timings["predicted_n"]) - 1, timings["predicted_ms"] / 1000)


def print_table(results: dict[str, list[Timing]], kinds: list[str]) -> None:
    columns = {kind: [kind] for kind in kinds if kind != "chat"}
    columns |= {"those together": list(columns), "chat": ["chat"]}
    print("| tokens/s |", " | ".join(columns), "|\n|---" + "|---:" * len(columns) + "|")
    for name, timings in results.items():
        groups = [[t for t in timings if t.kind in wanted] for wanted in columns.values()]
        rates = [sum(t.tokens for t in g) / sum(t.seconds for t in g) if g else 0 for g in groups]
        print(f"| {name} |", " | ".join(f"{rate:.1f}" if rate else "" for rate in rates), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", help="also measure this draft model")
    parser.add_argument("--head", help="also measure `auto` with this file's MTP head")
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="the folder of llama-server")
    parser.add_argument("--peer-flags", nargs="+", default=_PEER_FLAGS, metavar="FLAGS")
    parser.add_argument("--kinds", nargs="+", help="default: all")
    parser.add_argument("-n", type=int, default=96, help="most tokens in a reply")
    parser.add_argument("--temp", type=float, default=0)
    args = parser.parse_args()
    tasks = tomllib.loads(Path(__file__).with_name("speculation_tasks.toml").read_text())
    kinds, threads = args.kinds or list(tasks), read_machine().usable_threads
    base = Loader(model=args.model, device="cpu", threads=threads, context=_CONTEXT)
    loaders = {"plain": replace(base, speculate="off"), "lookup": replace(base, speculate="lookup")}
    if args.head:
        loaders["auto, with the head"] = replace(base, model_draft=args.head)
    if args.draft:
        loaders["draft model"] = replace(base, model_draft=args.draft)

    results: dict[str, list[Timing]] = defaultdict(list)
    sampling = Sampling(temperature=args.temp, seed=1, max_tokens=args.n)
    with ExitStack() as stack:
        engines = {name: loader.responder() for name, loader in loaders.items()}
        for responder in engines.values():
            stack.enter_context(closing(responder.engine))
        prompts = [
            (kind, engines["plain"].encode(Chat([{"role": "user", "content": text}])))
            for kind in kinds
            for text in tasks[kind].values()
        ]
        for kind, prompt in prompts:
            for name, timing in race(engines, prompt, sampling, kind).items():
                results[name].append(timing)
        for name, responder in engines.items():
            stats = responder.engine.stats()
            right, guessed = stats.accepted_tokens, stats.drafted_tokens
            print(
                f"{name}: {stats.generated_tokens / stats.steps:.2f} tokens a step, "
                f"{right} of {guessed} guesses right ({right / max(1, guessed):.0%})"
            )
    for flags in args.peer_flags if args.llama_cpp else []:
        most = min(args.n, _PLAIN_PEER_TOKENS) if flags.endswith("none") else args.n
        with llama_server(args.llama_cpp, args.model, threads, flags) as url:
            timings = [ask_peer(url, prompt, args.temp, most, kind) for kind, prompt in prompts]
        results[f"llama.cpp `{flags}`"] = timings
    print_table(results, kinds)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Measures running servers from outside, over /v1/completions and /health.

Each round visits every server in turn, so that a drifting machine treats them alike. The client
shares its cores with the server, so it is kept light: bare sockets, and no parsing of events.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from urllib.parse import urlsplit

_TOKEN_IDS = range(300, 20000)  # ordinary tokens in any real vocabulary
_ABANDONED = 200


@dataclass
class Stream:
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of its events


@asynccontextmanager
async def request(url: str, path: str, body: object = None) -> AsyncIterator[asyncio.StreamReader]:
    """Leaving closes the connection, whatever has been read."""
    address, data = urlsplit(url), b"" if body is None else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = (
        f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    writer.write(head.encode() + data)
    try:
        if b" 200 " not in (status := await reader.readline()):
            raise SystemExit(f"error: {url}{path} answered {status.decode().strip()}")
        yield reader
    finally:
        writer.close()


def completion(prompt: int, reply: int) -> dict[str, object]:
    """Random tokens, so that no cache can help."""
    tokens = random.choices(_TOKEN_IDS, k=prompt)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return {"prompt": tokens, "max_tokens": reply, "ignore_eos": True, **streaming}


async def generate(url: str, prompt: int, reply: int, stream: Stream | None = None) -> Stream:
    stream, last = stream or Stream(), b""
    async with request(url, "/v1/completions", completion(prompt, reply)) as reader:
        while not (line := await reader.readline()).startswith(b"data: [DONE]"):
            if not line:
                raise SystemExit(f"error: {url} broke off a stream")
            if line.startswith(b"data: "):
                stream.arrivals.append(time.perf_counter())
                last = line
    if not re.search(rb'"completion_tokens": ?%d\b' % reply, last):
        raise SystemExit(f"error: {url} did not write {reply} tokens: {last!r:.300}")
    return stream


async def load(url: str, clients: int, prompt: int, reply: int) -> tuple[float, float, float]:
    """Total tokens/s, each stream's decode tokens/s, and the mean seconds to the first token."""
    streams = await asyncio.gather(*(generate(url, prompt, reply) for _ in range(clients)))
    seconds = max(s.arrivals[-1] for s in streams) - min(s.sent for s in streams)
    return (
        clients * reply / seconds,
        statistics.mean((reply - 1) / (s.arrivals[-1] - s.arrivals[0]) for s in streams),
        statistics.mean(s.arrivals[0] - s.sent for s in streams),
    )


async def compare(servers: dict[str, str], args: argparse.Namespace) -> None:
    results = defaultdict(list)
    for url in servers.values():
        await generate(url, 8, 4)
    for _ in range(args.rounds):
        for clients in args.clients:
            for name, url in servers.items():
                results[clients, name].append(await load(url, clients, args.prompt, args.reply))
    print("| Clients | Server | Total tokens/s | Decode tokens/s, each | First token, s |")
    print("|---|---|---|---|---|")
    for (clients, name), rounds in results.items():
        total, each, first = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {clients} | {name} | {total:.1f} | {each:.1f} | {first:.2f} |")


async def after_abandoning(url: str, prompt: int) -> float:
    """Seconds to a whole short reply, after a crowd of clients has asked and left."""
    crowd = asyncio.Barrier(_ABANDONED)

    async def abandon() -> None:
        async with request(url, "/v1/completions", completion(prompt, 1000)):
            await crowd.wait()

    await asyncio.gather(*(abandon() for _ in range(_ABANDONED)))
    stream = await generate(url, 16, 8)
    return stream.arrivals[-1] - stream.sent


async def during_prefill(url: str, prompt: int) -> tuple[float, float, float]:
    """The seconds that a long prefill takes, the slowest /health, and a stream's longest gap."""
    beside = Stream()
    running = asyncio.create_task(generate(url, 16, 1000, beside))
    while not beside.arrivals and not running.done():
        await asyncio.sleep(0.05)
    prefill, slowest = asyncio.create_task(generate(url, prompt, 1)), 0.0
    while not prefill.done():
        asked = time.perf_counter()
        async with request(url, "/health"):
            slowest = max(slowest, time.perf_counter() - asked)
        await asyncio.sleep(0.1)
    running.cancel()
    gap = max(b - a for a, b in pairwise([*beside.arrivals, time.perf_counter()]))
    return prefill.result().arrivals[0] - prefill.result().sent, slowest, gap


async def stress(servers: dict[str, str], long_prompt: int) -> None:
    print(
        f"| Server | Reply after {_ABANDONED} abandoned, s | Prefill of {long_prompt}, s "
        "| Slowest /health in it, s | Longest gap in another stream, s |\n|---|---|---|---|---|"
    )
    for name, url in servers.items():
        figures = await after_abandoning(url, 512), *await during_prefill(url, long_prompt)
        print(f"| {name} | {' | '.join(f'{figure:.3f}' for figure in figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("servers", nargs="+", metavar="NAME=URL", help="such as ours=http://127.0.0.1:8080")
    add("--clients", type=int, nargs="+", default=[1, 4, 8], metavar="N")
    add("-p", "--prompt", type=int, default=128, help="tokens in each prompt")
    add("-n", "--reply", type=int, default=64, help="tokens in each reply")
    add("-r", "--rounds", type=int, default=3)
    add("--stress", type=int, metavar="TOKENS", help="instead: a crowd that leaves; a long prompt")
    args = parser.parse_args()
    if not all("=http://" in server for server in args.servers):
        parser.error("each server must be NAME=http://HOST:PORT")
    if args.reply < 2:
        parser.error("a speed needs replies of 2 tokens or more")
    servers = dict(server.split("=", 1) for server in args.servers)
    try:
        asyncio.run(stress(servers, args.stress) if args.stress else compare(servers, args))
    except OSError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

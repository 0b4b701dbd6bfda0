"""Times our server from its launch, by its log."""

import http.client
import json
import os
import random
import re
import subprocess
import time
from collections.abc import Iterable, Sequence

from compare.lib.process import EngineError

_LOWEST_TOKEN, _HIGHEST_TOKEN = 100, 1000  # within any vocabulary


def time_server(command: Sequence[str], reply: tuple[int, int] | None) -> tuple[float, int]:
    """Seconds until a `reply` of so many tokens in and out ends, or else the load; peak memory."""
    started = time.perf_counter()
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            port = int(_await_line(server.stderr, r"Ready at .*:(\d+)")[1])
            if reply:
                _complete(port, *reply)
            else:
                _await_line(server.stderr, "The whole model is loaded|Memory is full of experts")
            seconds = time.perf_counter() - started
        finally:
            server.kill()
            _, server.returncode, usage = os.wait4(server.pid, 0)
    return seconds, usage.ru_maxrss * 1024


def _await_line(log: Iterable[str], pattern: str) -> re.Match[str]:
    line = ""
    for line in log:
        if found := re.search(pattern, line):
            return found
    raise EngineError(f"the server ended: {line.strip()}")


def _complete(port: int, prompt: int, generated: int) -> None:
    """The peers draw every token at random. A high temperature makes ours as varied."""
    tokens = random.Random(0).choices(range(_LOWEST_TOKEN, _HIGHEST_TOKEN), k=prompt)
    body = {"prompt": tokens, "max_tokens": generated, "ignore_eos": True}
    body |= {"temperature": 2, "seed": 0}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    answer = json.load(connection.getresponse())
    connection.close()
    if answer.get("usage", {}).get("completion_tokens") != generated:
        raise EngineError(f"the server answered {answer}")

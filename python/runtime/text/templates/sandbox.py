"""Renders untrusted chat templates in child processes, within fixed limits."""

import atexit
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_CPU_SECONDS = 5.0
MAX_BYTES = 1 << 30
MAX_CHARACTERS = 1 << 24
MAX_SOURCE_CHARACTERS = 1 << 20

_MAX_WORKERS = 8
_WAIT_SECONDS = 0.1  # for a busy worker, before another is started; about what a start takes
_FAILED = "the chat template failed:"


class TemplateRefusal(ValueError):
    """The template ended in an error, and did so in time."""


class _Worker:
    """Started on first use, and again after a template has killed it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> dict[str, str]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = _start()
        process = self._process
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(request + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
        except BaseException:  # after Ctrl-C, its reply would go to the next request
            self.stop()
            raise
        if line.endswith(b"\n"):
            reply: dict[str, str] = json.loads(line)
            return reply
        if process.wait() == -signal.SIGPROF:
            raise ValueError(f"{_FAILED} it ran past the limit of {MAX_CPU_SECONDS:g} seconds")
        raise ValueError(f"{_FAILED} its process ended with status {process.returncode}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("template_worker.py")
    return subprocess.Popen(
        [sys.executable, "-P", script, str(MAX_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of the terminal's Ctrl-C; it ends with its stdin
    )


class _Pool:
    """One worker, and more only for as long as a slow rendering would hold another up."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._idle: queue.Queue[_Worker] = queue.Queue(1)
        self._idle.put(_Worker())
        self._room = threading.Semaphore(_MAX_WORKERS)

    def ask(self, request: bytes) -> dict[str, str]:
        with self._room:
            try:
                worker = self._idle.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                worker = _Worker()
            try:
                return worker.ask(request)
            finally:
                try:
                    self._idle.put_nowait(worker)
                except queue.Full:
                    worker.stop()

    def stop(self) -> None:
        with suppress(queue.Empty):
            self._idle.get_nowait().stop()


_pool = _Pool()
atexit.register(_pool.stop)
os.register_at_fork(after_in_child=_pool.forget)


def render(source: str, variables: Mapping[str, Any] | None) -> str:
    """`variables` must be JSON data; with None the template is only compiled."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise ValueError(f"{_FAILED} it is past the limit of {MAX_SOURCE_CHARACTERS} characters")
    reply = _pool.ask(json.dumps([source, variables, MAX_CPU_SECONDS, MAX_CHARACTERS]).encode())
    if "error" in reply:
        raise TemplateRefusal(f"{_FAILED} {' '.join(reply['error'].split())}")
    return reply["text"]

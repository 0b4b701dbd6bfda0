"""Child processes for work on untrusted text, which may loop or allocate without bound.

A worker runs this file as a script, and calls the `answer` of another with each line of JSON.
Neither imports anything of ours, so a worker starts quickly.
"""

import atexit
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

MAX_BYTES = 1 << 30  # that a worker may allocate
_MAX_WORKERS = 8
_WAIT_SECONDS = 0.1  # for a busy worker, before another is started; about what a start takes


class WorkerDied(Exception):
    def __init__(self, status: int) -> None:
        self.status = status

    def reason(self, max_seconds: float) -> str:
        if self.status == -signal.SIGPROF:
            return f"it ran past the limit of {max_seconds:g} seconds"
        return f"its process ended with status {self.status}"


class _Worker:
    """Started on first use, and again after a request has killed it."""

    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of Ctrl-C; it ends with its stdin
            )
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
        if not line.endswith(b"\n"):
            raise WorkerDied(process.wait())
        return line

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


class WorkerPool:
    """One worker, and more only for as long as a slow request would hold another up."""

    def __init__(self, script: Path) -> None:
        self._command = [sys.executable, "-P", __file__, str(script)]
        self._forget()
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._forget)

    def ask(self, max_cpu_seconds: float, *arguments: Any) -> Any:
        line = json.dumps([max_cpu_seconds, *arguments]).encode()
        with self._room:
            try:
                worker = self._idle.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                worker = _Worker(self._command)
            try:
                return json.loads(worker.ask(line))
            finally:
                try:
                    self._idle.put_nowait(worker)
                except queue.Full:
                    worker.stop()

    def stop(self) -> None:
        with suppress(queue.Empty):
            self._idle.get_nowait().stop()

    def _forget(self) -> None:
        self._idle: queue.Queue[_Worker] = queue.Queue(1)
        self._idle.put(_Worker(self._command))
        self._room = threading.Semaphore(_MAX_WORKERS)


def _limit_memory() -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or soft > in_use + MAX_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_BYTES, hard))


def _serve(script: str) -> None:
    spec = spec_from_file_location("worker", script)
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    _limit_memory()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for line in sys.stdin.buffer:
        seconds, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends this process
        reply = module.answer(*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])

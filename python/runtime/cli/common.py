"""What every command shares: flag parsing, one-line errors and progress bars."""

import argparse
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from runtime.errors import ModelError
from runtime.progress import Progress

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_DRAWS = 0.1


class Parser(argparse.ArgumentParser):
    """Takes whole flag names only, and reports a mistake in one line."""

    def __init__(self, prog: str | None = None, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        report_error(f"{message} (see --help)")
        sys.exit(2)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        # Even with allow_abbrev off, argparse reads `-sy` as `-sys` and `-sm` as `-s m`.
        return []


def report_error(problem: object) -> None:
    if isinstance(problem, OSError) and problem.strerror:
        problem = (f"{problem.filename}: " if problem.filename else "") + problem.strerror
    line = " ".join(str(problem).split())
    # Messages quote names from files, which must not reach the terminal as escapes.
    print(
        "error:", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr
    )


def run(main: Callable[[], int | None]) -> NoReturn:
    """Runs a command and exits, with no traceback for a failure that is not a bug."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = main() or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except (ModelError, ValueError, OSError, MemoryError) as error:
        report_error(error if str(error) else type(error).__name__)
        status = 1
    try:
        sys.stdout.flush()
    except OSError:
        # Python would try again on its way out, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Draws the jobs that last on stderr, if it is a terminal. A finished job leaves no trace."""
    if not sys.stderr.isatty():
        yield lambda label, done, total: None
        return
    bar = _Bar()
    try:
        yield bar.update
    finally:
        bar.erase()


class _Bar:
    """Shows the latest job. Only `update` draws, so no thread competes with the job for a core."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_job = False
        self._next_draw = 0.0
        self._display: rich.progress.Progress | None = None

    def update(self, label: str, done: int, total: int) -> None:
        with self._lock:
            now = time.monotonic()
            if done >= total:
                self.erase()
            elif not self._in_job:
                self._in_job, self._next_draw = True, now + _SECONDS_BEFORE_BAR
            elif now >= self._next_draw:
                self._next_draw = now + _SECONDS_BETWEEN_DRAWS
                self._draw(label, done, total)

    def erase(self) -> None:
        if self._display:
            self._display.stop()
        self._display, self._in_job = None, False

    def _draw(self, label: str, done: int, total: int) -> None:
        if self._display is None:
            self._display = _new_display()
            self._display.add_task(label, total=total, completed=done)
            self._display.start()
        task = self._display.task_ids[0]
        self._display.update(task, description=label, completed=done, total=total, refresh=True)


def _new_display() -> "rich.progress.Progress":
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )

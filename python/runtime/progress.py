"""How long jobs report, and the two ways to show it: a bar, and lines in a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

# Called with a label, the amount done and the total. A job ends with done == total.
Progress = Callable[[str, int, int], None]

SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_DRAWS = 0.1


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def meanwhile(chore: Callable[[], object], progress: Progress | None) -> Progress:
    """Calls a cached `chore` at each report, when other threads are doing the job."""

    def report(label: str, done: int, total: int) -> None:
        chore()
        if progress:
            progress(label, done, total)

    return report


class ProgressLines:
    """A `Progress` that logs the jobs that last, for where there is no terminal."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._label: str | None = None
        self._first, self._begun, self._written = 0, 0.0, 0.0

    def __call__(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total:
            self._label = None
        elif label != self._label:
            self._label, self._first, self._begun, self._written = label, done, now, now
        elif now - self._written >= SECONDS_BETWEEN_LINES and done > self._first:
            self._written = now
            left = (now - self._begun) * (total - done) / (done - self._first)
            self._log.info("%s: %d%%, %s left", label, done * 100 // total, duration(left))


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

"""The threads that read and pack weights, and the order in which they take their work.

Each takes a piece from its read to its packing, so the disk, the packing and the clearing of pages
overlap from one thread to the next.
"""

import atexit
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Protocol

from runtime._native import Caching
from runtime.errors import ModelError
from runtime.graph.weight import CACHING, ONE_OF_MANY
from runtime.machine import Team

IDLE_SECONDS = 0.05  # longer than the gap between two steps of a reply
READER_BYTES = 6 << 20  # a thread's buffer, and what a view of the file may copy
_IDLE_GAPS_PER_JOB = 4  # steps that never pause let one background job through in so long
_JOBS_FORGIVEN = 25  # so the first seconds of steps are left alone
_SECONDS_TO_RETIRE = 2.0
_SECONDS_BETWEEN_TICKS = 0.05
_MIN_THREADS, _MAX_THREADS = 4, 16  # for a team


def reader_count(team: Team) -> int:
    return min(_MAX_THREADS, max(_MIN_THREADS, len(team.workers)))


class Piece(Protocol):
    """What one thread reads at a time."""

    @property
    def team(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    def load(self, join: Callable[[int], None]) -> None:
        """`join` moves the thread to a team."""


class Job:
    """Pieces that succeed or fail together. `on_end` is called under the readers' lock."""

    def __init__(
        self, pieces: Iterable[Piece], on_end: Callable[["Job"], None] | None = None
    ) -> None:
        self.waiting = deque(pieces)
        self.on_end = on_end
        self.error: BaseException | None = None
        self.running = self.bytes_done = 0
        self.has_begun = self.has_ended = self.is_urgent = False


class Readers:
    """Urgent jobs go first, then those for a later layer, and the background only between steps.

    Threads start when there is work, and end when there has been none for a while. Whoever calls
    `submit`, `hurry`, `cancel` or `ended.wait` holds `lock`.
    """

    def __init__(self, teams: list[Team]) -> None:
        self.lock = threading.RLock()
        self.ended = threading.Condition(self.lock)  # of any job
        self.caching = Caching.KEEP
        self.team_count = len(teams)
        self.promised = 0  # bytes of memory that experts are yet to take
        self._cpus = [{cpu for cpus in team.workers for cpu in cpus} for team in teams]
        turns = range(max(map(reader_count, teams)))
        self._homes = [i for n in turns for i, team in enumerate(teams) if n < reader_count(team)]
        self._threads: dict[int, threading.Thread] = {}  # by their place in `_homes`
        self._posted = threading.Condition(self.lock)
        self._urgent: deque[Job] = deque()
        self._ahead: deque[Job] = deque()
        self._background: deque[Iterator[Job]] = deque()
        self._in_background: Job | None = None
        self._running_ahead = 0
        self._busy_until, self._jobs_owed = 0.0, -float(_JOBS_FORGIVEN)
        self.is_stopped = False
        self._process = os.getpid()
        _open.add(self)

    def submit(self, job: Job, *, urgent: bool = True) -> None:
        job.is_urgent = urgent
        (self._urgent if urgent else self._ahead).append(job)
        self._wake(len(job.waiting))

    def hurry(self, job: Job) -> None:
        if job.waiting and not job.is_urgent:
            with suppress(ValueError):
                self._ahead.remove(job)
            self.submit(job)

    def cancel(self, job: Job, error: BaseException) -> None:
        """It ends once the pieces that have begun are done."""
        if job.waiting:
            job.waiting.clear()
            job.error = job.error or error
            self._end_if_done(job)

    def cancel_guesses(self) -> None:
        """Those that have not begun."""
        for job in [job for job in self._ahead if not job.has_begun]:
            self._ahead.remove(job)
            self.cancel(job, InterruptedError())

    def in_background(self, jobs: Iterator[Job]) -> None:
        """Each is taken from the iterator under the lock."""
        with self.lock:
            self._background.append(jobs)
            self._busy_until = max(self._busy_until, time.monotonic() + IDLE_SECONDS)
            self._wake(1)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Surrounds a step."""
        start, self._busy_until = time.monotonic(), math.inf
        try:
            yield
        finally:
            now = time.monotonic()
            self._busy_until = now + IDLE_SECONDS
            owed = self._jobs_owed + (now - start) / (_IDLE_GAPS_PER_JOB * IDLE_SECONDS)
            self._jobs_owed = min(owed, 1)

    def wait(self, jobs: Collection[Job], tick: Callable[[], None]) -> None:
        """Until all have ended. `tick` is called meanwhile and at the end, and may raise."""
        left = list(jobs)

        def have_ended() -> bool:
            while left and left[-1].has_ended:
                left.pop()
            if left and self.is_stopped:
                raise ModelError("the model is closed")
            return not left

        while left:
            with self.lock:
                self.ended.wait_for(have_ended, _SECONDS_BETWEEN_TICKS)
            tick()

    def run(self, job: Job, tick: Callable[[], None] = lambda: None) -> None:
        """Ahead of other work and to its end. Raises what a piece or `tick` raised."""
        try:
            with self.lock:
                self.submit(job)
            self.wait([job], tick)
        finally:
            with self.lock:
                self.cancel(job, InterruptedError())
        if job.error:
            raise job.error

    def stop(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self.is_stopped = True

    def close(self) -> None:
        """Waits for the pieces that have begun."""
        self.stop()
        if os.getpid() != self._process:
            return
        with self.lock:
            self._posted.notify_all()
            threads = list(self._threads.values())
            self._background.clear()
        for thread in threads:
            thread.join()

    def _wake(self, count: int) -> None:
        self._posted.notify(count)
        if len(self._threads) < len(self._homes) and not self.is_stopped:
            free = [place for place in range(len(self._homes)) if place not in self._threads]
            for place in free[:count]:
                thread = threading.Thread(None, self._serve, "reader", (place,), daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # past a limit on threads; fewer will do
                    if self._threads:
                        return
                    raise
                self._threads[place] = thread

    def _serve(self, place: int) -> None:
        home, joined = self._homes[place], None

        def join(team: int) -> None:
            nonlocal joined
            if team != joined:
                joined = team
                with suppress(OSError):  # the pool warns of it
                    os.sched_setaffinity(0, self._cpus[team])

        ONE_OF_MANY.set(True)
        while work := self._await_work(place, home):
            job, piece, is_ahead = work
            error = None
            try:
                CACHING.set(self.caching)
                piece.load(join)
            except BaseException as problem:
                error = problem
            with self.lock:
                job.running -= 1
                job.bytes_done += piece.nbytes
                self._running_ahead -= is_ahead
                if error:
                    job.waiting.clear()
                    job.error = error
                self._end_if_done(job)
            del work, job, piece  # which may be all that keeps a matrix

    def _await_work(self, place: int, home: int) -> tuple[Job, Piece, bool] | None:
        with self.lock:
            since = time.monotonic()
            while not self.is_stopped:
                if job := self._next_job():
                    near = enumerate(islice(job.waiting, 2 * len(self._cpus)))
                    index = next((index for index, piece in near if piece.team == home), 0)
                    piece = job.waiting[index]
                    del job.waiting[index]
                    is_ahead = not job.is_urgent and job is not self._in_background
                    job.has_begun = True
                    job.running += 1
                    self._running_ahead += is_ahead
                    return job, piece, is_ahead
                keeps_watch = self._background and place == min(self._threads)
                if time.monotonic() - since >= _SECONDS_TO_RETIRE and not keeps_watch:
                    break
                self._posted.wait(min(IDLE_SECONDS if keeps_watch else 1, _SECONDS_TO_RETIRE))
            del self._threads[place]
            return None

    def _next_job(self) -> Job | None:
        if job := _first_with_work(self._urgent):
            return job
        if job := _first_with_work(self._ahead):
            # The other threads stay free for what the step turns out to need.
            return job if 2 * self._running_ahead < len(self._homes) else None
        if self._in_background and self._in_background.waiting:
            return self._in_background
        self._in_background = None
        is_idle = time.monotonic() >= self._busy_until
        while self._background and (is_idle or self._jobs_owed >= 1):
            if job := next(self._background[0], None):
                self._in_background, self._jobs_owed = job, 0
                self._wake(len(self._homes) * is_idle)
                return job
            self._background.popleft()
        return None

    def _end_if_done(self, job: Job) -> None:
        if not job.waiting and not job.running:
            job.has_ended = True
            if job.on_end:
                job.on_end(job)
            self.ended.notify_all()


def _first_with_work(jobs: deque[Job]) -> Job | None:
    while jobs and not jobs[0].waiting:
        jobs.popleft()
    return jobs[0] if jobs else None


_open = weakref.WeakSet[Readers]()


def promised_bytes() -> int:
    """What the models of this process will take, though the system still counts it as free."""
    return sum(readers.promised for readers in list(_open) if not readers.is_stopped)


@atexit.register
def _close_all() -> None:
    """A thread that comes back from native code after the interpreter has gone would abort."""
    for readers in list(_open):
        readers.close()

"""Runs many requests on one back end.

The thread that takes a step is one of the back end's workers, and the others spin. So a blocking
reader takes the steps itself, for everyone, unless another thread is already doing so; only
readers in an event loop need a thread of the engine's own.
"""

import atexit
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from functools import partial
from itertools import islice

from runtime.engine.batching import SequenceChunk, build_batch
from runtime.engine.cache.disk import DiskCache
from runtime.engine.cache.pages import PagePool
from runtime.engine.cache.states import StatePool
from runtime.engine.job import Job, Update
from runtime.engine.request import HIDDEN, FinishReason, Request
from runtime.engine.restoring import restore
from runtime.engine.sampling.request import Token
from runtime.engine.scheduler import Scheduler, Sequence
from runtime.engine.speculation.speculator import Speculator
from runtime.engine.stats import Stats
from runtime.graph.backend import (
    MAX_SEQUENCES,
    Backend,
    HasOutputs,
    LoadsLate,
    PagedCache,
    SpoiledCacheError,
    max_draft,
    outcome_of,
)
from runtime.interrupts import DeferredInterrupt, allow_interrupt

MAX_QUEUE = 256
# A state is large, so those between turns, as in a tool loop, are not written as they come.
_STATES_SAVED_AT_CLOSE = 4


class QueueFullError(RuntimeError):
    """Too many requests are waiting already."""


class Engine:
    """Owns all that it is given. Any thread may call any method; each job has one reader.

    In a forked child the lock may be held for ever, so every call raises or does nothing.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        max_sequences: int = MAX_SEQUENCES,
        max_queue: int = MAX_QUEUE,
        speculator: Speculator | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        if max_sequences < 1 or max_queue < 0:
            raise ValueError("at least one request must be able to run, and 0 or more to wait")
        if speculator and speculator.max_draft > max_draft(backend):
            raise ValueError("the back end cannot take back so long a draft")
        self.backend = backend
        self.max_sequences = max_sequences
        self._max_queue = max_queue
        self._speculator = speculator
        self._disk = disk
        self._head = speculator.head if speculator else None
        self._pages: PagedCache = self._head.pages if self._head else backend
        self._scheduler = Scheduler(
            PagePool(self._pages), backend.chunk, max_sequences, disk, self._empty_states()
        )
        self._jobs: dict[Sequence, Job] = {}  # those that have not ended
        self._totals: Counter[str] = Counter()
        self._finished: Counter[FinishReason] = Counter()
        self._changed = threading.Condition()  # guards all state; never held across a step
        self._stepping: int | None = None  # the thread that is in a step
        self._exiting: int | None = None  # the thread that is ending the program
        self._closed = False
        self._thread: threading.Thread | None = None
        self._process = os.getpid()
        if isinstance(backend, LoadsLate):
            backend.on_loading = partial(Engine._while_loading, weakref.proxy(self))
        self._at_exit = partial(Engine._hold_other_threads, weakref.ref(self))
        atexit.register(self._at_exit)

    def submit(self, request: Request, *, has_place: bool = False) -> Job:
        """Raises ValueError or QueueFullError before any work. Read the job out, or cancel it.

        With `has_place` it shares an earlier request's place in the queue, and is never refused.
        """
        self._refuse_if_forked()
        request.check(self.backend.vocab_size, self.backend.context)
        job = Job(request, self.backend.context)
        with DeferredInterrupt(), self._changed:
            if self._closed:
                raise ValueError("the model is closed")
            if not has_place and self._scheduler.backlog >= self._max_queue:
                raise QueueFullError(f"the queue is full: {self._max_queue} requests are waiting")
            self._jobs[job.sequence] = job
            self._scheduler.waiting.append(job.sequence)
            self._changed.notify_all()
        return job

    def read(self, job: Job) -> Update:
        """Waits for the job's next chunk of prefill, its next tokens or its end."""
        self.wait([job])
        with self._changed:
            return self._take_update(job)

    def wait(self, jobs: Collection[Job]) -> None:
        """Until one of them has an update."""
        self._refuse_if_forked()
        while True:
            with self._changed:
                while not (ready := any(job.has_update for job in jobs)) and self._must_wait:
                    self._changed.wait()
                if ready:
                    return
            self._try_step()

    async def read_async(self, job: Job) -> Update:
        """As `read`. Cancelling the wait, as a timeout does, loses nothing and stops nothing."""
        import asyncio

        self._refuse_if_forked()
        while True:
            with self._changed:
                if job.has_update:
                    return self._take_update(job)
                if self._thread is None:
                    self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
                    self._thread.start()
                updated, loop = asyncio.Event(), asyncio.get_running_loop()
                job.wake = partial(loop.call_soon_threadsafe, updated.set)
            await updated.wait()

    def cancel(self, job: Job, reason: FinishReason = "cancelled") -> None:
        """Stops the job after the step in progress; its work stays cached. Harmless if it ended."""
        if self._is_forked:
            return
        with DeferredInterrupt(), self._changed:
            self._end(job, reason)
            if not self._stepping:
                self._scheduler.drop_ended()
            self._changed.notify_all()

    def stats(self) -> Stats:
        self._refuse_if_forked()
        with self._changed:
            return Stats.of(self._scheduler, self._totals, self._finished)

    def close(self) -> None:
        """Fails the jobs that are left, waits for the step and the disk, and frees the model."""
        if self._is_forked:
            return
        with DeferredInterrupt():
            with self._changed:
                if self._closed:
                    return
                self._closed = True
                atexit.unregister(self._at_exit)
                for job in list(self._jobs.values()):
                    self._end(job, "error", ValueError("the model is closed"))
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._stepping)
                self._scheduler.drop_ended()
                if self._disk and (states := self._scheduler.states):
                    if self._head:  # a state's last page is not full
                        self._head.pages.flush()
                    self._scheduler.save_states(states.newest(_STATES_SAVED_AT_CLOSE))
            if self._thread:
                self._thread.join()
        with closing(self.backend):
            if self._disk:  # first, as it reads a head's pages too
                self._disk.close()
            if self._speculator:
                self._speculator.close()

    @property
    def _is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def _must_wait(self) -> bool:
        return bool(self._stepping) or self._exiting not in (None, threading.get_ident())

    @staticmethod
    def _hold_other_threads(reference: "weakref.ref[Engine]") -> None:
        """A daemon thread that came out of a step after the interpreter had gone would abort."""
        if (engine := reference()) and not engine._is_forked:
            with engine._changed:
                engine._exiting = threading.get_ident()
                engine._changed.wait_for(lambda: not engine._stepping)

    def _refuse_if_forked(self) -> None:
        if self._is_forked:
            raise ValueError("a loaded model's threads do not survive fork()")

    def _while_loading(self, *_: object) -> None:
        """A step may wait minutes for a disk. It is given up if that costs nobody else a reply."""
        if self._closed:
            raise ValueError("the model is closed")
        if self._exiting not in (None, self._stepping):
            raise SystemExit  # which ends a thread quietly
        if len(self._jobs) <= 1:
            allow_interrupt()

    def _empty_states(self) -> StatePool | None:
        count = self.backend.state_count
        return StatePool(count, self.backend.page_size) if count else None

    def _take_update(self, job: Job) -> Update:
        if job.sequence.paused:
            self._changed.notify_all()  # there is work again
        return job.take_update()

    def _serve(self) -> None:
        while True:
            with self._changed:
                while not self._closed and (self._must_wait or not self._scheduler.has_work):
                    self._changed.wait()
                if self._closed:
                    return
            self._try_step()

    def _try_step(self) -> None:
        with DeferredInterrupt():
            with self._changed:
                if self._must_wait or self._closed:
                    return
                self._stepping = threading.get_ident()
            try:
                self._step()
            except BaseException as error:
                self._recover(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                with self._changed:
                    self._stepping = None
                    self._scheduler.drop_ended()
                    self._changed.notify_all()

    def _step(self) -> None:
        with self._changed:
            jobs = self._jobs.copy()  # as they are now: any may be cancelled during the step
            self._scheduler.drop_ended()
            chunks = self._scheduler.plan()
            for sequence, chunk in chunks.items():
                if jobs[sequence].begin(chunk.past):
                    jobs[sequence].notify()
            restoring = [sequence for sequence in self._scheduler.running if sequence.restoring]
        if chunks:
            self._compute(chunks, jobs)
        for sequence in restoring:
            self._restore(sequence)

    def _compute(self, chunks: dict[Sequence, SequenceChunk], jobs: dict[Sequence, Job]) -> None:
        speculator = self._add_drafts(chunks, jobs)
        if len(jobs) == 1:
            [(sequence, chunk)] = chunks.items()
            if jobs[sequence].decodes(chunk) and not chunk.drafted and not chunk.changes_slot:
                self._decode_alone(jobs[sequence], chunk)
                return
        batch, started = build_batch(list(chunks.values())), time.perf_counter()
        logits, errors = outcome_of(self.backend.step, batch)
        failed = {sequence: errors[at] for at, sequence in enumerate(chunks) if at in errors}
        if speculator:
            speculator.costs.observe(len(chunks), len(batch.tokens), time.perf_counter() - started)
        if self._head:
            self._head.follow(chunks, batch)
        choices: list[list[Token | Exception | None]] = []
        row, hidden = 0, None
        for sequence, chunk in chunks.items():
            job, rows = jobs[sequence], slice(row, row := row + chunk.outputs)
            if sequence in failed:
                choices.append([None])
                continue
            if job.on_hidden and chunk.outputs:
                assert isinstance(self.backend, HasOutputs)
                hidden = self.backend.output(HIDDEN, batch) if hidden is None else hidden
                job.on_hidden(chunk.past + len(chunk.tokens) - chunk.outputs, hidden[rows])
            choices.append(job.outcomes(logits[rows], chunk))
        with self._changed:
            self._totals["steps"] += 1
            for (sequence, chunk), outcomes in zip(chunks.items(), choices, strict=True):
                if sequence in failed:
                    self._spoil(jobs[sequence], failed[sequence])
                    continue
                known, accepted = len(chunk.tokens) - chunk.drafted, len(outcomes) - 1
                self._totals["prefilled"] += known * (chunk.past < jobs[sequence].prompt_length)
                self._totals["drafted"] += chunk.drafted
                self._totals["accepted"] += accepted
                self._scheduler.commit(sequence, chunk.tokens[: known + accepted])
                for stop, outcome in enumerate(outcomes, chunk.past + known):
                    if not sequence.ended:
                        self._deliver(jobs[sequence], stop, outcome)

    def _decode_alone(self, job: Job, chunk: SequenceChunk) -> None:
        """Steps on without planning, until an update, company, a draft or the end of the page.

        Each step flushes the caches, so the code that is skipped would run slowly.
        """
        sequence, speculator, size = job.sequence, self._speculator, self.backend.page_size
        batch, stop, durations = build_batch([chunk]), chunk.past, []
        alone, spare_rows = {sequence: chunk}, self.backend.chunk - 1
        while True:
            started = time.perf_counter()
            (logits, errors), stop = outcome_of(self.backend.step, batch), stop + 1
            if errors:
                with self._changed:
                    return self._spoil(job, errors[0])
            durations.append(time.perf_counter() - started)
            if self._head:
                self._head.follow(alone, batch)
            outcome: Token | Exception
            try:
                outcome = job.sampler.sample(logits[0])
            except Exception as error:
                outcome = error
            with self._changed:
                self._totals["steps"] += 1
                if not sequence.ended:
                    self._deliver(job, stop, outcome)
                if job.has_update or len(self._jobs) > 1 or stop % size == 0:
                    break
            if speculator and speculator.draft(alone, {sequence: job.room}, spare_rows):
                break
            batch.tokens[0], batch.past[0] = sequence.tokens[stop], stop
        with self._changed:
            self._scheduler.commit(sequence, sequence.tokens[chunk.past : stop])
        if speculator:
            for seconds in durations:
                speculator.costs.observe(1, 1, seconds)

    def _add_drafts(
        self, chunks: dict[Sequence, SequenceChunk], jobs: dict[Sequence, Job]
    ) -> Speculator | None:
        """Returns the speculator if it had a say: beside a prefill no arithmetic is spare."""
        if not self._speculator or not all(jobs[s].decodes(chunk) for s, chunk in chunks.items()):
            return None
        room = {sequence: jobs[sequence].room for sequence in chunks}
        if drafts := self._speculator.draft(chunks, room, self.backend.chunk - len(chunks)):
            with self._changed:
                for sequence, draft in drafts.items():
                    chunks[sequence] = self._scheduler.add_draft(sequence, chunks[sequence], draft)
        return self._speculator

    def _restore(self, sequence: Sequence) -> None:
        """Reads about a chunk of its next pages from disk, so that others keep moving."""
        assert self._disk
        if sequence.restored is None:
            sequence.restored = restore(sequence, self._scheduler, self._disk, self._changed)
        pages = self._scheduler.pool.pages_for(self.backend.chunk)
        gained = list(islice(sequence.restored, pages))
        with self._changed:
            self._totals["restored"] += sum(gained)
            sequence.restoring = len(gained) == pages

    def _deliver(self, job: Job, stop: int, outcome: Token | Exception | None) -> None:
        if isinstance(outcome, Exception):
            self._end(job, "error", outcome)
            return
        self._totals["generated"] += outcome is not None
        if reason := job.advance(stop, outcome):
            self._end(job, reason)
        if job.announce():
            job.notify()

    def _end(self, job: Job, reason: FinishReason, error: BaseException | None = None) -> None:
        if self._jobs.pop(job.sequence, None) is None:
            return
        job.end(reason, error)
        self._finished[reason] += 1
        if job.sequence.cached_tokens is not None:
            self._totals["prompt"] += job.prompt_length
            self._totals["cached"] += job.sequence.cached_tokens
        job.notify()

    def _spoil(self, job: Job, error: BaseException) -> None:
        self._scheduler.spoil(job.sequence)
        self._end(job, "error", error)

    def _recover(self, error: BaseException) -> None:
        """After a failed step the cache starts empty. Its users fail, unless they can go again."""
        if not isinstance(error, Exception):
            error = RuntimeError(f"the step was cut short by {type(error).__name__}")
        with self._changed:
            for sequence in self._scheduler.restart(PagePool(self._pages), self._empty_states()):
                if (job := self._jobs.get(sequence)) and not isinstance(error, SpoiledCacheError):
                    self._end(job, "error", error)

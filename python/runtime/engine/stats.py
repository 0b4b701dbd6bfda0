"""What an engine is doing, and has done."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from runtime.engine.request import FinishReason
from runtime.engine.scheduler import Scheduler


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    pages: int
    pages_in_use: int
    pages_cached: int  # in no request's use, but reusable
    # Totals since the start. Prompts are counted when their request ends, if it ever ran.
    steps: int
    prompt_tokens: int
    cached_tokens: int
    prefilled_tokens: int  # computed; these are counted at each step
    restored_tokens: int  # read from disk
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    preemptions: int
    finished: dict[FinishReason, int]

    @classmethod
    def of(
        cls, scheduler: Scheduler, totals: Counter[str], finished: Counter[FinishReason]
    ) -> Self:
        pool = scheduler.pool
        return cls(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages=pool.count,
            pages_in_use=pool.count - pool.available,
            pages_cached=pool.idle,
            steps=totals["steps"],
            prompt_tokens=totals["prompt"],
            cached_tokens=totals["cached"],
            prefilled_tokens=totals["prefilled"],
            restored_tokens=totals["restored"],
            generated_tokens=totals["generated"],
            drafted_tokens=totals["drafted"],
            accepted_tokens=totals["accepted"],
            preemptions=scheduler.preemptions,
            finished=dict(finished),
        )

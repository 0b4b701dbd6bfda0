"""A submitted request, as its consumer and the engine share it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from runtime.engine.batching import SequenceChunk
from runtime.engine.request import FinishReason, Request
from runtime.engine.sampling.request import Token
from runtime.engine.sampling.sampler import Sampler
from runtime.engine.scheduler import Sequence
from runtime.graph.weight import Floats

# A job with this many unread tokens gives up its slot and its pages until they are read.
_MAX_UNREAD = 64
# A reader runs on cold caches, and in an event loop on a worker's core, which stalls a step for up
# to a millisecond. So a fast stream's tokens go out together, at moments that all jobs share.
_FLUSH_INTERVAL = 0.1
_SHORT_PREFILL = 64  # tokens; over too soon to be worth such a stall


@dataclass(frozen=True, slots=True)
class Update:
    """What has happened since the last read."""

    tokens: list[Token]  # never a stop token
    prefilled: int  # prompt tokens done so far, the cached ones included
    cached_tokens: int
    finish_reason: FinishReason | None
    prefill_seconds: float  # from submission, so time in the queue counts
    decode_seconds: float
    queued_seconds: float  # of `prefill_seconds`
    end_token: Token | None = None  # the stop token, if one ended the job


class Job:
    """The engine's lock guards everything but sampling, which only the stepping thread does."""

    def __init__(self, request: Request, context: int) -> None:
        prompt = [int(token) for token in request.prompt]
        first_logits = 0 if request.on_prompt_logits else len(prompt) - 1
        if request.on_hidden:
            first_logits = request.first_hidden
        self.sequence = Sequence(
            prompt, first_logits, request.scope, request.adapter, request.embeddings, request.turns
        )
        self.prompt_length = len(prompt)
        self.has_update = False
        self.wake: Callable[[], object] | None = None  # called once, at the next update
        self.on_hidden = request.on_hidden
        self._request = request
        self.sampler = Sampler(request)
        self._max_length = context
        if request.sampling.max_tokens is not None:
            self._max_length = min(context, len(prompt) + request.sampling.max_tokens)
        self._unread: list[Token] = []
        self._end_token: Token | None = None
        self._prefilled = 0
        self._interval = 0.0
        self._finish_reason: FinishReason | None = None
        self._error: BaseException | None = None
        self._submitted = self._prefill_end = self._stepped = time.perf_counter()
        self._begun: float | None = None

    @property
    def room(self) -> int:
        """How many guesses could follow a decode and be of use."""
        return self._max_length - len(self.sequence.tokens) - 1

    def decodes(self, chunk: SequenceChunk) -> bool:
        return self.prompt_length < len(self.sequence.tokens) == chunk.past + 1

    def begin(self, past: int) -> bool:
        """Before each step. True if it made an update, to say that a long prefill starts."""
        if self._begun is not None:
            return False
        self._begun = self._prefill_end = self._stepped = time.perf_counter()
        self._prefilled = past
        self.has_update |= self.prompt_length - past > _SHORT_PREFILL
        return self.has_update

    def outcomes(self, logits: Floats, chunk: SequenceChunk) -> list[Token | Exception | None]:
        """One for the chunk itself, and one more for each guess that was right."""
        outcomes: list[Token | Exception | None] = []
        try:
            for token in self._choose(logits, chunk):
                outcomes.append(token)
        except Exception as error:
            outcomes.append(error)
        return outcomes or [None]

    def _choose(self, logits: Floats, chunk: SequenceChunk) -> Iterator[Token]:
        """Uses the chunk's logits, and samples if it is time to."""
        known = len(chunk.tokens) - chunk.drafted
        observe, stop = self._request.on_prompt_logits, chunk.past + known
        if observe and len(logits) and stop <= self.prompt_length:
            observe(stop - len(logits), logits)
        if len(self.sequence.tokens) == stop < self._max_length:
            rows = logits[-1 - chunk.drafted :]
            yield from self.sampler.verify(rows.copy() if observe else rows, chunk.tokens[known:])

    def advance(self, stop: int, token: Token | None) -> FinishReason | None:
        """Records a step that reached `stop`, and says why the job must end, if it must."""
        self._stepped = time.perf_counter()
        if self._prefilled < self.prompt_length:
            self._prefilled, self._prefill_end = max(self._prefilled, stop), self._stepped
        tokens = self.sequence.tokens
        if token is None:
            return "length" if stop == len(tokens) else None
        if token.id in self._request.stop_tokens:
            self._end_token = token
            return "stop"
        tokens.append(token.id)
        self._unread.append(token)
        self.sequence.paused = len(self._unread) >= _MAX_UNREAD
        return "length" if len(tokens) == self._max_length else None

    def announce(self) -> bool:
        """Makes an update of the steps recorded so far, if it is time to."""
        last, self._interval = self._interval, self._stepped // _FLUSH_INTERVAL
        starting = len(self.sequence.tokens) <= self.prompt_length + 1
        self.has_update |= (
            starting or self._interval != last or len(self._unread) >= _MAX_UNREAD // 2
        )
        return self.has_update

    def notify(self) -> None:
        wake, self.wake = self.wake, None
        if wake:
            with suppress(RuntimeError):  # the reader's event loop has closed
                wake()

    def end(self, reason: FinishReason, error: BaseException | None) -> None:
        self._finish_reason, self._error = reason, error
        self.sequence.ended = self.has_update = True

    def take_update(self) -> Update:
        """A failure is raised once the tokens from before it have been read."""
        if self._error and not self._unread:
            raise self._error
        tokens, self._unread = self._unread, []
        self.sequence.paused = False
        self.has_update = self.sequence.ended
        return Update(
            tokens,
            self._prefilled,
            self.sequence.cached_tokens or 0,
            None if self._error else self._finish_reason,
            self._prefill_end - self._submitted,
            self._stepped - self._prefill_end,
            (self._begun or self._submitted) - self._submitted,
            self._end_token,
        )

"""The one path from a prompt to a reply's text, for the Python API, the chat and the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from runtime.engine import (
    Constraint,
    ContextError,
    Engine,
    FinishReason,
    Job,
    Request,
    Sampling,
    Token,
    Update,
)
from runtime.engine.inputs import Inputs
from runtime.engine.sampling import overlay
from runtime.engine.sampling.logprobs import Logprobs, score
from runtime.graph.weight import Floats
from runtime.text import (
    Answer,
    CallStart,
    ChatTemplate,
    Detokenizer,
    Event,
    Reasoning,
    ReplyParser,
    StopMatcher,
    Tokenizer,
)
from runtime.text.messages import read_messages

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_SLOW_CHARACTERS = 1 << 20  # about a second of tokenizing
_SLICE = 1 << 16


@dataclass(frozen=True, slots=True)
class Piece:
    """What one read adds to a reply; nothing, if it only reports a chunk of prefill."""

    events: list[Event]
    tokens: list[Token]


class _PlainParser:
    """As `ReplyParser`, for a completion: all its text is the answer."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopMatcher(stops)

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def push(self, token: int) -> list[Event]:
        text = self._stops.push(self._detokenizer.push(token))
        return [Answer(text)] if text else []

    def finish(self) -> list[Event]:
        text = self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        return [Answer(text)] if text else []


@dataclass(eq=False)
class Generation:
    """A reply in the making. Read until it has a `finish_reason`; leaving `with` cancels it."""

    _engine: Engine
    _job: Job
    _parser: ReplyParser | _PlainParser
    prompt_logprobs: list[Logprobs]  # if asked for: one for each prompt token but the first
    _parallel_calls: bool
    tokens: list[int] = field(default_factory=list)
    scored_tokens: list[Token] = field(default_factory=list)  # the same, if logprobs are asked for
    reasoning_tokens: int = 0  # how many of the first `tokens` the reasoning took
    end_token: Token | None = None  # if the model ended the reply itself; not in `tokens`
    events: list[Event] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    latest: Update = field(default_factory=lambda: Update([], 0, 0, None, 0, 0))

    @property
    def prompt_length(self) -> int:
        return self._job.prompt_length

    @property
    def sampled(self) -> int:
        """How many tokens the model has written, its end token included."""
        return len(self.tokens) + (self.end_token is not None)

    @property
    def filled_context(self) -> bool:
        return self.prompt_length + len(self.tokens) == self._engine.backend.context

    @property
    def stop_string(self) -> str | None:
        return self._parser.stop_string

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Answer))

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    def read(self) -> Piece:
        return self._absorb(self._engine.read(self._job))

    async def read_async(self) -> Piece:
        """Cancelling the wait, as a timeout does, loses nothing and stops nothing."""
        return self._absorb(await self._engine.read_async(self._job))

    def cancel(self) -> None:
        self._engine.cancel(self._job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _absorb(self, update: Update) -> Piece:
        piece = Piece([], [])
        if self.finish_reason:
            return piece
        self.latest = update
        for token in update.tokens:
            piece.tokens.append(token)
            self.tokens.append(token.id)
            if token.logprobs:
                self.scored_tokens.append(token)
            if not self._take(self._parser.push(token.id), piece):
                self._engine.cancel(self._job, "stop")
                self.finish_reason = "stop"
                return piece
        if update.finish_reason:
            whole = self._take(self._parser.finish(), piece)
            self.finish_reason = update.finish_reason if whole else "stop"
            self.end_token = update.end_token
        return piece

    def _take(self, events: list[Event], piece: Piece) -> bool:
        """False if the reply ends here, at a stop string or before one call too many."""
        for event in events:
            if isinstance(event, CallStart) and event.index and not self._parallel_calls:
                return False
            if isinstance(event, Reasoning):
                self.reasoning_tokens = len(self.tokens)
            piece.events.append(event)
            self.events.append(event)
        return not self.stop_string


@dataclass(frozen=True)
class Responder:
    """A loaded model. Safe to share between threads."""

    name: str
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: Sampling
    variables: Mapping[str, Any]  # for the template, under each request's own
    inputs: Inputs = field(default_factory=Inputs)

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        continue_last: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        # A template may drop the reasoning in past replies, so those are not counted.
        given = [m["content"] for m in read_messages(messages) if m["role"] != "assistant"]
        self._refuse_if_hopeless("".join(given))
        return self.template.encode(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_last=continue_last,
            variables={**self.variables, **(variables or {})},
        )

    def encode_text(self, text: str) -> list[int]:
        """A plain prompt has no template, so its author writes the control markers."""
        self._refuse_if_hopeless(text)
        return self.tokenizer.encode(text, parse_special=True)

    def start(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        chat: bool,
        tools: Tools | None = None,
        parallel_calls: bool = True,
        constraint: Constraint | None = None,
        logit_bias: Mapping[int, float] | None = None,
        top_logprobs: int | None = None,
        score_prompt: bool = False,
        ignore_eos: bool = False,
        adapter: str | bool = True,
        embeddings: Floats | None = None,
    ) -> Generation:
        """Queues a request, or raises ValueError or QueueFullError before any work.

        With `chat`, the reply is split into reasoning, answer and calls of `tools`.
        """
        sampling = overlay(self.defaults, sampling)
        prompt_logprobs: list[Logprobs] = []

        def score_rows(start: int, logits: Floats) -> None:
            for row, token in zip(logits, prompt[start + 1 :], strict=False):
                prompt_logprobs.append(score(row, token, top_logprobs or 0))

        request = Request(
            prompt,
            sampling,
            stop_tokens=frozenset() if ignore_eos else self.tokenizer.stop_tokens,
            logit_bias=logit_bias or {},
            constraint=constraint,
            top_logprobs=top_logprobs,
            on_prompt_logits=score_rows if score_prompt else None,
            **self.inputs.request_fields(adapter, embeddings),
        )
        stops = sampling.stop or ()
        parser: ReplyParser | _PlainParser = (
            ReplyParser(self.tokenizer, self.template, prompt, tools, stops)
            if chat
            else _PlainParser(self.tokenizer, stops)
        )
        job = self.engine.submit(request)
        return Generation(self.engine, job, parser, prompt_logprobs, parallel_calls)

    def _refuse_if_hopeless(self, text: str) -> None:
        """Counts a huge text in slices, to give up long before its end."""
        if len(text) < _SLOW_CHARACTERS:
            return
        context, count = self.engine.backend.context, 0
        for start in range(0, len(text), _SLICE):
            count += len(self.tokenizer.encode(text[start : start + _SLICE], parse_special=True))
            if count > 2 * context:  # cuts add a few tokens, but nowhere near double them
                estimate = count * len(text) // min(len(text), start + _SLICE)
                raise ContextError(
                    f"the prompt has about {estimate} tokens, but the context holds {context}"
                )

"""Gets the model's reply to a conversation and shows it as it comes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO

from runtime.cli.screen import note, show
from runtime.cli.terminal.conversation import Conversation
from runtime.cli.terminal.wrap import Wrapper
from runtime.engine import Sampling
from runtime.graph.backend import Backend, LoadsLate
from runtime.interrupts import allow_interrupt
from runtime.progress import Progress, progress_bars
from runtime.responder import Chat, Generation, Piece, Reply, Responder, Task
from runtime.text import Answer, Reasoning


@dataclass
class Speaker:
    responder: Responder
    sampling: Sampling
    raw: bool = False  # continue the messages' text, with no template
    variables: dict[str, Any] = field(default_factory=dict)  # for the template

    def start(self, conversation: Conversation) -> Generation:

        return self.responder.start(Task(self._prompt(conversation), self.sampling))

    def count(self, conversation: Conversation) -> int:
        """The tokens of its prompt."""
        return len(self.responder.encode(self._prompt(conversation)))

    def _prompt(self, conversation: Conversation) -> Chat | str:
        if self.raw:
            return "".join(message["content"] for message in conversation.messages)
        return Chat(conversation.messages, variables=self.variables)

    def play(self, generation: Generation) -> None:
        """The answer goes to stdout; reasoning, progress and speed go to stderr."""
        is_prose = self.sampling.json_schema is None and self.sampling.grammar is None
        lines = _Lines(wrap=is_prose and not self.raw)
        with generation, _watching(self.responder.engine.backend) as loading:
            try:
                lines.write(_await_prefill(generation, loading))
                while not generation.reply.finish_reason:
                    lines.write(generation.read())
            finally:
                lines.end()
        note(_summary(generation.reply) + " | slowed by loading" * loading.happened)


def _summary(reply: Reply) -> str:
    length, count = len(reply.prompt), len(reply.tokens)
    summary = (
        f"prompt: {length} tokens, {reply.cached_tokens} cached, "
        f"{(length - reply.cached_tokens) / reply.prefill_seconds:.1f} tokens/s | "
        f"reply: {count} tokens"
    )
    # The prefill gave the first token, and an end token took a step of its own.
    if (steps := count - (reply.finish_reason == "length")) > 0:
        summary += f", {steps / reply.decode_seconds:.1f} tokens/s"
    if reply.finish_reason == "length":
        full = reply.filled_context
        summary += " | cut off: the context is full" if full else " | cut off at -n tokens"
    return summary


@dataclass
class _Loading:
    """The loading of experts that a reply has to wait for."""

    happened: bool = False
    bar: Progress | None = None  # only until the reply's text begins

    def report(self, label: str, done: int, total: int) -> None:
        self.happened = True
        if self.bar:
            self.bar(label, done, total)
        allow_interrupt()


@contextmanager
def _watching(backend: Backend) -> Iterator[_Loading]:
    loading = _Loading()
    if not isinstance(backend, LoadsLate):
        yield loading
        return
    usual, backend.on_loading = backend.on_loading, loading.report
    try:
        yield loading
    finally:
        backend.on_loading = usual


def _await_prefill(generation: Generation, loading: _Loading) -> Piece:
    """Gives the first piece of the reply itself."""
    reply = generation.reply
    with progress_bars() as progress:
        loading.bar = progress
        progress("Reading the prompt", 0, len(reply.prompt))
        while True:
            piece = generation.read()
            if piece.tokens or reply.finish_reason:
                loading.bar = None
                return piece
            done, cached = reply.prefilled, reply.cached_tokens
            progress("Reading the prompt", done - cached, len(reply.prompt) - cached)


class _Lines:
    """Keeps the reasoning, the answer and whatever follows on lines of their own."""

    def __init__(self, wrap: bool) -> None:
        self._wraps = wrap
        self._stream: TextIO | None = None
        self._wrapper: Wrapper | None = None
        self._line_is_open = False

    def write(self, piece: Piece) -> None:
        for event in piece.events:
            if isinstance(event, Answer | Reasoning):
                stream = sys.stdout if isinstance(event, Answer) else sys.stderr
                if stream is not self._stream:
                    self.end()
                    wraps = self._wraps and stream.isatty()
                    self._wrapper = Wrapper(partial(_columns, stream)) if wraps else None
                self._stream, self._line_is_open = stream, not event.text.endswith("\n")
                text = self._wrapper.feed(event.text) if self._wrapper else event.text
                show(text, stream, dim=stream is sys.stderr)

    def end(self) -> None:
        if self._stream and self._line_is_open:
            if self._wrapper:
                show(self._wrapper.flush(), self._stream, dim=self._stream is sys.stderr)
            show("\n", self._stream)


def _columns(terminal: TextIO) -> int:
    """A serial line has no size."""
    return os.get_terminal_size(terminal.fileno()).columns or 80

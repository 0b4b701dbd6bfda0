"""Splits a reply, as it streams, into reasoning, answer text and tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from runtime.text.messages import tool_schemas
from runtime.text.replies.calls import CallReader
from runtime.text.replies.channels import read_channels
from runtime.text.replies.events import Answer, Event, Reasoning
from runtime.text.replies.scanner import Scanner, Sink, Step
from runtime.text.replies.streaming import Detokenizer, StopMatcher
from runtime.text.styles import CHANNELS, LLAMA
from runtime.text.templates.template import ChatTemplate, Opening
from runtime.text.tokenizers.tokenizer import Tokenizer


class _Trimmer:
    """Holds whitespace back until text follows it, since next to markup it is only layout."""

    def __init__(self) -> None:
        self.held = ""
        self.after_markup = False

    def push(self, text: str) -> str:
        if self.after_markup:
            text = text.lstrip()
            self.after_markup = not text
        if not (kept := text.rstrip()):
            self.held += text
            return ""
        result, self.held = self.held + kept, text[len(kept) :]
        return result

    def markup(self) -> None:
        self.held, self.after_markup = "", True


class ReplyParser:
    """Calls are looked for only if there are `tools`; `stops` apply to the answer alone.

    Markers count by their text, whichever tokens spell them. End tokens add nothing.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        prompt_tokens: Sequence[int],
        tools: Sequence[Mapping[str, Any]] | None = None,
        stops: Sequence[str] = (),
    ) -> None:
        self._end_tokens = tokenizer.stop_tokens
        self._detokenizer = Detokenizer(tokenizer)
        self._scanner = Scanner()
        self._trimmer = _Trimmer()
        self._stops = StopMatcher(stops)
        self._events: list[Event] = []
        self._thinking = template.thinking
        schemas = tool_schemas(tools)
        self._style = style = template.call_style if schemas else None
        self._calls = CallReader(self._scanner, style, schemas, self._call_event) if style else None
        read = self._channels if self._thinking is CHANNELS else self._reply
        self._steps = read(template.opening(prompt_tokens))

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the reply; nothing is reported after it."""
        return self._stops.stopped

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def push(self, token: int) -> list[Event]:
        return self._advance("" if token in self._end_tokens else self._detokenizer.push(token))

    def finish(self) -> list[Event]:
        """Delivers what was held back. Call it once, however the reply ended."""
        self._scanner.ended = True
        return self._advance(self._detokenizer.flush())

    def _advance(self, text: str) -> list[Event]:
        if not self.stopped:
            self._scanner.text += text
            next(self._steps, None)
        events, self._events = self._events, []
        return events

    def _reply(self, opening: Opening) -> Step[None]:
        scanner = self._scanner
        tags: tuple[str, ...] = ()
        if opening is Opening.AFTER_REASONING:
            self._trimmer.markup()
        elif (thinking := self._thinking) and (
            (yield from scanner.accept(thinking.open)) or opening is Opening.IN_REASONING
        ):
            self._trimmer.markup()
            scanner.take(len((yield from scanner.until([thinking.close], self._reasoning))))
            self._trimmer.markup()
            tags = thinking.answer_tags
        if self._style is LLAMA:
            yield from self._read_calls("")
        triggers = self._style.triggers if self._style else ()
        while marker := (yield from scanner.until((*triggers, *tags), self._answer)):
            if marker in tags:
                scanner.take(len(marker))
                self._trimmer.markup()
            elif not (yield from self._read_calls(marker)):
                self._answer(scanner.take(len(marker)))
        self._add_answer(self._stops.push(self._trimmer.held) + self._stops.flush())

    def _channels(self, opening: Opening) -> Step[None]:
        begun: set[bool] = set()
        in_answer = opening is Opening.AFTER_REASONING

        def begin(is_reasoning: bool) -> Sink:
            if begun or not in_answer:
                self._trimmer.markup()
            if is_reasoning in begun:
                self._trimmer.held = "\n\n"  # between two messages of a kind
            begun.add(is_reasoning)
            return self._reasoning if is_reasoning else self._answer

        yield from read_channels(self._scanner, self._calls, begin, in_answer)
        self._add_answer(self._stops.flush())

    def _read_calls(self, trigger: str) -> Step[bool]:
        """False, with nothing read, if what follows is not a call after all."""
        assert self._calls
        scanner, start = self._scanner, self._scanner.mark()
        scanner.cut_off = False
        if (yield from self._calls.read(trigger)):
            return True
        if trigger and scanner.cut_off:  # too little to name a tool, and no text either
            scanner.take(len(scanner.text))
            self._trimmer.markup()
            return True
        scanner.rewind(start)
        return False

    def _reasoning(self, text: str) -> None:
        if (text := self._trimmer.push(text)) and not self.stopped:
            self._events.append(Reasoning(text))

    def _answer(self, text: str) -> None:
        self._add_answer(self._stops.push(self._trimmer.push(text)))

    def _add_answer(self, text: str) -> None:
        if text:
            self._events.append(Answer(text))

    def _call_event(self, event: Event) -> None:
        if not self.stopped:
            self._add_answer(self._stops.flush())
            self._trimmer.markup()
            self._events.append(event)

"""What a request gets back, before an API gives it a shape."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from runtime.responder import Generation
from runtime.text import Answer, CallStart, Event, Reasoning, Tokenizer

Ending = Literal["stop", "length", "tool_calls"]
BlockKind = Literal["reasoning", "answer", "call"]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(eq=False)
class Block:
    """An unbroken stretch of reasoning or of answer, or one call with its arguments as text."""

    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def block_started_by(event: Event, last: Block | None) -> Block | None:
    """A new, empty block, unless the event continues the last one."""
    if isinstance(event, CallStart):
        return Block("call", event.id, event.name)
    kind: BlockKind = "call"
    if isinstance(event, Reasoning | Answer):
        kind = "answer" if isinstance(event, Answer) else "reasoning"
    return None if last and last.kind == kind else Block(kind)


@dataclass(frozen=True, eq=False)
class Choice:
    index: int
    prompt: list[int]
    generation: Generation

    @property
    def blocks(self) -> list[Block]:
        blocks: list[Block] = []
        for event in self.generation.events:
            if block := block_started_by(event, blocks[-1] if blocks else None):
                blocks.append(block)
            if not isinstance(event, CallStart):
                blocks[-1].pieces.append(event.text)
        return blocks

    @property
    def ending(self) -> Ending | None:
        """`length` comes first, since the last call may be cut off."""
        if not self.generation.finish_reason:
            return None
        if self.generation.finish_reason == "length":
            return "length"
        called = any(isinstance(event, CallStart) for event in self.generation.events)
        return "tool_calls" if called else "stop"


@dataclass(frozen=True)
class Usage:
    prompt: int  # the cached tokens included
    cached: int
    output: int  # the reasoning and the end token included
    reasoning: int


@dataclass(frozen=True, eq=False)
class Reply:
    model: str
    tokenizer: Tokenizer
    choices_per_prompt: int
    choices: list[Choice] = field(default_factory=list)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        every = [choice.generation for choice in self.choices]
        firsts = every[:: self.choices_per_prompt]
        return Usage(
            prompt=sum(generation.prompt_length for generation in firsts),
            cached=sum(generation.latest.cached_tokens for generation in firsts),
            output=sum(generation.sampled for generation in every),
            reasoning=sum(generation.reasoning_tokens for generation in every),
        )

    @property
    def size(self) -> int:
        """The tokens that it reports on."""
        every = (choice.generation for choice in self.choices)
        return sum(len(one.tokens) + len(one.prompt_logprobs) for one in every)

    def cancel(self) -> None:
        """Harmless for the choices that have ended."""
        for choice in self.choices:
            choice.generation.cancel()

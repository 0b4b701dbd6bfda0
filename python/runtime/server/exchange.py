"""The replies to one HTTP request, before an API gives them a shape."""

import secrets
import time
from dataclasses import dataclass, field

from runtime.responder import Generation, Reply
from runtime.text import Tokenizer


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True, eq=False)
class Choice:
    index: int
    generation: Generation

    @property
    def reply(self) -> Reply:
        return self.generation.reply


@dataclass(frozen=True)
class Usage:
    prompt: int  # the cached tokens included
    cached: int
    output: int  # the reasoning and the end token included
    reasoning: int


@dataclass(frozen=True, eq=False)
class Exchange:
    model: str
    tokenizer: Tokenizer
    choices: list[Choice]  # those of one prompt together
    choices_per_prompt: int = 1
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def replies(self) -> list[Reply]:
        return [choice.reply for choice in self.choices]

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        every = self.replies
        firsts = every[:: self.choices_per_prompt]
        return Usage(
            prompt=sum(len(reply.prompt) for reply in firsts),
            cached=sum(reply.cached_tokens for reply in firsts),
            output=sum(reply.sampled for reply in every),
            reasoning=sum(reply.reasoning_tokens for reply in every),
        )

    @property
    def size(self) -> int:
        """The tokens that it reports on."""
        return sum(len(reply.tokens) + len(reply.prompt_logprobs) for reply in self.replies)

    def cancel(self) -> None:
        """Harmless for the choices that have ended."""
        for choice in self.choices:
            choice.generation.cancel()

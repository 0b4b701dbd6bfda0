"""What a request asks for, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runtime.engine import Sampling
from runtime.responder import Messages, Tools
from runtime.text.messages import read_tools

NO_TOOLS: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ToolUse:
    """Which of a chat's tools the model may call, or must."""

    force: bool | str = False  # True for any tool, or the name of one
    parallel: bool = True
    only: frozenset[str] | None = None  # by name; the model is not told of the others


@dataclass(frozen=True)
class Chat:
    """Messages and tools are in the shape of OpenAI's chat completions."""

    messages: Messages
    tools: Tools = ()
    tool_use: ToolUse = field(default_factory=ToolUse)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continue_last: bool = False

    @cached_property
    def offered_tools(self) -> Tools:
        only = self.tool_use.only
        return [t for t in read_tools(self.tools) if only is None or t["function"]["name"] in only]


Prompt = Chat | str | list[int]


@dataclass(frozen=True)
class Task:
    prompts: Sequence[Prompt]
    sampling: Sampling
    choices: int = 1  # for each prompt
    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    score_prompt: bool = False
    ignore_eos: bool = False

"""What a request asks for, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime.engine import Sampling
from runtime.responder import Messages, Tools


@dataclass(frozen=True)
class ToolUse:
    """Which of a chat's tools the model may call, or must."""

    allowed: bool = True
    force: bool | str = False  # True for any tool, or the name of one
    parallel: bool = True


@dataclass(frozen=True)
class Chat:
    """Messages and tools are in the shape of OpenAI's chat completions."""

    messages: Messages
    tools: Tools = ()
    tool_use: ToolUse = field(default_factory=ToolUse)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continue_last: bool = False

    @property
    def offered_tools(self) -> Tools:
        return self.tools if self.tool_use.allowed else ()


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

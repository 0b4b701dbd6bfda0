"""The fields that several APIs share."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from runtime.engine import Sampling
from runtime.responder import NO_TOOLS, AnswerFormat, ToolUse
from runtime.server.api import GenerationBody
from runtime.server.bodies import Fields, Items
from runtime.text.messages import Json

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024

Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS)]
ToolMode = Literal["auto", "none", "required"]


class SampledBody(GenerationBody):
    """As in llama.cpp, -1 turns `top_k` off, and means no seed and no limit."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None

    def sampling(self, max_tokens: int | None, stop: str | list[str] = "") -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=None if self.seed == -1 else self.seed,
            max_tokens=None if max_tokens == -1 else max_tokens,
            stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
        )


class TemplateFields(Fields):
    chat_template_kwargs: Json = Field(default_factory=dict)

    def variables(self, thinking: bool | None = None, effort: str | None = None) -> Json:
        """Templates know the switch for reasoning by two names."""
        variables: Json = {}
        if effort is not None:
            thinking = effort != "none"
            variables["reasoning_effort"] = effort
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        return variables | self.chat_template_kwargs


def tool_use(choice: ToolMode | Json, parallel: bool) -> ToolUse:
    """From `tool_choice`, as either of OpenAI's APIs writes it."""
    match choice:
        case str():
            return ToolUse(choice == "required", parallel, NO_TOOLS if choice == "none" else None)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": list(tools),
        }:
            names = frozenset(filter(None, map(_function_name, tools)))
            return ToolUse(force=mode == "required", parallel=parallel, only=names)
        case _ if name := _function_name(choice):
            return ToolUse(force=name)
    raise ValueError("tool_choice must be auto, none, required, allowed_tools or a named function")


def _function_name(reference: Any) -> str | None:
    match reference:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
    return None


def read_format(answer_format: Any, where: str) -> AnswerFormat | None:
    """As any of the APIs writes one; None for free text."""
    match answer_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return AnswerFormat(schema=schema)
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return AnswerFormat(schema=schema)
        case {"type": "json_object"}:
            return AnswerFormat(schema={"type": "object"})
    raise ValueError(f"{where} must be of type text, json_object, or json_schema with a schema")

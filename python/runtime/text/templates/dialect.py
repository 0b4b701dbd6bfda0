"""What a chat template can render and how it writes calls, found by rendering small samples."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from runtime.text.messages import Json
from runtime.text.styles import (
    CALL_STYLES,
    CHANNEL_CALL,
    CHANNELS,
    GRANITE,
    HERMES,
    THINKING_STYLES,
    CallStyle,
    bare,
)
from runtime.text.templates import sandbox

_NAME, _ARGUMENTS, _ID = "sample_tool", {"sample_key": "sample_value"}, "call00000"
_TOOL = {
    "name": _NAME,
    "description": "sample_description",
    "parameters": {
        "type": "object",
        "properties": {"sample_key": {"type": "string", "description": "A key."}},
        "required": ["sample_key"],
    },
}
_RESULT = {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": "sample_result"}


def _say(role: str, content: str = "") -> Json:
    return {"role": role, "content": content or f"sample_{role}"}


def _calling(content: str | None, arguments: Any, count: int = 1) -> Json:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call] * count}


class Dialect:
    """Each question costs a rendering, so it is asked only when a conversation raises it."""

    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        self._source = source
        self._constants = constants
        self.thinking = next(
            (
                s
                for s in THINKING_STYLES
                if self._writes(s.open, s.close, tags=(*s.answer_tags, s.before_answer))
            ),
            None,
        )

    def render(self, variables: Mapping[str, Any]) -> str:
        variables = {**self._constants, **variables}
        if variables["tools"] is None:
            with suppress(sandbox.TemplateRefusal):
                return sandbox.render(self._source, variables)
            del variables["tools"]  # some templates loop over them without a check
        return sandbox.render(self._source, variables)

    @cached_property
    def has_system_role(self) -> bool:
        return "sample_system" in self._try(_say("system"), _say("user"))

    @cached_property
    def keeps_system_in_place(self) -> bool:
        text = self._try(_say("user"), _say("assistant"), _say("system"), _say("user"))
        return "sample_system" in text.partition("sample_assistant")[2]

    @cached_property
    def takes_turns_in_any_order(self) -> bool:
        return self._try(_say("user"), _say("user")).count("sample_user") > 1

    @cached_property
    def lists_tools(self) -> bool:
        return "sample_description" in self._try(_say("user"), tools=True)

    @property
    def renders_calls(self) -> bool:
        return bool(self._call_sample[0])

    @property
    def empty_content(self) -> str | None:
        """What to pass as the content of a message that only calls tools."""
        return self._call_sample[1]

    @property
    def wants_text_arguments(self) -> bool:
        return isinstance(self._call_sample[2], str)

    @cached_property
    def renders_calls_with_content(self) -> bool:
        message = _calling("sample_assistant", self._call_sample[2])
        return "sample_value" in self._try(_say("user"), message, _RESULT, tools=True)

    @cached_property
    def renders_parallel_calls(self) -> bool:
        message = _calling(*self._call_sample[1:], count=2)
        text = self._try(_say("user"), message, _RESULT, _RESULT, tools=True)
        return text.count("sample_value") > 1

    @cached_property
    def renders_results(self) -> bool:
        message = _calling(*self._call_sample[1:]) if self.renders_calls else _say("assistant")
        return "sample_result" in self._try(_say("user"), message, _RESULT, tools=True)

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None for a syntax that we cannot parse. A template that has none is taught Hermes'."""
        if self.thinking is CHANNELS:
            return CHANNEL_CALL
        if not self.renders_calls:
            if self._writes(GRANITE.triggers[0]):
                return GRANITE
            return HERMES if self._writes(*HERMES.triggers) or not self.lists_tools else None
        for tidy in (str, lambda text: "".join(text.split())):
            sample = tidy(self._call_sample[0])
            for style in CALL_STYLES:
                head, _ = style.around_arguments(_NAME, 0)
                forms = {head, head.replace(f"functions.{_NAME}:0", _ID)}  # Kimi may echo the id
                written = (style.open + form + style.write_arguments(_ARGUMENTS) for form in forms)
                if any(tidy(text) in sample for text in written):
                    return style
        return None

    @cached_property
    def _call_sample(self) -> tuple[str, str | None, Any]:
        """A rendered call, with the empty content and the arguments that produced it."""
        for arguments in (_ARGUMENTS, bare(_ARGUMENTS)):
            for content in (None, ""):
                text = self._try(_say("user"), _calling(content, arguments), _RESULT, tools=True)
                reply = text.rpartition("sample_user")[2]
                if "sample_value" in reply and "None" not in reply and "'sample_key'" not in reply:
                    return reply, content, arguments
        return "", "", _ARGUMENTS

    def _writes(self, *markers: str, tags: tuple[str, ...] = ()) -> bool:
        source = self._source
        return any(marker in source for marker in markers) and all(tag in source for tag in tags)

    def _try(self, *messages: Json, tools: bool = False) -> str:
        listed = [{"type": "function", "function": _TOOL}] if tools else None
        try:
            return self.render(
                {"messages": messages, "tools": listed, "add_generation_prompt": True}
            )
        except sandbox.TemplateRefusal:
            return ""

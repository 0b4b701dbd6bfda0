"""What a chat template can render and how it writes calls, found by rendering small samples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any, Self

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
_TOOLS = [{"type": "function", "function": _TOOL}]
_RESULT = {"role": "tool", "tool_call_id": _ID, "name": _NAME, "content": "sample_result"}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_LOST_IN_ORDER = (
    (),
    ("takes_turns_in_any_order",),
    ("renders_calls", "renders_results", "keeps_system_in_place"),
    ("lists_tools", "has_system_role"),
)


def _say(role: str, content: str = "") -> Json:
    return {"role": role, "content": content or f"sample_{role}"}


def _calling(content: str | None, arguments: Any, count: int = 1) -> Json:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call] * count}


def _with_reasoning(messages: Sequence[Json]) -> list[Json]:
    return [{"reasoning_content": "", **m} if m["role"] == "assistant" else m for m in messages]


class Dialect:
    """Each question costs a rendering, so it is asked only when a conversation raises it."""

    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        self._source = source
        self._constants = constants
        self._efforts: dict[tuple[str, str], bool] = {}
        self.thinking = next(
            (
                s
                for s in THINKING_STYLES
                if self._writes(s.open, s.close, tags=(*s.answer_tags, s.before_answer))
                or self._writes(*s.clues, tags=s.clues)
            ),
            None,
        )

    def render(self, variables: Mapping[str, Any]) -> str:
        messages = variables["messages"]
        if any(message["role"] == "assistant" for message in messages) and self._needs_reasoning:
            variables = {**variables, "messages": _with_reasoning(messages)}
        return self._render(variables)

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Whether a past reply must have that field, even if it is empty."""
        turns = [_say("user"), _say("assistant"), _say("user")]
        for messages in (turns, _with_reasoning(turns)):
            with suppress(sandbox.TemplateRefusal):
                self._render({"messages": messages, "tools": None, "add_generation_prompt": True})
                return messages is not turns
        return False

    def _render(self, variables: Mapping[str, Any]) -> str:
        variables = {**self._constants, **variables}
        if variables["tools"] is None:
            with suppress(sandbox.TemplateRefusal):
                return sandbox.render(self._source, variables)
            del variables["tools"]  # some templates loop over them without a check
        return sandbox.render(self._source, variables)

    def ever_plainer(self) -> Iterator[Self]:
        """For a conversation that the template refuses: as if it could do less and less."""
        _ = self.call_style  # found while the real abilities show
        plainer = self
        for abilities in _LOST_IN_ORDER:
            plainer = copy(plainer)
            vars(plainer).update(dict.fromkeys(abilities, False))
            yield plainer

    def with_known_effort(self, variables: Json) -> Json:
        """A level of effort that the template refuses becomes the nearest that it takes."""
        for name in ("reasoning_effort", "thinking_effort"):
            if name in self._source and (asked := variables.get(name)) in _EFFORTS:
                place = _EFFORTS.index(asked)
                nearest = sorted(reversed(_EFFORTS), key=lambda e: abs(_EFFORTS.index(e) - place))
                level = next((e for e in nearest if self._takes_effort(name, e)), asked)
                variables = {**variables, name: level}
        return variables

    def _takes_effort(self, name: str, level: str) -> bool:
        if (name, level) not in self._efforts:
            thinking: Json = {"enable_thinking": True, "thinking": True, name: level}
            self._efforts[name, level] = bool(self._try(_say("user"), **thinking))
        return self._efforts[name, level]

    def renders_tool(self, tool: Json) -> bool:
        return bool(self._try(_say("user"), tools=[tool]))

    @cached_property
    def lists_definitions(self) -> bool:
        parameters = {"type": "object", "properties": {}, "$defs": {"sample_definition": {}}}
        tool = {"type": "function", "function": {**_TOOL, "parameters": parameters}}
        return not self.lists_tools or "sample_definition" in self._try(_say("user"), tools=[tool])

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
        return "sample_description" in self._try(_say("user"), tools=_TOOLS)

    @cached_property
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
        text = self._try(_say("user"), message, _RESULT, tools=_TOOLS)
        return "sample_value" in text and "sample_assistant" in text

    @cached_property
    def takes_written_calls(self) -> bool:
        """Whether we can write calls into a message's text, and results may follow it."""
        result = _say("tool", "sample_result")
        turns = (_say("user"), _say("assistant"), result, _say("assistant"), _say("user"))
        return bool(self.call_style) and "sample_result" in self._try(*turns, tools=_TOOLS)

    @cached_property
    def renders_parallel_calls(self) -> bool:
        message = _calling(*self._call_sample[1:], count=2)
        text = self._try(_say("user"), message, _RESULT, _RESULT, tools=_TOOLS)
        return text.count("sample_value") > 1

    @cached_property
    def renders_results(self) -> bool:
        message = _calling(*self._call_sample[1:]) if self.renders_calls else _say("assistant")
        return "sample_result" in self._try(_say("user"), message, _RESULT, tools=_TOOLS)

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
                text = self._try(_say("user"), _calling(content, arguments), _RESULT, tools=_TOOLS)
                reply = text.rpartition("sample_user")[2]
                if "sample_value" in reply and "None" not in reply and "'sample_key'" not in reply:
                    return reply, content, arguments
        return "", "", _ARGUMENTS

    def _writes(self, *markers: str, tags: tuple[str, ...] = ()) -> bool:
        source = self._source
        return any(marker in source for marker in markers) and all(tag in source for tag in tags)

    def _try(self, *messages: Json, tools: list[Json] | None = None, **others: Any) -> str:
        try:
            return self.render(
                {"messages": messages, "tools": tools, "add_generation_prompt": True, **others}
            )
        except sandbox.TemplateRefusal:
            return ""

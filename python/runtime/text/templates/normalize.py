"""Rewrites a conversation into what its template can render, so that nothing in it is dropped.

No rewrite moves text to an earlier turn, which would spoil the cached prefix.
"""

import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import count

from runtime.text.messages import Json
from runtime.text.styles import CHANNELS, HERMES, CallStyle, bare
from runtime.text.templates.dialect import Dialect


def normalize(messages: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    """Takes the plain form from `read_messages`, and changes it in place."""
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
    if dialect.thinking is CHANNELS:
        _fit_channels(messages, tools)
    if tools and not dialect.lists_tools:
        _describe_tools(messages, tools, dialect.call_style or HERMES)
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _adapt_calls(messages, dialect)
    return _alternate(_place_system_messages(messages, dialect), dialect)


def _joined(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


class _Turns:
    """Messages in order. Text that joins one is added at the end, so a long run is copied once."""

    def __init__(self) -> None:
        self._turns: list[tuple[Json, list[str]]] = []

    @property
    def last(self) -> Json:
        return self._turns[-1][0] if self._turns else {"role": None}

    def append(self, message: Json) -> None:
        self._turns.append((message, []))

    def join_last(self, text: str) -> None:
        self._turns[-1][1].append(text)

    def finish(self) -> list[Json]:
        for message, texts in self._turns:
            if texts:
                message["content"] = _joined(message["content"], *texts)
        return [message for message, _ in self._turns]


class _Unanswered:
    """One turn's calls, each of which is taken once."""

    def __init__(self, ids: Iterable[object], items: Iterable[Json]) -> None:
        self.left = OrderedDict(enumerate(items))
        self._places: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, call_id in enumerate(ids):
            self._places[repr(call_id)].append(place)  # a given id may be any JSON value

    def take(self, call_id: object) -> Json:
        """The first that has this id, or else the first."""
        places = self._places[repr(call_id)]
        while places:
            if (place := places.popleft()) in self.left:
                return self.left.pop(place)
        return self.left.popitem(last=False)[1]


def _fit_channels(messages: list[Json], tools: list[Json]) -> None:
    """gpt-oss's template needs every description, and takes one text before a call."""
    for tool in tools:
        tool["function"].setdefault("description", "")
    for message in messages:
        if "tool_calls" in message and "thinking" in message:
            message["content"] = _joined(message.pop("thinking"), message["content"])


def _describe_tools(messages: list[Json], tools: list[Json], style: CallStyle) -> None:
    description = _joined(
        "You can call these tools, whose parameters are given as JSON schemas:",
        "\n".join(bare(tool["function"]) for tool in tools),
        "To call a tool, write exactly this form:",
        style.write([("tool_name", {"parameter": "value"})]),
    )
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0]["content"] = _joined(messages[0]["content"], description)


def _adapt_calls(messages: list[Json], dialect: Dialect) -> list[Json]:
    style = dialect.call_style or HERMES
    _conform_ids(messages, style)
    several = any(len(message.get("tool_calls", ())) > 1 for message in messages)
    if several and dialect.renders_calls and not dialect.renders_parallel_calls:
        messages = _one_call_per_turn(messages)
    adapted = _Turns()
    for message in messages:
        if "tool_calls" in message:
            _present_calls(message, dialect, style)
        if message["role"] == "tool" and not dialect.renders_results:
            if adapted.last["role"] != "user":
                adapted.append({"role": "user", "content": ""})
            adapted.join_last(f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            adapted.append(message)
    return adapted.finish()


def _conform_ids(messages: list[Json], style: CallStyle) -> None:
    """Replaces ids that the template would refuse, in calls and in their results."""
    numbers = count()
    pending = _Unanswered((), ())
    for message in messages:
        if calls := message.get("tool_calls"):
            pending = _Unanswered([call.get("id") for call in calls], calls)
            for call, number in zip(calls, numbers, strict=False):
                given = call.get("id")
                if not isinstance(given, str) or not re.fullmatch(style.id_pattern, given):
                    call["id"] = style.id_format.format(
                        name=call["function"]["name"], number=number
                    )
        elif message["role"] == "tool" and pending.left:
            message["tool_call_id"] = pending.take(message.get("tool_call_id"))["id"]


def _one_call_per_turn(messages: list[Json]) -> list[Json]:
    """Puts each of a turn's calls just before its result."""
    result: list[Json] = []
    waiting = _Unanswered((), ())
    for message in messages:
        if message["role"] != "tool":
            result += waiting.left.values()
            waiting.left.clear()
        elif waiting.left:
            result.append(waiting.take(message["tool_call_id"]))
        if len(calls := message.get("tool_calls", ())) > 1:
            turns = [{**message, "content": "", "tool_calls": [call]} for call in calls]
            turns[0]["content"] = message["content"]
            waiting = _Unanswered([call["id"] for call in calls], turns)
        else:
            result.append(message)
    return [*result, *waiting.left.values()]


def _present_calls(message: Json, dialect: Dialect, style: CallStyle) -> None:
    functions = [call["function"] for call in message["tool_calls"]]
    if not dialect.renders_calls or (message["content"] and not dialect.renders_calls_with_content):
        del message["tool_calls"]
        message["content"] += style.write([(f["name"], f["arguments"]) for f in functions])
        return
    message["content"] = message["content"] or dialect.empty_content
    if dialect.wants_text_arguments:
        for function in functions:
            function["arguments"] = bare(function["arguments"])


def _place_system_messages(messages: list[Json], dialect: Dialect) -> list[Json]:
    """One that the template would refuse, drop or hoist joins the turn beside it."""
    placed = _Turns()
    folded = False  # whether the last turn is a system message recast as the user's
    for message in messages:
        role, last_role = message["role"], placed.last["role"]
        misplaced = role == "system" and not (
            dialect.keeps_system_in_place if last_role else dialect.has_system_role
        )
        if (misplaced and last_role in ("system", "user", "tool")) or (folded and role == "user"):
            placed.join_last(message["content"])
            folded = folded and misplaced
        else:
            placed.append({**message, "role": "user"} if misplaced else message)
            folded = misplaced
    return placed.finish()


def _alternate(messages: list[Json], dialect: Dialect) -> list[Json]:
    """Where user and assistant must take turns, a message out of turn joins the one before it.

    Calls and their results are within the assistant's turn. If the assistant speaks first, it
    answers an empty message.
    """
    result = _Turns()
    opening = next((message for message in messages if message["role"] != "system"), None)
    for message in messages:
        leads = message is opening and message["role"] == "assistant"
        if leads and not dialect.takes_turns_in_any_order:
            result.append({"role": "user", "content": ""})
        roles = (result.last["role"], message["role"])
        out_of_turn = roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant"))
        calls = out_of_turn and ("tool_calls" in message or "tool_calls" in result.last)
        if out_of_turn and not calls and not dialect.takes_turns_in_any_order:
            result.join_last(message["content"])
        else:
            result.append(message)
    return result.finish()

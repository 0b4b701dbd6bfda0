"""Rewrites a conversation into what its template can render, so that nothing in it is dropped.

No rewrite moves text to an earlier turn, which would spoil the cached prefix.
"""

import re
from collections.abc import Iterator
from itertools import count, groupby, islice, pairwise, zip_longest

from runtime.text.messages import Json, joined
from runtime.text.styles import CHANNELS, HERMES, CallStyle, bare
from runtime.text.templates.dialect import Dialect
from runtime.text.templates.pairing import as_text, merged, pair_results


def normalize(messages: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    """Takes the plain form from `read_messages`, and changes it in place."""
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
    if tools and not dialect.lists_tools:
        _describe_tools(messages, tools, dialect.call_style or HERMES)
    messages = pair_results(messages)
    if _is_out_of_turn(messages) and not dialect.takes_turns_in_any_order:
        messages = _one_reply_per_turn(messages)
    if dialect.thinking is CHANNELS:
        _fit_channels(messages, tools)
    if any("tool_calls" in message for message in messages):
        messages = _adapt_calls(messages, dialect)
    return _alternate(_place_system_messages(messages, dialect), dialect)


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
                message["content"] = joined(message["content"], *texts)
        return [message for message, _ in self._turns]


def _is_silent(message: Json) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _is_out_of_turn(messages: list[Json]) -> bool:
    twice = any(a["role"] == b["role"] == "assistant" for a, b in pairwise(messages))
    return twice or any(map(_is_silent, messages))


def _one_reply_per_turn(messages: list[Json]) -> list[Json]:
    result: list[Json] = []
    spoken = [message for message in messages if not _is_silent(message)]
    for role, run in groupby(spoken, lambda message: message["role"]):
        turns = list(run)
        result += [merged(turns)] if role == "assistant" else turns
    return result


def _fit_channels(messages: list[Json], tools: list[Json]) -> None:
    """gpt-oss's template needs every description, and takes one text before a call."""
    for tool in tools:
        tool["function"].setdefault("description", "")
    for message in messages:
        if "tool_calls" in message and "thinking" in message:
            message["content"] = joined(message.pop("thinking"), message["content"])


def _describe_tools(messages: list[Json], tools: list[Json], style: CallStyle) -> None:
    description = joined(
        "You can call these tools, whose parameters are given as JSON schemas:",
        "\n".join(bare(tool["function"]) for tool in tools),
        "To call a tool, write exactly this form:",
        style.write([("tool_name", {"parameter": "value"})]),
    )
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0]["content"] = joined(messages[0]["content"], description)


def _adapt_calls(messages: list[Json], dialect: Dialect) -> list[Json]:
    style = dialect.call_style or HERMES
    _conform_ids(messages, style)
    several = any(len(message.get("tool_calls", ())) > 1 for message in messages)
    if several and dialect.renders_calls and not dialect.renders_parallel_calls:
        messages = list(_one_call_per_turn(messages))
    adapted = _Turns()
    for message, following in zip_longest(messages, messages[1:]):
        if "tool_calls" in message:
            _present_calls(message, following, dialect, style)
        if message["role"] == "tool" and not dialect.renders_results:
            if adapted.last["role"] != "user":
                adapted.append({"role": "user", "content": ""})
            adapted.join_last(as_text(message["content"]))
        else:
            adapted.append(message)
    return adapted.finish()


def _conform_ids(messages: list[Json], style: CallStyle) -> None:
    """Replaces ids that are repeated or that the template would refuse, and labels the results."""
    numbers = count()
    for at, message in enumerate(messages):
        calls = message.get("tool_calls", [])
        distinct = len({repr(call["id"]) for call in calls}) == len(calls)
        for call, number in zip(calls, numbers, strict=False):
            given = call["id"] if distinct else None
            if not (given and isinstance(given, str) and re.fullmatch(style.id_pattern, given)):
                call["id"] = style.id_format.format(name=call["function"]["name"], number=number)
        for call, result in zip(calls, messages[at + 1 : at + 1 + len(calls)], strict=False):
            result["tool_call_id"] = call["id"]


def _one_call_per_turn(messages: list[Json]) -> Iterator[Json]:
    """Puts each of a turn's calls just before its result."""
    rest = iter(messages)
    for message in rest:
        if "tool_calls" not in message:
            yield message
        for number, call in enumerate(message.get("tool_calls", ())):
            turn = {"role": "assistant", "content": ""} if number else message
            yield {**turn, "tool_calls": [call]}
            yield from islice(rest, 1)


def _present_calls(message: Json, result: Json | None, dialect: Dialect, style: CallStyle) -> None:
    """Text beside calls never gets a turn of its own, or the model would learn to stop after it."""
    functions = [call["function"] for call in message["tool_calls"]]
    text_is_lost = message["content"] and not dialect.renders_calls_with_content
    if not dialect.renders_calls or (text_is_lost and dialect.takes_written_calls):
        del message["tool_calls"]
        message["content"] += style.write([(f["name"], f["arguments"]) for f in functions])
        return
    if text_is_lost and result:
        result["content"] = (
            f"[Before this call you wrote: {message['content']}]\n{result['content']}"
        )
        message["content"] = ""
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

    Calls and their results are within the assistant's turn. If the assistant speaks first there,
    or starts with calls anywhere, it answers an empty message.
    """
    result = _Turns()
    opening = next((message for message in messages if message["role"] != "system"), None)
    if opening and not dialect.has_system_role and opening["content"].startswith("<tool_response>"):
        opening["content"] = f"From an earlier call:\n{opening['content']}"  # Qwen needs a question
    for message in messages:
        leads = message is opening and message["role"] == "assistant"
        if leads and ("tool_calls" in message or not dialect.takes_turns_in_any_order):
            result.append({"role": "user", "content": ""})
        roles = (result.last["role"], message["role"])
        out_of_turn = roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant"))
        calls = out_of_turn and ("tool_calls" in message or "tool_calls" in result.last)
        if out_of_turn and not calls and not dialect.takes_turns_in_any_order:
            result.join_last(message["content"])
        else:
            result.append(message)
    if opening is None and not dialect.takes_turns_in_any_order:
        result.append({"role": "user", "content": ""})
    return result.finish()

"""Rewrites a conversation into what its template can render, so that nothing in it is dropped.

No rewrite moves text to an earlier turn, which would spoil the cached prefix.
"""

import re
from itertools import count

from runtime.text.dialect import Dialect
from runtime.text.messages import Json
from runtime.text.styles import CHANNELS, HERMES, CallStyle, bare


def adapt(messages: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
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
    adapted: list[Json] = []
    for message in messages:
        if "tool_calls" in message:
            _present_calls(message, dialect, style)
        if message["role"] == "tool" and not dialect.renders_results:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if adapted and adapted[-1]["role"] == "user":
                result = _joined(adapted.pop()["content"], result)
            message = {"role": "user", "content": result}
        adapted.append(message)
    return adapted


def _conform_ids(messages: list[Json], style: CallStyle) -> None:
    """Replaces ids that the template would refuse, in calls and in their results."""
    numbers = count()
    pending: list[tuple[object, Json]] = []  # the last turn's unanswered calls, by their given ids
    for message in messages:
        if calls := message.get("tool_calls"):
            pending = [(call.get("id"), call) for call in calls]
            for (given, call), number in zip(pending, numbers, strict=False):
                if not isinstance(given, str) or not re.fullmatch(style.id_pattern, given):
                    call["id"] = style.id_format.format(
                        name=call["function"]["name"], number=number
                    )
        elif message["role"] == "tool" and pending:
            ids, wanted = [given for given, _ in pending], message.get("tool_call_id")
            _, call = pending.pop(ids.index(wanted) if wanted in ids else 0)
            message["tool_call_id"] = call["id"]


def _one_call_per_turn(messages: list[Json]) -> list[Json]:
    """Puts each of a turn's calls just before its result."""
    result: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            result += waiting
            waiting = [{**message, "content": "", "tool_calls": [call]} for call in calls]
            waiting[0]["content"] = message["content"]
            continue
        if message["role"] != "tool":
            result += waiting
            waiting = []
        elif waiting:
            ids = [turn["tool_calls"][0]["id"] for turn in waiting]
            result.append(waiting.pop(ids.index(message["tool_call_id"])))
        result.append(message)
    return result + waiting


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
    placed: list[Json] = []
    folded = False  # whether the last turn is a system message recast as the user's
    for message in messages:
        role, last_role = message["role"], placed[-1]["role"] if placed else None
        misplaced = role == "system" and not (
            dialect.keeps_system_in_place if placed else dialect.has_system_role
        )
        if (misplaced and last_role in ("system", "user", "tool")) or (folded and role == "user"):
            placed[-1]["content"] = _joined(placed[-1]["content"], message["content"])
            folded = folded and misplaced
        else:
            placed.append({**message, "role": "user"} if misplaced else message)
            folded = misplaced
    return placed


def _alternate(messages: list[Json], dialect: Dialect) -> list[Json]:
    """Where user and assistant must take turns, a message out of turn joins the one before it.

    Calls and their results are within the assistant's turn.
    """
    result: list[Json] = []
    for message in messages:
        roles = (result[-1]["role"] if result else None, message["role"])
        out_of_turn = roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant"))
        calls = out_of_turn and ("tool_calls" in message or "tool_calls" in result[-1])
        if out_of_turn and not calls and not dialect.takes_turns_in_any_order:
            result[-1]["content"] = _joined(result[-1]["content"], message["content"])
        else:
            result.append(message)
    return result

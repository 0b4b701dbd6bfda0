"""The content blocks of Anthropic's /v1/messages: read as chat messages, and written."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

from pydantic_core import from_json

from runtime.responder import Block
from runtime.server.apis.anthropic.tools import Toolbox
from runtime.server.apis.unsupported import readable
from runtime.server.bodies import Fields, Items
from runtime.text.messages import Json, read_content, read_result

# Claude Code starts its system prompt with this line. A hash in it changes with every request,
# and would leave nothing to reuse.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")

# Clients do not send reasoning back unless it has a signature. Nothing checks it.
SIGNATURE = "unsigned"


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json] | None = None  # a system turn may do without
    clear_at: str | None = None


def read_system(system: str | list[Json]) -> list[Json]:
    text = _BILLING_HEADER.sub("", read_content(system, "system"))
    return [{"role": "system", "content": text}] if text else []


def read_turns(turns: list[Turn], toolbox: Toolbox) -> list[Json]:
    """Also makes the changes to `toolbox` that the turns ask for."""
    messages: list[Json] = []
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
    for index, turn in enumerate(turns):
        content, where = turn.content, f"messages[{index}].content"
        if content is None and turn.role != "system":
            raise ValueError(f"{where}: field required")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
        if turn.role == "assistant":
            messages += _read_assistant(blocks, toolbox, where)
        elif turn.role == "user":
            messages += _read_user(blocks, toolbox, where)
        else:
            text = read_content(_parts(blocks, toolbox, where), where)
            if text and not (turn.clear_at == "next_user_message" and index < last_user):
                messages.append({"role": "system", "content": text})
    return messages


def _read_assistant(blocks: list[Json], toolbox: Toolbox, where: str) -> list[Json]:
    """A hosted tool's result stands within the turn, and so cuts it in two."""
    messages: list[Json] = []
    for are_results, run in groupby(blocks, _is_result):
        if are_results:
            messages += [_read_result(block, toolbox, where) for block in run]
        else:
            messages.append(_read_reply(run, toolbox, where))
    return messages or [_read_reply([], toolbox, where)]


def _read_reply(blocks: Iterable[Json], toolbox: Toolbox, where: str) -> Json:
    message: Json = {"role": "assistant", "tool_calls": []}
    texts, thoughts = [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": kind, "id": str(call_id), "name": str(name)} if kind in _CALLS:
                function = {"name": name, "arguments": block.get("input")}
                message["tool_calls"].append({"id": call_id, "function": function})
                toolbox.load(name)
            case {"type": kind} if kind in _CALLS:
                raise ValueError(f"{where} has a {kind} without an id or a name")
            case _:
                texts.append(block)
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    return {**message, "content": read_content(_parts(texts, toolbox, where), where)}


def _read_user(blocks: list[Json], toolbox: Toolbox, where: str) -> list[Json]:
    """Each tool result is a message of its own, before the turn's text."""
    messages = [_read_result(block, toolbox, where) for block in blocks if _is_result(block)]
    parts = _parts([block for block in blocks if not _is_result(block)], toolbox, where)
    if parts or not messages:
        read_content(parts, where)  # names a fault by its place in this API
        messages.append({"role": "user", "content": parts})
    return messages


def _is_result(block: Json) -> bool:
    return str(block.get("type")).endswith("tool_result")


def _read_result(block: Json, toolbox: Toolbox, where: str) -> Json:
    content = block.get("content")
    if block["type"] not in ("tool_result", "mcp_tool_result"):
        content = readable(content or "")
    text = read_result(_parts(content, toolbox, where) if isinstance(content, list) else content)
    if block.get("is_error") or block.get("status") == "failed":  # templates have no flag
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}


def _parts(content: Any, toolbox: Toolbox, where: str) -> list[Any]:
    """For `read_content`: the blocks that can be read as text are that text."""
    parts: list[Any] = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case (
                {"type": "document", "source": {"type": "text", "data": body}}
                | {"type": "document", "source": {"type": "content", "content": body}}
                | {"type": "search_result", "content": body}
            ):
                labels = (block.get(key) for key in ("title", "source", "context"))
                parts += [label for label in labels if label and isinstance(label, str)]
                parts += body if isinstance(body, list) else [body]
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts.append(toolbox.announce(name))
            case {"type": "tool_addition" | "tool_removal"}:
                parts += filter(None, [toolbox.change(block, where)])
            case {"type": "compaction"}:
                parts += filter(None, [block.get("content")])
                parts += _parts(block.get("tool_changes") or [], toolbox, where)
            case {"type": "browser_state"}:
                parts.append(readable(block))
            case {"type": "redacted_thinking" | "fallback" | "mcp_tool_listing"}:
                pass
            case _:
                parts.append(block)
    return parts


def write_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    if block.kind == "answer":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: Block) -> Json:
    """It must be an object, so a call that was cut off gives the arguments that are complete."""
    with suppress(ValueError):
        if isinstance(value := from_json(call.text, allow_inf_nan=False, allow_partial=True), dict):
            return value
    return {}

"""The content blocks of Anthropic's /v1/messages: read as chat messages, and written."""

import re
from contextlib import suppress
from typing import Any, Literal

from pydantic_core import from_json

from runtime.responder import Block
from runtime.server.bodies import Fields, Items
from runtime.text.messages import Json, read_content

# Claude Code starts its system prompt with this line. A hash in it changes with every request,
# and would leave nothing to reuse.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

# Clients do not send reasoning back unless it has a signature. Nothing checks it.
SIGNATURE = "unsigned"


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


def read_system(system: str | list[Json]) -> list[Json]:
    text = _BILLING_HEADER.sub("", read_content(system, "system"))
    return [{"role": "system", "content": text}] if text else []


def read_turns(turns: list[Turn]) -> list[Json]:
    messages: list[Json] = []
    for index, turn in enumerate(turns):
        content, where = turn.content, f"messages[{index}].content"
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if turn.role == "assistant":
            messages.append(_read_assistant(blocks, where))
        else:
            messages += _read_others(turn.role, blocks, where)
    return messages


def _read_assistant(blocks: list[Json], where: str) -> Json:
    message: Json = {"role": "assistant", "tool_calls": []}
    texts, thoughts = [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                function = {"name": name, "arguments": given}
                message["tool_calls"].append({"id": call_id, "function": function})
            case {"type": "tool_use"}:
                raise ValueError(f"{where} has a tool_use without an id, a name or an input object")
            case {"type": "redacted_thinking"}:
                pass
            case _:
                texts.append(block)
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    return {**message, "content": read_content(texts, where)}


def _read_others(role: str, blocks: list[Json], where: str) -> list[Json]:
    """Each tool result is a message of its own, before the turn's text."""
    messages: list[Json] = []
    texts = []
    for block in blocks:
        if block.get("type") == "tool_result":
            result = _read_text(block.get("content") or "", where)
            if block.get("is_error") or block.get("status") == "failed":  # templates have no flag
                result = f"Error: {result}"
            call_id = block.get("tool_use_id")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        else:
            texts.append(block)
    if texts or not messages:
        messages.append({"role": role, "content": _read_text(texts, where)})
    return messages


def _read_text(content: Any, where: str) -> str:
    """As `read_content`, and also the blocks that hold text under a title."""

    def plain(block: Any) -> Any:
        match block:
            case (
                {"type": "document", "source": {"type": "text", "data": body}}
                | {"type": "document", "source": {"type": "content", "content": body}}
                | {"type": "search_result", "content": body}
            ):
                labels = (block.get(key) for key in ("title", "source", "context"))
                heading = [label for label in labels if label and isinstance(label, str)]
                return "\n".join([*heading, read_content(body, where)])
        return block

    return read_content([*map(plain, content)] if isinstance(content, list) else content, where)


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

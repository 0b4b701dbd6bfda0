"""The items of OpenAI's /v1/responses: read as chat messages, and written from blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runtime.responder import Block
from runtime.text.messages import Json, read_content


@dataclass(frozen=True)
class Function:
    namespace: str | None
    name: str
    definition: Json

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)

    def for_model(self) -> Json:
        details = {key: self.definition.get(key) for key in ("description", "parameters")}
        return {"name": self.full_name, **details}


def _full_name(namespace: object, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def read_functions(tools: list[Any], namespace: str | None = None) -> Iterator[Function]:
    """Agents offer hosted tools, such as web search, to every server; those are left out."""
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)} if not namespace:
                yield from read_functions(members, name)
            case {"type": str(kind)} if kind not in ("function", "namespace"):
                pass
            case {"type": "function", "name": str(name)} if name:
                yield Function(namespace, name, tool)
            case _:
                raise ValueError("each tool needs a type and a name, and a namespace its tools")


def read_items(items: str | list[Json]) -> list[Json]:
    """The assistant's reasoning, text and calls are separate items, but make one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        where = f"input[{index}]"
        match {**item, "type": item.get("type") or "message"}:
            case {"type": "message", "role": "assistant", "content": content}:
                assistant()["content"].append(read_content(content, f"{where}.content"))
            case {"type": "message", "role": str(role), "content": content}:
                text = read_content(content, f"{where}.content")
                messages.append({"role": role, "content": text})
            case {"type": "reasoning"}:
                if text := _reasoning_text(item.get("content") or item.get("summary")):
                    assistant()["reasoning_content"] = text
            case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
                name = _full_name(item.get("namespace"), name)
                function = {"name": name, "arguments": item.get("arguments")}
                assistant()["tool_calls"].append({"id": call_id, "function": function})
            case {"type": "function_call_output", "output": output}:
                text, answered = read_content(output, f"{where}.output"), item.get("call_id")
                messages.append({"role": "tool", "tool_call_id": answered, "content": text})
            case _:
                raise ValueError(
                    f"{where} must be a complete message, reasoning, function_call "
                    "or function_call_output"
                )
    return messages


def _reasoning_text(parts: Any) -> str:
    texts = [p.get("text") for p in parts if isinstance(p, dict)] if isinstance(parts, list) else []
    return "\n".join(text for text in texts if isinstance(text, str))


def write_part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def write_item(item_id: str, block: Block, status: str) -> Json:
    item = {"id": item_id, "status": status}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {**item, "type": "function_call", **call}
    content = [] if status == "in_progress" else [write_part(block)]
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": [], "content": content}
    return {**item, "type": "message", "role": "assistant", "content": content}

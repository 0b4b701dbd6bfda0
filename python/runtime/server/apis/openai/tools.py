"""OpenAI's kinds of tools. To the model each is a function."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from runtime.responder import NO_TOOLS, ToolUse
from runtime.server.apis.functions import field, function, list_of, one_of
from runtime.server.apis.openai.lark import to_regex
from runtime.server.apis.unsupported import leave_out_hosted, log_once
from runtime.text.messages import BINDING, Json, joined, read_tool
from runtime.text.styles import bare

ToolMode = Literal["auto", "none", "required"]

_TIMEOUT = field("integer", "The most milliseconds that it may take.")
# The client runs these. They are strict, since their calls have typed fields.
_BUILT_IN = {
    "apply_patch": function(
        "apply_patch",
        "Creates, changes or deletes one file.",
        ["type", "path", "diff"],
        type=one_of(["create_file", "update_file", "delete_file"], "What to do."),
        path=field("string", "The file's path."),
        diff=field(
            "string",
            "To create: every line, each after a +. To update: hunks that start with a line @@, "
            "whose lines start with a space (kept), - (removed) or + (added). To delete: empty.",
        ),
    ),
    "shell": function(
        "shell",
        "Runs shell commands, one after another.",
        ["commands"],
        commands=list_of("string", "The command lines."),
        timeout_ms=_TIMEOUT,
    ),
    "local_shell": function(
        "local_shell",
        "Runs a program.",
        ["command"],
        command=list_of("string", "The program and its arguments."),
        working_directory=field("string", "Where to run it."),
        timeout_ms=_TIMEOUT,
    ),
}
_NEED_SIGHT = ("computer", "computer_use_preview")


@dataclass(frozen=True)
class Tool:
    kind: str  # its type in the request
    function: Json  # for the model
    name: str  # without the namespace
    namespace: str | None = None


def full_name(namespace: object, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def read_chat_tools(tools: list[Json]) -> dict[str, Tool]:
    """By the names that the model knows. A function goes to the template as it was sent."""
    found = {}
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "custom", "custom": {"name": str(name)} as custom}:
                found[name] = Tool("custom", _custom(name, custom), name)
            case {"type": str(kind)} if (
                kind not in ("function", "custom") and "function" not in tool
            ):
                leave_out_hosted(kind)
            case _:
                name = read_tool(tool, f"tools[{index}]")["function"]["name"]
                found[name] = Tool("function", tool, name)
    return found


def read_response_tools(declared: list[Json], added: list[Any]) -> dict[str, Tool]:
    """As above. A deferred tool waits to be `added` only if the client can search for it."""
    defers = any(tool.get("type") == "tool_search" and _runs_on_client(tool) for tool in declared)
    tools = [*_read_listed(declared, defers), *_read_listed(added, defers=False)]
    return {tool.function["name"]: tool for tool in tools}


def _read_listed(tools: list[Any], defers: bool, namespace: str | None = None) -> Iterator[Tool]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)} if not namespace:
                yield from _introduced(list(_read_listed(members, defers, name)), tool)
            case {"defer_loading": True} if defers:
                pass
            case {"type": "function", "name": str(name)} if name:
                yield Tool("function", _function(full_name(namespace, name), tool), name, namespace)
            case {"type": "custom", "name": str(name)} if name:
                yield Tool("custom", _custom(full_name(namespace, name), tool), name, namespace)
            case {"type": "tool_search"} if _runs_on_client(tool):
                yield Tool("tool_search", _function("tool_search", tool), "tool_search")
            case {"type": str(kind)} if kind in _BUILT_IN and _runs_on_client(tool):
                yield Tool(kind, {**_BUILT_IN[kind], "strict": True}, kind)
            case {"type": kind} if kind in _NEED_SIGHT:
                raise ValueError(f"the tool {kind} is not supported: the model reads only text")
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                leave_out_hosted(kind)
            case _:
                raise ValueError("each tool needs a type and a name, and a namespace its tools")


def _introduced(members: list[Tool], namespace: Json) -> list[Tool]:
    """The first member carries the namespace's description."""
    if members and (about := namespace.get("description")):
        first = members[0].function
        lead = f"About all tools named {full_name(namespace['name'], '*')}: {bare(about)}"
        first["description"] = joined(bare(first["description"] or ""), lead)
    return members


def _runs_on_client(tool: Json) -> bool:
    match tool:
        case {"type": "tool_search"}:
            return tool.get("execution") == "client"
        case {"environment": {"type": place}}:
            return bool(place == "local")
    return True


def _function(name: str, tool: Json) -> Json:
    details = {key: tool.get(key) for key in ("description", "parameters")}
    return {"name": name, **details, "strict": tool.get("strict") or None}


def _custom(name: str, tool: Json) -> Json:
    """Its free text is the function's one argument."""
    rule = regex = ""
    match tool.get("format"):
        case None | {"type": "text"}:
            pass
        case {"grammar": {"syntax": syntax, "definition": str(source)}} | {
            "syntax": syntax,
            "definition": str(source),
        } if syntax in ("lark", "regex"):
            kind = "regex" if syntax == "regex" else "Lark grammar"
            rule = f"The input must follow this {kind}:\n{source}"
            try:
                regex = source if syntax == "regex" else to_regex(source)
            except ValueError as error:
                log_once(f"the grammar of the tool {name!a:.60} is not enforced: {error}")
        case _:
            raise ValueError(f"the format of the tool {name:.60} must be text, lark or regex")
    usage = "Give its input as the argument named input."
    about = joined(bare(tool.get("description") or ""), usage, rule)
    text = field("string", "The whole input, as plain text.")
    bound = function(name, about, ["input"], input={**text, "pattern": f"^(?:{regex})$"})
    shown = function(name, about, ["input"], input=text)
    return {**shown, BINDING: bound["parameters"] if regex else None}


def custom_arguments(text: object) -> Json:
    return {"input": text}


def custom_input(arguments: str) -> str:
    """Empty for a call that was cut off, since half an input would pass for a whole one."""
    try:
        given = json.loads(arguments)
    except ValueError:
        return ""
    values = [given["input"]] if "input" in given else list(given.values())
    return arguments if len(values) > 1 else "".join(map(bare, values))


def tool_use(choice: ToolMode | Json, parallel: bool) -> ToolUse:
    """From `tool_choice`, as either API writes it."""
    match choice:
        case str():
            return ToolUse(choice == "required", parallel, NO_TOOLS if choice == "none" else None)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": list(tools),
        }:
            names = frozenset(filter(None, map(_chosen_name, tools)))
            return ToolUse(force=mode == "required", parallel=parallel, only=names)
        case _ if name := _chosen_name(choice):
            return ToolUse(force=name)
    raise ValueError("tool_choice must be auto, none, required, allowed_tools or a named tool")


def _chosen_name(reference: Any) -> str | None:
    match reference:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
        case {"type": "function" | "custom", "name": str(name)}:
            return full_name(reference.get("namespace"), name)
        case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
            return kind
    return None

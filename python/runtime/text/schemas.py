"""What a tool's JSON schema says about arguments that are written without quotes."""

import json
from typing import Any

from runtime.text.messages import Json

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


def properties(schema: Json) -> Json:
    """Of the object that a schema describes, also through references and combinations."""
    listed = (part.get("properties") for part in alternatives(schema, schema))
    return {key: value for some in listed if isinstance(some, dict) for key, value in some.items()}


def alternatives(schema: Any, root: Json) -> list[Json]:
    """A schema and all that it refers to or combines, each once."""
    found: dict[int, Json] = {}
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            pending.append(_resolve(part.get("$ref"), root))
            for key in ("anyOf", "oneOf", "allOf"):
                pending += _as_list(part.get(key))
    return list(found.values())


def definitions_for(schema: Any, root: Json) -> Json:
    """Those of `root` that a part of it needs in order to stand alone."""
    groups = {key: root[key] for key in ("$defs", "definitions") if isinstance(root.get(key), dict)}
    needed: Json = {key: {} for key in groups}
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and isinstance(reference := part.get("$ref"), str):
            match reference.split("/"):
                case ["#", group, name, *_] if name in groups.get(group, ()):
                    if name not in needed[group]:
                        needed[group][name] = groups[group][name]
                        pending.append(groups[group][name])
                case _:  # an anchor or an escaped name, which may lead to any of them
                    return groups
        if isinstance(part, dict | list):
            pending += part.values() if isinstance(part, dict) else part
    return needed


def types(schema: Any, root: Json) -> set[str]:
    """The JSON types that a value may have, with integers as numbers; empty if unstated."""
    names = set()
    for part in alternatives(schema, root):
        names |= {str(name).replace("integer", "number") for name in _as_list(part.get("type"))}
        names |= {_TYPE_NAMES[type(value)] for value in choices(part)}
    return names


def choices(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def typed_json(text: str, allowed: set[str]) -> str:
    """A bare value as JSON: a string, unless it reads as another type that is allowed."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(literal)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        value = text
    kind = _TYPE_NAMES[type(value)]
    if kind != "string" and (kind in allowed or "string" not in allowed):
        return literal
    return json.dumps(text, ensure_ascii=False)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _resolve(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target

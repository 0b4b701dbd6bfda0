"""Fits tools' definitions to templates that take a JSON schema apart instead of printing it."""

from typing import Any

from runtime.text import schemas
from runtime.text.messages import Json, joined
from runtime.text.styles import bare
from runtime.text.templates.dialect import Dialect


def with_definitions(tool: Json, dialect: Dialect) -> Json:
    """The model must also see what lies outside `properties`, such as the target of a `$ref`."""
    schema = tool["function"].get("parameters", {})
    refers = not schema.keys().isdisjoint(("$defs", "definitions", "allOf", "anyOf", "oneOf"))
    return _spelled_out(tool, schema) if refers and not dialect.lists_definitions else tool


def renderable(tool: Json, dialect: Dialect) -> Json:
    """If the template fails on it: the barest schema, with the real one in the description."""
    if dialect.renders_tool(fitted := with_definitions(tool, dialect)):
        return fitted
    schema = tool["function"].get("parameters", {})
    fields = {key: _bare_field(field, schema) for key, field in schemas.properties(schema).items()}
    listed = schema.get("required")
    required = [key for key in fields if isinstance(listed, list) and key in listed]
    return _spelled_out(tool, {"type": "object", "properties": fields, "required": required})


def _spelled_out(tool: Json, parameters: Json) -> Json:
    function = tool["function"]
    schema = function.get("parameters")
    spelled = f"Its parameters follow this JSON schema: {bare(schema)}" if schema else ""
    description = joined(bare(function.get("description", "")), spelled)
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _bare_field(field: Any, root: Json) -> Json:
    kind = min(schemas.types(field, root) - {"null"}, default="string")
    description = bare(field.get("description", "")) if isinstance(field, dict) else ""
    return {"type": kind, "description": description}

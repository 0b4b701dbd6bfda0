"""Shorthand for the tools whose input an API defines, and that we describe to the model."""

from runtime.text.messages import Json


def function(name: str, description: str, required: list[str], **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": description, "parameters": parameters}


def field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def one_of(options: list[str], description: str) -> Json:
    return {**field("string", description), "enum": options}


def list_of(kind: str, description: str) -> Json:
    return {**field("array", description), "items": {"type": kind}}

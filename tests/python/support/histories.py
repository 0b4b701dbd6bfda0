"""Conversations as agents replay them, and tools' schemas as pydantic and zod write them."""

import datetime
import enum
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter


def random_history(seed):
    """Messages, and the words that a prompt must hold. Each word occurs once."""
    draw, words, messages, unanswered = random.Random(seed), [], [], []

    def word(kind):
        words.append(f"{kind}_{len(words)}_")
        return words[-1]

    def call():
        forms = ["toolu_01{}", "call-{}", "functions.book:{}", "same", ""]
        unanswered.append(draw.choice(forms).format(len(words)))
        forms = ['{{"code": "{}"}}', '{{"code": "{}", "seats": ', '{{"code": "a "{}" b"}}', "{}"]
        function = {"name": "book", "arguments": draw.choice(forms).format(word("argument"))}
        return {"id": unanswered[-1], "type": "function", "function": function}

    for _ in range(draw.randint(1, 7)):
        role = draw.choice(["system", "user", "user", "assistant", "calls", "calls", "tool"])
        if role == "calls":
            message = {"role": "assistant", "content": draw.choice([None, ""])}
            if draw.random() < 0.5:
                message["content"] = word("comment")
            if draw.random() < 0.5:
                message["reasoning_content"] = "Hm."
            messages.append({**message, "tool_calls": [call() for _ in range(draw.randint(1, 3))]})
            draw.shuffle(unanswered)
            while unanswered and draw.random() < 0.8:
                result = {"tool_call_id": unanswered.pop(), "content": word("result")}
                messages.append({"role": "tool", **result})
        elif role == "tool":
            call_id = unanswered.pop() if unanswered else "lost"
            messages.append({"role": "tool", "tool_call_id": call_id, "content": word("late")})
        else:
            messages.append({"role": role, "content": "" if draw.random() < 0.2 else word(role)})
    if messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": word("user")})
    return messages, words


class Colour(enum.Enum):
    RED = "crimson"
    BLUE = "navy"


class Cat(BaseModel):
    kind: Literal["cat"]
    whiskers: int


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Everything(BaseModel):
    path: Path
    key: uuid.UUID
    when: datetime.datetime | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colour: Colour = Colour.RED
    pair: tuple[int, str] = (1, "a")
    counts: dict[str, list[Cat]] = {}
    anything: Any = None
    loose: list = []
    tags: set[Literal[1, "two", None]] = set()
    type: int = 0
    items: bool = False
    properties: dict = {}
    description: float = 0.5


def _object(**fields):
    return {"type": "object", "properties": fields, "additionalProperties": False}


# Each with a word that the model must get to see.
SCHEMAS = [
    (Everything.model_json_schema(), "whiskers"),
    (Dog.model_json_schema(), "friends"),
    (TypeAdapter(Cat | Dog).json_schema(), "whiskers"),
    (TypeAdapter(dict[str, int]).json_schema(), ""),
    (_object(plain={"type": "string"}), "plain"),
    (_object(maybe={"type": ["string", "null"]}, free={}, never={"not": {}}), "maybe"),
    (_object(row={"type": "array", "items": [{"type": "number"}], "minItems": 1}), "row"),
    (_object(row={"type": "array", "prefixItems": [{"const": 1}], "items": False}), "row"),
    (_object(first=_object(deep={"const": 1}), twin={"$ref": "#/properties/first"}), "twin"),
    (_object(child={"anyOf": [{"$ref": "#"}, {"type": "null"}]}, open=True), "child"),
    (_object(record={"type": "object", "propertyNames": {"type": "string"}}), "record"),
    (_object(rank={"type": "number", "enum": [1, 2], "default": 1}), "rank"),
    (_object(word={"type": "string", "enum": ["a", None], "default": None}), "word"),
    ({"allOf": [_object(left={"type": "boolean"}), _object(right={"type": "null"})]}, "right"),
    ({"$ref": "#/definitions/A", "definitions": {"A": _object(inner={"type": "string"})}}, "inner"),
    ({"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}, ""),
    ({}, ""),
    (None, ""),
]


def schema_tools():
    """Every other one has no description."""
    functions = (
        {"name": f"tool_{at}_", "description": "Does it." if at % 2 else None, "parameters": schema}
        for at, (schema, _) in enumerate(SCHEMAS)
    )
    return json.loads(json.dumps([{"type": "function", "function": f} for f in functions]))

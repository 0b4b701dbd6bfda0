"""Rewrites any JSON Schema as one that llguidance compiles, relaxing as little as it can."""

import json
import math
from typing import Any

from runtime.text import schemas
from runtime.text.grammar.patterns import compiles
from runtime.text.messages import Json

_PLAIN = {
    *("type", "const", "enum", "required", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "minLength", "maxLength"),
}
_NESTED = {
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNENFORCED = {
    *("uniqueItems", "contains", "not", "if", "dependentRequired", "dependentSchemas"),
    *("dependencies", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"),
}


def enforceable(schema: Any, root: Any, relaxed: set[str]) -> Json:
    """`schema`, a part of `root`, standing alone. The keywords left out are added to `relaxed`."""
    rewriter = _Rewriter(root, relaxed)
    return {"allOf": [rewriter.rewrite(schema)], "$defs": rewriter.definitions}


def _accepted(schema: Json) -> bool:
    return compiles("%json " + json.dumps(schema))


class _Rewriter:
    def __init__(self, root: Any, relaxed: set[str]) -> None:
        self.definitions: Json = {}
        self._root = root
        self._relaxed = relaxed
        self._names: dict[int, str] = {}

    def rewrite(self, schema: Any) -> Any:
        """What is not a schema stays as it is, for llguidance to name in its error."""
        if isinstance(schema, list):
            return [self.rewrite(part) for part in schema]
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True):  # zod's `never` and `undefined`
            return False
        self._relaxed.update(key for key in schema.keys() & _UNENFORCED if schema[key] is not False)
        result: Json = {}
        for key, value in schema.items():  # the order decides that of the properties
            if key in ("properties", "patternProperties") and isinstance(value, dict):
                result[key] = {name: self.rewrite(part) for name, part in value.items()}
            elif key in _NESTED:
                result[key] = self.rewrite(value)
            elif key in _PLAIN:
                result[key] = value
            elif key == "$ref" and (name := self._define(value)):
                result[key] = f"#/$defs/{name}"
        self._limit_string(schema, result)
        self._limit_number(schema, result)
        self._limit_keys(schema.get("propertyNames"), result)
        if "$ref" in result and result["$ref"].rpartition("/")[2] not in self.definitions:
            # A reference to a schema from inside it can have no siblings.
            self._relaxed.update(result.keys() - {"$ref", "type"})
            result = {"$ref": result["$ref"]}
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def _define(self, reference: Any) -> str:
        target = schemas.resolve(reference, self._root)
        if target is None:
            if not isinstance(reference, str) or reference.startswith("#"):
                raise ValueError(f"the JSON schema's $ref {reference!r} leads nowhere")
            self._relaxed.add("$ref")  # another document, which is never fetched
            return ""
        if id(target) not in self._names:
            name = self._names[id(target)] = f"d{len(self._names)}"
            self.definitions[name] = self.rewrite(target)
        return self._names[id(target)]

    def _limit_string(self, schema: Json, result: Json) -> None:
        """A format counts only without a pattern: zod writes both, and they may disagree."""
        lengths: Json = {key: result[key] for key in ("minLength", "maxLength") if key in result}
        for key in ("pattern", "format"):
            if key in schema and _accepted({"type": "string", key: schema[key], **lengths}):
                result[key] = schema[key]
                return
            self._relaxed.update(schema.keys() & {key} - {"format"})

    def _limit_number(self, schema: Json, result: Json) -> None:
        """Each bound is tried alone, so that two which contradict each other are an error."""
        kind = "integer" if schema.get("type") == "integer" else "number"
        for key in _BOUNDS:
            if key in schema and _accepted({"type": kind, key: schema[key]}):
                result[key] = schema[key]
            elif key in schema:
                self._relaxed.add(key)
        low: Any = result.get("exclusiveMinimum", result.get("minimum"))
        high: Any = result.get("exclusiveMaximum", result.get("maximum"))
        # In a range narrower than 1, llguidance admits an exclusive bound that is a whole number.
        if kind == "number" and {type(low), type(high)} <= {int, float} and 0 < high - low < 1:
            step = 10.0 ** (math.floor(math.log10(high - low)) - 6)
            if result.pop("exclusiveMinimum", None) is not None:
                result["minimum"] = low + step
            if result.pop("exclusiveMaximum", None) is not None:
                result["maximum"] = high - step

    def _limit_keys(self, names: Any, result: Json) -> None:
        """`propertyNames` becomes the list or the pattern of the keys, if nothing else is."""
        values = result.get("additionalProperties", True)
        variants = schemas.variants(names, self._root)
        listed = [key for v in variants for key in schemas.choices(v) if isinstance(key, str)]
        limits = [v for v in variants if v.keys() & {"pattern", "minLength", "maxLength"}]
        if (listed or limits) and result.keys() & {"properties", "patternProperties"}:
            self._relaxed.add("propertyNames")
        elif listed and all(map(schemas.choices, variants)):
            result |= {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
        elif len(variants) == 1 and limits:
            low, high = limits[0].get("minLength", 0), limits[0].get("maxLength", "")
            pattern = limits[0].get("pattern", rf"^[\s\S]{{{low},{high}}}$")
            result |= {"patternProperties": {str(pattern): values}, "additionalProperties": False}
        patterns = result.get("patternProperties")
        if patterns and not _accepted({"patternProperties": dict.fromkeys(patterns, True)}):
            self._relaxed.add("patternProperties")
            either = schemas.other_properties({"additionalProperties": True} | result)
            result["additionalProperties"] = {"anyOf": either}
            del result["patternProperties"]

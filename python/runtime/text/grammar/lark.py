"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from runtime.text import schemas
from runtime.text.markers import any_of
from runtime.text.messages import Json
from runtime.text.styles import CallStyle, Tags, Thinking, bare

# Whitespace is bounded, or a model that is kept from ending could write it for ever.
_SPACE = r"/[ \t\r\n]{1,8}/"
_ANSWER_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
# Calls are spaced as templates write them. Tools' schemas are written for models to read and
# often hold keywords that cannot be enforced.
_CALL_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
    "coerce_one_of": True,
}
_ANYTHING = "/(?s:.*)/"


class Grammar:
    """Each method returns an expression, and may add the rules that it refers to."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._control = re.compile(f"({any_of(controls)})")
        self._rules: dict[str, str] = {}  # from the part after a rule's name to that name

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + body for body, name in self._rules.items())])

    def json_answer(self, schema: Any) -> str:
        return self._json(schema, _ANSWER_OPTIONS)

    def regex(self, pattern: str) -> str:
        if re.search(r"(?<!\\)(?:\\\\)*\\\Z", pattern):
            raise ValueError("the regex ends in a backslash")
        special = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r", "\\\r": r"\r"}
        special |= {r"\d": "[0-9]", r"\D": "[^0-9]"}  # or every script's digits would count
        escaped = re.sub(r"(?s)\\.|.", lambda match: special.get(match[0], match[0]), pattern)
        return f"/{escaped}/" if escaped else '""'

    def reasoning(self, thinking: Thinking, opened: bool) -> str:
        rest = f"{self._text_until(thinking.close)} {_SPACE}?"
        return rest if opened else f"({self._literal(thinking.open)} {rest})?"

    def answer(self, thinking: Thinking, answer: str) -> str:
        return f"{self._literal(thinking.before_answer)} {answer}"

    def space(self) -> str:
        return f"{_SPACE}?"

    def calls(self, style: CallStyle, tools: Mapping[str, Json], parallel: bool) -> str:
        options = (self._call(style, name, schema) for name, schema in tools.items())
        call = self._rule(" | ".join(options))
        more = f"({self._literal(style.separator)} {call})*" if parallel else ""
        return f"{self._literal(style.open)} {call} {more} {self._literal(style.close)}"

    def _call(self, style: CallStyle, name: str, schema: Json) -> str:
        head, tail = style.around_arguments(name, 0)
        opening = self._literal(head)
        if style.before_id:  # the model numbers its calls itself
            label = self._literal(style.before_call + style.before_name + name + style.before_id)
            written_id = "/[0-9]{1,6}/" if style.before_id == ":" else f"/{style.id_pattern}/"
            opening = f"{label} {written_id} {self._literal(style.before_arguments)}"
        if style.tags:
            arguments = self._tagged_arguments(style.tags, schema)
        else:
            # Unless a tool says that it takes other arguments, it gets only those that it lists.
            closed = {"additionalProperties": False} if "properties" in schema or not schema else {}
            arguments = self._json({**closed, **schema, "type": "object"}, _CALL_OPTIONS)
        return f"{opening} {arguments} {self._literal(tail)}"

    def _tagged_arguments(self, tags: Tags, schema: Json) -> str:
        lists = (part.get("required") for part in schemas.alternatives(schema, schema))
        required = [key for keys in lists if isinstance(keys, list) for key in keys]
        pairs = []
        for key, field in schemas.properties(schema).items():
            before = self._literal(tags.before_key + key + tags.before_value)
            pair = f"{before} {self._bare_value(field, schema, tags.after_value)}"
            pairs.append(pair if key in required else f"({pair})?")
        return " ".join(pairs)

    def _bare_value(self, field: Any, root: Json, after: str) -> str:
        allowed = schemas.types(field, root)
        if allowed and "string" not in allowed:
            definitions = schemas.definitions_for(field, root)
            return f"{self._json({**definitions, **field}, _CALL_OPTIONS)} {self._literal(after)}"
        parts = schemas.alternatives(field, root)
        choices = [bare(value) for part in parts for value in schemas.choices(part)]
        open_ended = any(
            "type" in p and p["type"] != "null" and not schemas.choices(p) for p in parts
        )
        if choices and not open_ended:
            options = choices + ["null"] * ("null" in allowed)
            return f"({' | '.join(map(_quoted, options))}) {self._literal(after)}"
        end = after.rstrip()
        return f"{self._text_until(end)} {self._literal(after[len(end) :])}"

    def _json(self, schema: Any, options: Json) -> str:
        return self._rule("%json " + bare({**schema, "x-guidance": options}))

    def _literal(self, text: str) -> str:
        """Control tokens have no bytes in a grammar, so they go by their ids."""
        parts = enumerate(self._control.split(text))
        return " ".join(f"<[{self._controls[p]}]>" if i % 2 else _quoted(p) for i, p in parts if p)

    def _text_until(self, end: str) -> str:
        """Any text, and `end` where it first occurs."""
        if not self._control.search(end):
            return self._rule(f"{_ANYTHING} {_quoted(end)}", options="[lazy]")
        text = self._rule(f"{_ANYTHING} & ~({_ANYTHING} {_quoted(end)} {_ANYTHING})", name="TEXT")
        return f"{text} {self._literal(end)}"

    def _rule(self, body: str, name: str = "rule", options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {body}", f"{name}_{len(self._rules)}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

"""The grammar of tool calls that obey their schemas, in any style."""

from collections.abc import Mapping
from typing import Any

from runtime.text import schemas
from runtime.text.grammar import patterns
from runtime.text.grammar.lark import SPACE, Grammar
from runtime.text.grammar.patterns import ANYTHING, quoted
from runtime.text.messages import Json
from runtime.text.styles import CHANNEL_CALL, CallStyle, bare

ANY_ARGUMENTS = {"additionalProperties": True}

_MAX_MIN_LENGTH = 256  # of a bare string; the lexer must find one text that is so long
_OPEN_KEYWORDS = {"additionalProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf"}


def calls(grammar: Grammar, style: CallStyle, tools: Mapping[str, Json], several: bool) -> str:
    options = []
    for name, schema in tools.items():
        try:
            options.append(_call(grammar, style, name, schema))
        except ValueError as error:
            raise ValueError(f"the tool {name!r}: {error}") from None
    call = grammar.rule(" | ".join(options))
    more = f"({grammar.literal(style.separator)} {call})*" if several else ""
    return f"{grammar.literal(style.open)} {call} {more} {grammar.literal(style.close)}"


def _call(grammar: Grammar, style: CallStyle, name: str, schema: Json) -> str:
    literal = grammar.literal
    head, tail = style.around_arguments(name, 0)
    label = style.before_call + style.before_name + name + style.before_id
    if style is CHANNEL_CALL:  # the channel may follow the recipient, and the type is optional
        kinds = (" <|constrain|>json", "<|constrain|>json", " json")
        kind = f"({' | '.join(map(literal, kinds))})?"
        opening = f"{literal(label)} ({literal('<|channel|>commentary')})? {kind}"
        opening += f" {literal('<|message|>')}"
    elif style.before_id:  # the model numbers its calls itself
        written_id = "/[0-9]{1,6}/" if style.before_id == ":" else f"/{style.id_pattern}/"
        opening = f"{literal(label)} {written_id} {literal(style.before_arguments)}"
    else:
        opening = literal(head)
    if style.tags:
        rest = literal(tail.removeprefix(style.ends[0]))
        return f"{opening} {_Tagged(grammar, style, schema).arguments()} {rest}"
    # Unless a tool says that it takes other arguments, it gets only those that it lists.
    closed = {} if _is_open(schema) else {"additionalProperties": False}
    arguments = grammar.json({**schema, **closed, "type": "object"}, schema, one_line=True)
    return f"{opening} {arguments} {literal(tail)}"


def _is_open(schema: Json) -> bool:
    unlisted = set(schemas.required(schema)) - schemas.properties(schema).keys()
    return bool(schema.keys() & _OPEN_KEYWORDS or unlisted or schema.keys() == {"type"})


class _Tagged:
    """Arguments as tags, through the marker that ends them.

    A bare string ends only where the next key's tag or that marker follows its closing tag. The
    lexer cannot look ahead, so each value's expression includes the one that follows.
    """

    def __init__(self, grammar: Grammar, style: CallStyle, root: Json) -> None:
        assert style.tags
        self._grammar = grammar
        self._tags = style.tags
        self._ends = style.ends
        self._root = root

    def arguments(self) -> str:
        shapes = schemas.variants(self._root, self._root) or [{}]
        return self._grammar.rule(" | ".join(map(self._shape, shapes)))

    def _shape(self, shape: Json) -> str:
        """Built from the last key: `keys` is what may come after an opening tag."""
        grammar, tags, end = self._grammar, self._tags, self._ends[0]
        required = schemas.required(shape)
        others = {"anyOf": schemas.other_properties(shape)}
        fields = schemas.properties(shape)
        fields = fields | {key: others for key in required if key not in fields}
        keys, may_end = "", True
        if others["anyOf"] or shape.keys() == {"type"}:
            listed = "".join(f" & ~{quoted(key)}" for key in fields)
            key = grammar.terminal(r"/[^<>\"'\s]{1,128}/" + listed)
            pair = f"{key} {grammar.literal(tags.before_value)}"
            more, last = self._value(others, tags.before_key), self._value(others, end)
            keys = grammar.rule(f"({pair} {more})* {pair} {last}")
        for name, field in reversed(fields.items()):
            if not schemas.variants(field, self._root):
                continue
            values = [f"{self._value(field, tags.before_key)} {keys}"] if keys else []
            values += [self._value(field, end)] if may_end else []
            pair = f"{grammar.literal(name + tags.before_value)} ({' | '.join(values)})"
            keys = grammar.rule(f"{pair} | {keys}" if keys and name not in required else pair)
            may_end &= name not in required
        starts = [f"{grammar.literal(tags.before_key)} {keys}"] if keys else []
        return " | ".join(starts + [grammar.literal(end)] * may_end)

    def _value(self, field: Any, follower: str) -> str:
        grammar, after = self._grammar, self._tags.after_value
        texts, others = [], []
        for variant in schemas.variants(field, self._root) or [{}]:
            types = schemas.types(variant)
            if listed := schemas.choices(variant):
                texts += [quoted(bare(value)) for value in listed]
                continue
            texts += [self._string(variant)] if "string" in types else []
            texts += [quoted("null")] if "null" in types else []
            if kinds := sorted(types - {"string", "null"}):
                others.append({**variant, "type": kinds})
        if ANYTHING in texts:
            return self._text(ANYTHING, follower)
        options = [self._text(" | ".join(texts), follower)] if texts else []
        if others:
            value = grammar.json({"anyOf": others}, self._root, one_line=True)
            options.append(f"{value} {grammar.literal(after + follower)}")
        return grammar.rule(" | ".join(options))

    def _string(self, variant: Json) -> str:
        limits = []
        if variant.keys() & {"minLength", "maxLength"}:
            low, high = variant.get("minLength", 0), variant.get("maxLength", "")
            if isinstance(low, int) and low > _MAX_MIN_LENGTH:
                self._grammar.relaxed.add("minLength")
                low = _MAX_MIN_LENGTH
            limits.append(patterns.regex(f"(?s:.{{{low},{high}}})"))
        if isinstance(pattern := variant.get("pattern"), str):
            if patterns.compiles(search := patterns.search(pattern)):
                limits.append(search)
            else:
                self._grammar.relaxed.add("pattern")
        return " & ".join(limits) or ANYTHING

    def _text(self, allowed: str, follower: str) -> str:
        grammar, tags = self._grammar, self._tags
        closer = tags.after_value.strip()
        if grammar.control.search(closer + tags.before_key + self._ends[0]):
            text = grammar.without(allowed, quoted(closer))
            return f"{text} {grammar.literal(tags.after_value + follower)}"
        followers = " | ".join(map(quoted, (tags.before_key.rstrip('"'), *self._ends)))
        text = grammar.without(allowed, rf"{quoted(closer)} /\s*/ ({followers})")
        closing = closer if allowed == ANYTHING else tags.after_value.rstrip()
        return grammar.rule(f"{text} {quoted(closing)} {SPACE}? {quoted(follower)}", "[lazy]")

"""Reads arguments that are written as nested XML elements, and passes them on as JSON.

Only the schema tells a list from an object with the key `item`, or an empty one from a string.
"""

import json
from collections.abc import Callable

from runtime.text import schemas
from runtime.text.messages import Json
from runtime.text.replies.loose_json import MAX_NESTING, quoted
from runtime.text.replies.scanner import Scanner, Sink, Step
from runtime.text.replies.tagged import KEY, typed_json
from runtime.text.styles import CallStyle, Elements

_EMPTY: tuple[object, ...] = ("", [], {}, None)


class ElementReader:
    """Reads the arguments of one call. Nothing is looked for past `stop`, if there is one."""

    def __init__(
        self, scanner: Scanner, style: CallStyle, sees_call: Callable[[], Step[bool]], stop: str
    ) -> None:
        assert isinstance(style.tags, Elements)
        self._scanner = scanner
        self._prefix = style.tags.prefix
        self._ends = style.ends
        self._sees_call = sees_call
        self._stops = (stop,) if stop else ()
        self._root: Json = {}
        self._open: list[str] = []  # the keys of the elements around, from the outermost

    def read(self, schema: Json, sink: Sink) -> Step[bool]:
        self._root = schema
        sink("{")
        whole = yield from self._children(schemas.variants(schema, schema), False, sink)
        whole = whole and (yield from self._call_ends())
        sink("}" if whole else "")
        return whole

    def _call_ends(self) -> Step[bool]:
        scanner = self._scanner
        return (
            (yield from scanner.sees(*self._ends))
            or (yield from scanner.finished())
            or (yield from self._sees_call())
        )

    def _tag(self) -> Step[str]:
        """Reads a tag and returns what is between its brackets; or nothing, with nothing read."""
        scanner, start = self._scanner, self._scanner.mark()
        if (yield from scanner.accept(self._prefix + "<")):
            name = yield from scanner.run(KEY)
            if name and (yield from scanner.exactly(">")):
                return name
        scanner.rewind(start)
        return ""

    def _next_key(self) -> Step[str]:
        name = yield from self._scanner.ahead(self._tag())
        return "" if name.startswith("/") or (yield from self._sees_call()) else name

    def _children(self, variants: list[Json], is_list: bool, sink: Sink) -> Step[bool]:
        keys: set[str] = set()
        count = 0
        while key := (yield from self._next_key()):
            if len(self._open) >= MAX_NESTING - 1 or (key != "item" if is_list else key in keys):
                return False
            yield from self._tag()
            sink(", " * bool(count) + ("" if is_list else f"{quoted(key)}: "))
            if is_list:
                pairs = map(schemas.items, variants)
                fields = [first[count] if count < len(first) else rest for first, rest in pairs]
                inner = schemas.variants({"anyOf": fields}, self._root)
            else:
                inner = schemas.member(variants, key, self._root)
            self._open.append(key)
            if not (yield from self._element(inner or [{}], sink)):
                return False
            keys.add(self._open.pop())
            count += 1
        for key in schemas.required(variants[0]) if len(variants) == 1 and not is_list else ():
            if key not in keys and schemas.allows_null(schemas.member(variants, key, self._root)):
                sink(f"{', ' * bool(keys)}{quoted(key)}: null")  # which the style leaves out
                keys.add(key)
        return True

    def _element(self, variants: list[Json], sink: Sink) -> Step[bool]:
        """Reads a value and its closing tag, which may be missing or have a wrong name."""
        scanner = self._scanner
        types = {name for variant in variants for name in schemas.types(variant)}
        first = (yield from self._next_key()) if types & {"array", "object"} else ""
        if first or types == {"object"}:
            is_list = first == "item" and "array" in types
            kept = [v for v in variants if ("array" if is_list else "object") in schemas.types(v)]
            sink("[" if is_list else "{")
            if not (yield from self._children(kept, is_list, sink)):
                return False
            last = "]" if is_list else "}"
        elif types == {"string"}:
            sink(last := '"')
            if not (yield from self._text(lambda text: sink(quoted(text)[1:-1]))):
                return False
        else:
            pieces: list[str] = []
            if not (yield from self._text(pieces.append)):
                return False
            text = "".join(pieces)
            fitting = (value for value in _EMPTY if any(schemas.admits(v, value) for v in variants))
            empty = next(map(json.dumps, fitting), "")
            is_empty = not (text if "string" in types else text.strip())
            last = empty if is_empty and empty else typed_json(text, variants)
        name = yield from scanner.ahead(self._tag())
        outer = name[1:] in self._open[:-1] or (yield from scanner.sees(*self._ends))
        if name == f"/{self._open[-1]}" or (name.startswith("/") and not outer):
            yield from self._tag()
        elif not name:
            return False
        sink(last)
        return True

    def _text(self, sink: Sink) -> Step[bool]:
        """Reads up to the element's closing tag; if it has none, up to the next tag."""
        scanner, key = self._scanner, self._open[-1]
        unprefixed, length = f"</{key}>", 0
        while marker := (yield from scanner.until((self._prefix + "<", unprefixed), sink)):
            start = scanner.mark()
            if marker == unprefixed:
                scanner.take(len(marker))
            if (yield from scanner.ahead(self._tag())):
                if (length := (yield from scanner.ahead(self._to_closer(key)))) >= 0:
                    length += len(scanner.since(start))
                    scanner.rewind(start)
                    sink(scanner.take(length))
                return length >= 0 or not (scanner.cut_off or (yield from self._sees_call()))
            scanner.rewind(start)
            sink(scanner.take(len(marker)))
        return False

    def _to_closer(self, key: str) -> Step[int]:
        """How far it is to the closing tag that pairs up and has markup after it; else -1."""
        scanner, start = self._scanner, self._scanner.position
        opener, closer = f"{self._prefix}<{key}>", f"{self._prefix}</{key}>"
        depth = 0
        while (marker := (yield from scanner.until((opener, closer, *self._stops)))) in (
            opener,
            closer,
        ):
            length = scanner.position - start
            scanner.take(len(marker))
            if marker == opener or depth:
                depth += 1 if marker == opener else -1
            elif (yield from scanner.ahead(self._tag())) or (yield from scanner.finished()):
                return length
        return -1

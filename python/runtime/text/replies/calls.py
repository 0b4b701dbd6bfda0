"""Reads tool calls in any of the styles, and reports them as they are written."""

import json
import re
import secrets
from collections.abc import Callable

from runtime.text import schemas
from runtime.text.messages import TOOL_NAME, Json
from runtime.text.replies.events import CallArguments, CallStart, Event
from runtime.text.replies.scanner import Scanner, Step
from runtime.text.styles import LLAMA, CallStyle, Tags

_NAME = re.compile(TOOL_NAME)
_ARGUMENT_KEYS = ("arguments", "parameters")


def _string(literal: str) -> str:
    """What a JSON string literal says; nothing if it is not one."""
    try:
        text: str = json.loads(literal, strict=False) if literal.startswith('"') else ""
    except ValueError:
        return ""
    return text.encode(errors="replace").decode()  # an escape may spell a lone surrogate


class CallReader:
    """Until a call's name is known nothing is reported, so that it can still be taken as text."""

    def __init__(
        self,
        scanner: Scanner,
        style: CallStyle,
        tools: dict[str, Json],
        emit: Callable[[Event], None],
    ) -> None:
        self._scanner = scanner
        self._style = style
        self._tools = tools
        self._emit = emit
        self.count = 0

    def read(self, trigger: str) -> Step[bool]:
        """Reads the calls that `trigger` opens. False if there is none; the caller then rewinds."""
        scanner, style, before = self._scanner, self._style, self.count
        scanner.take(len(trigger))
        yield from scanner.accept((style.open + style.before_call).removeprefix(style.triggers[0]))
        following = None
        while (yield from self._object_call() if style.arguments_key else self._named_call()):
            yield from scanner.accept(style.after_call)
            following = scanner.mark()
            if not (yield from scanner.accept(style.separator + style.before_call)):
                break
        if following is not None:
            scanner.rewind(following)
            closed = style.close and (yield from scanner.accept(style.close))
            if scanner.cut_off and not closed:
                scanner.take(len(scanner.text))  # the start of markup that never ended
        return self.count > before

    def read_body(self, name: str) -> Step[None]:
        """Reads the JSON arguments of a call whose name is known."""
        self._start(name)
        yield from self._json_arguments(self._arguments)

    def _start(self, name: str) -> None:
        self._emit(CallStart(self.count, f"call_{secrets.token_hex(12)}", name))
        self.count += 1

    def _arguments(self, text: str) -> None:
        if text:
            self._emit(CallArguments(self.count - 1, text))

    def _named_call(self) -> Step[bool]:
        scanner, style = self._scanner, self._style
        if not (yield from scanner.accept(style.before_name)) and style.tags:
            return False
        yield from scanner.skip_space()
        name = yield from scanner.run(_NAME)
        scanner.cut_off |= not scanner.text
        if style.before_id == ":":  # which a name may hold too
            name = re.sub(r":\d+$", "", name)
        elif style.before_id and (yield from scanner.accept(style.before_id)):
            yield from scanner.run(_NAME)
        if not (yield from scanner.accept(style.before_arguments)) or not name:
            return False
        if tags := style.tags:
            if not (
                (yield from scanner.sees(tags.before_key))
                or (yield from scanner.sees(style.after_call))
            ):
                return False
            self._start(name)
            yield from self._tagged_arguments(tags, self._tools.get(name, {}))
        else:
            self._start(name)
            yield from self._json_arguments(self._arguments)
        return True

    def _object_call(self) -> Step[bool]:
        """The fields come in any order; arguments that precede the name have to wait for it."""
        scanner = self._scanner
        if not (yield from scanner.accept("{")):
            return False
        named, arguments = False, None
        while key := (yield from self._key()):
            pieces: list[str] = []
            if key in _ARGUMENT_KEYS and arguments is None:
                arguments = pieces
                yield from self._json_arguments(self._arguments if named else pieces.append)
            elif not named and self._style is LLAMA and key not in ("name", "type"):
                return False
            elif (yield from scanner.json_value(pieces.append)) and key == "name" and not named:
                name = _string("".join(pieces))
                if not name or (self._style is LLAMA and name not in self._tools):
                    return False
                named = True
                self._start(name)
                self._arguments("".join(arguments or ()))
            if not (yield from scanner.accept(",")):
                break
        if (yield from scanner.accept("}")) and named and arguments is None:
            self._arguments("{}")
        return named

    def _key(self) -> Step[str]:
        pieces: list[str] = []
        if (yield from self._scanner.sees('"')):
            yield from self._scanner.json_value(pieces.append)
            if (yield from self._scanner.accept(":")):
                return _string("".join(pieces))
        return ""

    def _json_arguments(self, sink: Callable[[str], None]) -> Step[None]:
        """Models also write the object inside a string, or write null or nothing for `{}`."""
        scanner = self._scanner
        if (yield from scanner.sees("{")):
            yield from scanner.json_value(sink)
            return
        pieces: list[str] = []
        if (yield from scanner.json_value(pieces.append)) or scanner.text:
            written = "".join(pieces)
            sink("{}" if written in ("", "null", '""') else _string(written) or written)

    def _tagged_arguments(self, tags: Tags, schema: Json) -> Step[None]:
        scanner, known, separator = self._scanner, schemas.properties(schema), ""
        after_key = tags.before_value[: tags.before_value.index(">") + 1]
        self._arguments("{")
        while (yield from scanner.accept(tags.before_key)):
            pieces: list[str] = []
            yield from scanner.until([after_key], pieces.append)
            if not (yield from scanner.accept(tags.before_value)):
                break
            key = "".join(pieces).strip()
            self._arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            if not (yield from self._bare_value(tags, schemas.types(known.get(key), schema))):
                return
        if (yield from scanner.sees(self._style.after_call.split()[0])) or not scanner.cut_off:
            self._arguments("}")

    def _bare_value(self, tags: Tags, allowed: set[str]) -> Step[bool]:
        """A string streams. Any other value is read whole, since its type depends on all of it."""
        scanner = self._scanner
        if tags.before_value.endswith("\n"):
            yield from scanner.exactly("\n")
        ends = (tags.after_value.rstrip(), tags.after_value.strip())
        if allowed == {"string"}:
            self._arguments('"')
            end = yield from scanner.until(
                ends, lambda text: self._arguments(json.dumps(text, ensure_ascii=False)[1:-1])
            )
            self._arguments('"' if end else "")
        else:
            pieces: list[str] = []
            end = yield from scanner.until(ends, pieces.append)
            self._arguments(schemas.typed_json("".join(pieces), allowed) if end else "")
        return bool(scanner.take(len(end)))

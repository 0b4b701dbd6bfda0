"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from runtime.text.grammar.enforceable import enforceable
from runtime.text.grammar.patterns import ANYTHING, quoted
from runtime.text.markers import any_of
from runtime.text.messages import Json
from runtime.text.styles import Thinking

# Whitespace is bounded, or a model that is kept from ending could write it for ever.
SPACE = r"/[ \t\r\n]{1,8}/"
# Unlike any text, its negation is empty at sight; proving that can exhaust the lexer.
_ANY_BYTES = r"~/[^\s\S]/"
_SPACIOUS = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar:
    """Each method returns an expression, and may add the rules that it refers to."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self.control = re.compile(f"({any_of(controls)})")
        self.relaxed: set[str] = set()  # the keywords of JSON schemas that are not enforced
        self._controls = controls
        self._rules: dict[str, str] = {}  # from the part after a rule's name to that name
        self._named: dict[str, tuple[str, str]] = {}  # from a key to a rule's name and body
        self._embedded: list[Json] = []

    def source(self, start: str) -> str:
        lines = [f"start: {start}", *(name + body for body, name in self._rules.items())]
        lines += (f"{name}: {body}" for name, body in self._named.values())
        grammars = [{"lark_grammar": "\n".join(lines)}, *self._embedded]
        return json.dumps({"grammars": grammars}, ensure_ascii=False)

    def embed(self, lark: str) -> str:
        """A whole grammar, with names and options of its own."""
        name = f"embedded_{len(self._embedded)}"
        self._embedded.append({"name": name, "lark_grammar": lark})
        return self.rule(f"@{name}")

    def json(self, schema: Any, root: Any, one_line: bool = False) -> str:
        options = {**(_ON_ONE_LINE if one_line else _SPACIOUS), "lenient": True}
        whole = enforceable(schema, root, self.relaxed) | {"x-guidance": options}
        return self.rule("%json " + json.dumps(whole, ensure_ascii=False))

    def reasoning(self, thinking: Thinking, opened: bool) -> str:
        rest = f"{self.text_then(ANYTHING, thinking.close)} {SPACE}?"
        skipped = f" | {self.literal(thinking.close)}" if thinking.closes_if_skipped else ""
        return rest if opened else f"({self.literal(thinking.open)} {rest}{skipped})?"

    def optional(self, *texts: str) -> str:
        return " ".join(f"({self.literal(text)})?" for text in texts if text)

    def literal(self, text: str) -> str:
        """Control tokens have no bytes in a grammar, so they go by their ids."""
        parts = enumerate(self.control.split(text))
        return " ".join(f"<[{self._controls[p]}]>" if i % 2 else quoted(p) for i, p in parts if p)

    def text_then(self, allowed: str, end: str) -> str:
        """Text that the terminal `allowed` matches, and `end` where it first occurs."""
        plain = self.control.split(end)[0]
        if plain == end:
            text = allowed if allowed == ANYTHING else self.without(allowed, quoted(end))
            return self.rule(f"{text} {quoted(end)}", options="[lazy]")
        text = self.without(allowed, quoted(end))
        if plain:  # the text's lexeme would take it, so it must be part of it
            text = self.terminal(f"{text} {quoted(plain)}")
        return f"{text} {self.literal(end.removeprefix(plain))}"

    def without(self, text: str, part: str) -> str:
        return self.terminal(f"({text}) & ~({ANYTHING} {part} {_ANY_BYTES})")

    def terminal(self, body: str) -> str:
        return self._rules.setdefault(f" : {body}", f"TEXT_{len(self._rules)}")

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """A rule whose body may ask for the rule of the same `key`."""
        if key not in self._named:
            name = f"named_{len(self._named)}"
            self._named[key] = (name, "")
            self._named[key] = (name, body())
        return self._named[key][0]

    def rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {body}", f"rule_{len(self._rules)}")

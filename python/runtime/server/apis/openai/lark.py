"""A custom tool's Lark grammar as a regex, which can bind a string in any style of call."""

import ast
import re

MAX_CHARACTERS = 1 << 16

# A string or a regex that is not closed takes the rest of its line, so nothing is scanned twice.
_TOKEN = re.compile(
    r'"(?:\\.|[^"\\\n])*(?:"i?)?|//.*|#.*|/(?:\\.|[^/\\\n])+(?:/[ims]*)?'
    r"|\{[\d, ]*\}|->|\.\.|[%\w-]+|\S"
)
_HEAD = re.compile(r"\s*[?!]?([\w-]+)(?:\.-?\d+)?\s*:")
_COMMON = """
DIGIT: /[0-9]/
HEXDIGIT: /[0-9a-fA-F]/
INT: DIGIT+
SIGNED_INT: /[+-]?/ INT
DECIMAL: INT "." INT? | "." INT
FLOAT: (INT | DECIMAL) /[eE]/ SIGNED_INT | DECIMAL
SIGNED_FLOAT: /[+-]?/ FLOAT
NUMBER: FLOAT | INT
SIGNED_NUMBER: /[+-]?/ NUMBER
ESCAPED_STRING: /"(\\\\.|[^"\\\\])*"/
LCASE_LETTER: /[a-z]/
UCASE_LETTER: /[A-Z]/
LETTER: /[a-zA-Z]/
WORD: LETTER+
CNAME: /[a-zA-Z_][a-zA-Z0-9_]*/
WS_INLINE: /[ \\t]+/
WS: /[ \\t\\f\\r\\n]+/
CR: "\\r"
LF: "\\n"
NEWLINE: (CR? LF)+
"""
_BRACKETS = {"(": (")", ""), "[": ("]", "?")}


def to_regex(grammar: str) -> str:
    """Raises ValueError for one that is recursive, too large or not plain Lark."""
    if len(grammar) > MAX_CHARACTERS:
        raise ValueError("it is too large")
    rules, ignored = _statements(_COMMON + grammar)
    try:
        spaces = [_Rules(rules, "").choice(tokens[::-1], terminal=True) for tokens in ignored]
        gap = f"(?:{'|'.join(spaces)})*" if spaces else ""
        return gap + _Rules(rules, gap).named("start")
    except (IndexError, RecursionError, SyntaxError):
        raise ValueError("it is not valid Lark") from None


def _statements(grammar: str) -> tuple[dict[str, list[str]], list[list[str]]]:
    """The tokens of each rule, and of each `%ignore`."""
    rules: dict[str, list[str]] = {}
    ignored: list[list[str]] = []
    current: list[str] = []
    for line in grammar.splitlines():
        if head := _HEAD.match(line):
            current = rules[head[1]] = []
        tokens = [t for t in _TOKEN.findall(line, head.end() if head else 0) if not _is_comment(t)]
        if tokens[:1] == ["%ignore"]:
            ignored.append(current := tokens[1:])
        elif tokens[:1] != ["%import"]:
            current += tokens
    return rules, ignored


def _is_comment(token: str) -> bool:
    return token.startswith(("//", "#"))


def _escaped(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else rf"\x{ord(c):02x}" for c in text)


class _Rules:
    """Tokens are taken from the end of their list. `gap` may follow each terminal."""

    def __init__(self, rules: dict[str, list[str]], gap: str) -> None:
        self._rules = rules
        self._gap = gap
        self._found: dict[str, str | None] = {}  # None while it is being read

    def named(self, name: str) -> str:
        if name not in self._rules:
            raise ValueError(f"it does not define {name:.40}")
        if name not in self._found:
            self._found[name], tokens = None, self._rules[name][::-1]
            self._found[name] = self.choice(tokens, name.isupper())
            if tokens:
                raise SyntaxError
        if (regex := self._found[name]) is None:
            raise ValueError("it is recursive")
        return regex

    def choice(self, tokens: list[str], terminal: bool) -> str:
        regex = ""
        while tokens and tokens[-1] not in (")", "]"):
            if (token := tokens.pop()) == "->":
                tokens.pop()  # an alias only names a branch
            elif token == "|":
                regex += token
            else:
                regex += f"(?:{self._atom(token, tokens, terminal)}){_repeats(tokens)}"
            if len(regex) > MAX_CHARACTERS:
                raise ValueError("it is too large")
        return regex

    def _atom(self, token: str, tokens: list[str], terminal: bool) -> str:
        if token in _BRACKETS:
            closer, repeats = _BRACKETS[token]
            inner = self.choice(tokens, terminal)
            if tokens.pop() != closer:
                raise SyntaxError
            return f"(?:{inner}){repeats}"
        if token[0] == "/":
            body, _, flags = token[1:].rpartition("/")
            if not body:
                raise SyntaxError
        elif token[0] == '"':
            body, flags = _escaped(ast.literal_eval(token.rstrip("i"))), token.rpartition('"')[2]
            if tokens[-1:] == [".."]:
                tokens.pop()
                body = f"[{body}-{_escaped(str(ast.literal_eval(tokens.pop())))}]"
        elif token.isupper():
            body, flags = self.named(token), ""
        else:
            return self.named(token)
        return f"(?{flags}:{body})" + ("" if terminal else self._gap)


def _repeats(tokens: list[str]) -> str:
    if tokens and tokens[-1][0] in "?*+{":
        return tokens.pop().replace(" ", "").replace("{,", "{0,")
    if tokens[-1:] != ["~"]:
        return ""
    tokens.pop()
    low = high = int(tokens.pop())
    if tokens[-1:] == [".."]:
        tokens.pop()
        high = int(tokens.pop())
    return f"{{{low},{high}}}"

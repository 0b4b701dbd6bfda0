"""Regular expressions and literals in llguidance's dialect of Lark."""

import json
import re
from functools import lru_cache

ANYTHING = "/(?s:.*)/"

_ESCAPED = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r", "\\\r": r"\r"}
_DIGITS = {r"\d": "[0-9]", r"\D": "[^0-9]"}  # or every script's digits would count
_WORDS = {r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_ATOM = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]|\(\?:|.")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """For the texts that match as a whole."""
    if re.search(r"(?<!\\)(?:\\\\)*\\\Z", pattern):
        raise ValueError("the regex ends in a backslash")
    return f"/{_replace(pattern, _ESCAPED | _DIGITS)}/" if pattern else '""'


def search(pattern: str) -> str:
    """For the texts that a JSON Schema `pattern` allows: it matches anywhere unless anchored."""
    return regex(_unanchored(_ATOM.findall(_replace(pattern, _WORDS))))


@lru_cache(maxsize=1024)
def compiles(expression: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: {expression}")


def _replace(pattern: str, table: dict[str, str]) -> str:
    return re.sub(r"(?s)\\.|.", lambda match: table.get(match[0], match[0]), pattern)


def _unanchored(atoms: list[str]) -> str:
    branches: list[list[str]] = [[]]
    depth, group_ends = 0, []
    for index, atom in enumerate(atoms):
        depth += (atom in ("(", "(?:")) - (atom == ")")
        if not depth:
            group_ends.append(index)
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    if len(branches) > 1:
        return "|".join(map(_unanchored, branches))
    if group_ends == [len(atoms) - 1] and atoms[-1] == ")" and atoms[1:2] != ["?"]:
        return _unanchored(atoms[1:-1])
    starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
    middle = "".join(atoms[starts : len(atoms) - ends])
    return f"{'(?s:.*)' * (not starts)}(?:{middle}){'(?s:.*)' * (not ends)}"

"""A user's grammar, in GBNF or in Lark, as Lark."""

import re

_PART = re.compile(r'(?s)"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#[^\r\n]*|\{[^}]*\}|[\w-]+|\.')
_CHARACTER = re.compile(r"(?s)\\(?:x..|u.{4}|U.{8}|.)|.")
_ESCAPE = re.compile(
    r"(?s)\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))|[&~\t\n]"
)


def to_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    grammar = grammar.removeprefix("\ufeff")
    if not re.match(r"(?:\s|#[^\n]*)*+[\w-]+\s*::=", grammar):
        return grammar
    names = {"root": "r0-root"}

    def prepare(match: re.Match[str]) -> str:
        """The converter folds the case of names, and its `.` is no line end."""
        part = match[0]
        if part[0] == '"' and (characters := _CHARACTER.findall(part[1:-1])):
            return "(" + " ".join(f'"{_ESCAPE.sub(_character, c)}"' for c in characters) + ")"
        if part[0] in '"[':
            return _ESCAPE.sub(_character, part)
        if part[0] in "#{.":
            return {"#": "", "{": part, ".": r"([^\n] | [\n])"}[part[0]]
        return names.setdefault(part, f"r{len(names)}-{part}")

    # llguidance's lexer never gives back what it has matched, so a grammar is exact only as one
    # lexeme, which the new root allows unless it is recursive, or with a lexeme for each character.
    source = f"root ::= {names['root']}\n{_PART.sub(prepare, grammar)}\n"
    try:
        lark = gbnf_to_lark(source)
    except Exception as error:  # the converter raises this very class
        cause = re.sub(r"\br\d+-", "", str(error))
        cause = re.sub(r"(?<= at line )\d+", lambda line: str(int(line[0]) - 1), cause, count=1)
        raise ValueError(f"the GBNF grammar is not valid: {cause}") from None
    if "start: R0_ROOT" in lark:
        return lark
    return re.sub(r"\bR\d+_\w+", lambda name: name[0].lower(), lark)  # terminals become rules


def _character(match: re.Match[str]) -> str:
    """In a form that survives the converter, which drops the leading zeros of a code point."""
    digits = match[1] or match[2] or match[3]
    if match[4] and match[4] not in "[]-":
        return match[0]
    code = int(digits, 16) if digits else ord(match[0][-1])
    return rf"\x{code:02x}" if code < 0x80 else chr(code)

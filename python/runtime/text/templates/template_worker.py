"""Renders chat templates in a worker process, and so imports nothing of ours.

Jinja's sandbox keeps a template from reaching Python, but not from looping or allocating without
bound. In a worker the kernel does that.
"""

import json
from datetime import datetime
from functools import lru_cache
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks the text to train on. Only its body matters to us."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Without `cls` and `default`, which would be called outside the sandbox's checks."""
    value = list(value) if isinstance(value, GeneratorType) else value  # from `map` or `select`
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that templates are written for: those of transformers."""
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any] | None, max_characters: int) -> str:
    template = _compile(source)
    pieces, size = [], 0
    for piece in () if variables is None else template.generate(variables):
        size += len(piece)
        if size > max_characters:
            _refuse(f"its output is past the limit of {max_characters} characters")
        pieces.append(piece)
    return "".join(pieces)


def answer(
    source: str, variables: dict[str, Any] | None, max_characters: int, max_bytes: int
) -> dict[str, str]:
    try:
        return {"text": _render(source, variables, max_characters)}
    except MemoryError:
        return {"error": f"it needs more than the limit of {max_bytes >> 20} MiB"}
    except jinja2.TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except Exception as error:  # a template can raise anything
        return {"error": str(error)[:500]}

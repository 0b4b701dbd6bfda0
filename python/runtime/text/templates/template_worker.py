"""The process that renders chat templates. It runs as a script and imports nothing of ours.

Jinja's sandbox keeps a template from reaching Python, but not from looping or allocating without
bound. Here the kernel does that. Requests and replies are one line of JSON each.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from pathlib import Path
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


def _limit_memory(extra: int) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or soft > in_use + extra:
        resource.setrlimit(resource.RLIMIT_AS, (in_use + extra, hard))


def _serve(max_bytes: int) -> None:
    _limit_memory(max_bytes)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for line in sys.stdin.buffer:
        source, variables, seconds, max_characters = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends this process
        try:
            reply = {"text": _render(source, variables, max_characters)}
        except MemoryError:
            reply = {"error": f"it needs more than the limit of {max_bytes >> 20} MiB"}
        except jinja2.TemplateSyntaxError as error:
            reply = {"error": f"line {error.lineno}: {error.message}"}
        except Exception as error:  # a template can raise anything
            reply = {"error": str(error)[:500]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))

"""Renders untrusted chat templates in child processes, within fixed limits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime.workers import MAX_BYTES, WorkerDied, WorkerPool

MAX_CPU_SECONDS = 5.0
MAX_CHARACTERS = 1 << 24
MAX_SOURCE_CHARACTERS = 1 << 20

_FAILED = "the chat template failed:"

_pool = WorkerPool(Path(__file__).with_name("template_worker.py"))


class TemplateRefusal(ValueError):
    """The template ended in an error, and did so in time."""


def render(source: str, variables: Mapping[str, Any] | None) -> str:
    """`variables` must be JSON data; with None the template is only compiled."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise ValueError(f"{_FAILED} it is past the limit of {MAX_SOURCE_CHARACTERS} characters")
    try:
        reply: dict[str, str] = _pool.ask(
            MAX_CPU_SECONDS, source, variables, MAX_CHARACTERS, MAX_BYTES
        )
    except WorkerDied as death:
        raise ValueError(f"{_FAILED} {death.reason(MAX_CPU_SECONDS)}") from None
    if "error" in reply:
        raise TemplateRefusal(f"{_FAILED} {' '.join(reply['error'].split())}")
    return reply["text"]

"""The page's files, and the route that turns a reply's Markdown into HTML for it."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field
from starlette.responses import Response

from runtime.server.bodies import Fields
from runtime.server.service import Service
from runtime.text.messages import Json
from runtime.workers import WorkerDied, WorkerPool

MAX_CHARACTERS = 1 << 20
MAX_CPU_SECONDS = 5.0

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Tables and formulas align by style attributes, whose properties the sanitizer picks.
    "content-security-policy": "default-src 'self'; style-src-attr 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

# In the server's own process, rendering would hold the GIL that the engine needs.
_pool = WorkerPool(Path(__file__).with_name("markdown_worker.py"))


def page_files() -> Iterator[tuple[str, Path]]:
    """By their paths in a URL."""
    for file in sorted(Path(__file__).with_name("static").iterdir()):
        if file.suffix in _MEDIA_TYPES:
            yield "/" + file.name.removesuffix("index.html"), file


async def send_file(content: bytes, suffix: str, _: object) -> Response:
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[suffix])


class MarkdownBody(Fields):
    text: str = Field(max_length=MAX_CHARACTERS)

    def answer(self, service: Service) -> Json:
        try:
            return {"html": _pool.ask(MAX_CPU_SECONDS, self.text)}
        except WorkerDied as death:
            raise ValueError(f"the Markdown failed: {death.reason(MAX_CPU_SECONDS)}") from None

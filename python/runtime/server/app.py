"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from runtime.engine import ContextError
from runtime.server.api import GenerationBody
from runtime.server.apis.anthropic.messages import CountBody, MessagesBody
from runtime.server.apis.embeddings import EmbeddingsBody, NativeEmbeddingsBody
from runtime.server.apis.llama_cpp.completion import InfillBody, NativeBody
from runtime.server.apis.llama_cpp.props import props, slots
from runtime.server.apis.models import describe_model, list_models
from runtime.server.apis.openai.chat import ChatBody
from runtime.server.apis.openai.completions import CompletionBody
from runtime.server.apis.openai.responses import ResponsesBody
from runtime.server.apis.tokens import (
    ChatCountBody,
    DetokenizeBody,
    ResponsesCountBody,
    TemplateBody,
    TokenizeBody,
    tokenizer_info,
)
from runtime.server.bodies import parse_body, read_body
from runtime.server.delivery import CLIENT_LEFT, Delivery
from runtime.server.errors import ApiError
from runtime.server.guard import Access, Guard
from runtime.server.json_text import to_json
from runtime.server.metrics import Metrics
from runtime.server.page.routes import MarkdownBody, page_files, send_file
from runtime.server.service import Service

Handler = Callable[[Request], Awaitable[Response]]

_GENERATIONS: dict[str, type[GenerationBody]] = {
    **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), ChatBody),
    **dict.fromkeys(("/v1/responses", "/responses"), ResponsesBody),
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/embeddings": EmbeddingsBody,
    **dict.fromkeys(("/completion", "/completions"), NativeBody),
    **dict.fromkeys(("/embedding", "/embeddings"), NativeEmbeddingsBody),
    "/infill": InfillBody,
}
Query = (
    CountBody
    | ChatCountBody
    | ResponsesCountBody
    | TemplateBody
    | TokenizeBody
    | DetokenizeBody
    | MarkdownBody
)
_QUERIES: dict[str, type[Query]] = {
    **{f"{root}/chat/completions/input_tokens": ChatCountBody for root in ("/v1", "")},
    **{f"{root}/responses/input_tokens": ResponsesCountBody for root in ("/v1", "")},
    "/apply-template": TemplateBody,
    "/v1/messages/count_tokens": CountBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/page/markdown": MarkdownBody,
}
# Large bodies are prepared by threads of their own, so that they never fill those of the rest.
_LARGE_BODY_BYTES = 1 << 18
_THREADS_FOR_SMALL, _THREADS_FOR_LARGE = 4, 2


def create_app(service: Service, access: Access) -> Starlette:
    app = Starlette(exception_handlers={HTTPException: _no_route})
    routes = _Routes(service)

    def add(method: str, path: str, handler: Handler) -> None:
        async def endpoint(request: Request) -> Response:
            try:
                return await handler(request)
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            except Exception as error:
                failure = ApiError.of(error)
                if path in _GENERATIONS:
                    routes.metrics.record(path, failure.status)
                return failure.response(request)

        app.add_route(path, endpoint, [method])

    for path, generation in _GENERATIONS.items():
        add("POST", path, partial(routes.generate, path, generation))
    for path, query in _QUERIES.items():
        add("POST", path, partial(routes.answer, query))
    files = dict(page_files()) if service.options.page else {}
    for path, file in files.items():
        add("GET", path, partial(send_file, file.read_bytes(), file.suffix))
    for root in ("/v1", ""):
        add("GET", f"{root}/health", routes.health)
        add("GET", f"{root}/models", routes.models)
    add("GET", "/v1/models/{name:path}", routes.model)
    add("GET", "/metrics", routes.scrape)
    add("GET", "/props", routes.props)
    add("GET", "/slots", routes.slots)
    add("GET", "/tokenizer_info", routes.tokenizer_info)

    app.add_middleware(Guard, access=access, open_paths={"/health", "/v1/health", *files})
    if access.origins:  # outside the guard, since a preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


class _Lane:
    def __init__(self, width: int) -> None:
        self.threads = ThreadPoolExecutor(width, "prepare")
        self.free = asyncio.Semaphore(width)


class _Routes:
    def __init__(self, service: Service) -> None:
        self.metrics = Metrics(service)
        self._service = service
        self._started = int(time.time())
        self._small, self._large = _Lane(_THREADS_FOR_SMALL), _Lane(_THREADS_FOR_LARGE)

    async def generate(self, route: str, kind: type[GenerationBody], request: Request) -> Response:
        def start(data: bytearray) -> Response:
            body, journal = parse_body(data, kind), request.state.journal
            try:
                exchange = self._service.start(body, request.state.key)
            except ContextError as error:
                failure = ApiError.of(error)
                events = body.overflow(failure, self._service.exchange(body))
                journal.refused(failure.status, failure.message)
                self.metrics.record(route, failure.status)
                return Response(events, media_type="text/event-stream")
            journal.arrived(exchange.usage.prompt, len(exchange.choices))
            report = partial(self.metrics.record, route, replies=exchange.replies)
            return Delivery(body.writer(exchange), body.stream, journal, report)

        return await self._prepare(request, start)

    async def answer(self, kind: type[Query], request: Request) -> Response:
        def answer(data: bytearray) -> Response:
            body = parse_body(data, kind)
            if isinstance(body, GenerationBody):
                self._service.admit(body, request.state.key)
            return _json(body.answer(self._service))

        return await self._prepare(request, answer)

    async def props(self, _: Request) -> Response:
        return _json(
            await asyncio.to_thread(props, self._service.names[0], self._service.responder)
        )

    async def slots(self, request: Request) -> Response:
        if not self._service.options.slots:
            raise ApiError(501, "this server was started with --no-slots")
        listed = slots(self._service.responder)
        if request.query_params.get("fail_on_no_slot") and listed[-1]["is_processing"]:
            raise ApiError(503, "no slot is free")
        return _json(listed)

    async def tokenizer_info(self, _: Request) -> Response:
        return _json(tokenizer_info(self._service.responder))

    async def health(self, _: Request) -> Response:
        ready = self._service.ready
        progress = {"loading": loading} if (loading := self._service.loading) else {}
        return _json({"status": "ok" if ready else "loading", **progress}, 200 if ready else 503)

    async def scrape(self, _: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, _: Request) -> Response:
        return _json(list_models(self._service.names, self._service.responder, self._started))

    async def model(self, request: Request) -> Response:
        name = self._service.name_for(request.path_params["name"])
        return _json(describe_model(name, self._service.responder, self._started))

    async def _prepare(self, request: Request, work: Callable[[bytearray], Response]) -> Response:
        """Parsing, rendering and tokenizing are slow: off the loop, and not for one who left."""
        data = await read_body(request)
        lane = self._large if len(data) > _LARGE_BODY_BYTES else self._small
        async with lane.free:
            if await request.is_disconnected():
                raise ClientDisconnect
            return await asyncio.get_running_loop().run_in_executor(lane.threads, work, data)


def _json(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']:.200}"
    response = ApiError(error.status_code, message).response(request)
    response.headers.update(error.headers or {})
    return response

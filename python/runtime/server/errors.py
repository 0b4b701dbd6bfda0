"""Failures, with their HTTP status and each API's shape for them."""

import logging
from typing import Self

from starlette.requests import Request
from starlette.responses import JSONResponse

from runtime.engine import ContextError, QueueFullError
from runtime.errors import ModelError
from runtime.text.messages import Json

_log = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    501: "not_supported_error",
    503: "overloaded_error",
}
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_CONTEXT_CODE = "context_length_exceeded"


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message.encode(errors="backslashreplace").decode()
        self.code = code
        self.sizes: tuple[int, int] | None = None  # as in a `ContextError`
        self.type = _TYPES.get(status, "invalid_request_error")

    @classmethod
    def of(cls, error: Exception) -> Self:
        """Logs whatever is the server's fault."""
        if isinstance(error, cls):
            return error
        if isinstance(error, QueueFullError):
            return cls(429, str(error))
        if isinstance(error, ContextError):
            failure = cls(400, str(error), _CONTEXT_CODE)
            failure.sizes = error.sizes
            return failure
        if isinstance(error, ValueError):
            return cls(400, str(error))
        known = isinstance(error, ModelError)
        _log.error("a request failed: %s", error, exc_info=None if known else error)
        return cls(500, str(error) if known else "the request failed; see the server's log")

    def for_openai(self) -> Json:
        details = {"message": self.message, "type": self.type, "param": None, "code": self.code}
        return {"error": details}

    def for_anthropic(self) -> Json:
        # This API has no codes; its clients shorten their history when they read these words.
        lead = "prompt is too long: " if self.code == _CONTEXT_CODE else ""
        return {"type": "error", "error": {"type": self.type, "message": lead + self.message}}

    def response(self, request: Request) -> JSONResponse:
        """Logs the refusal too."""
        request.state.journal.refused(self.status, self.message)
        path: str = request.scope["path"]
        anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
        body = self.for_anthropic() if anthropic else self.for_openai()
        if self.code == _CONTEXT_CODE and not anthropic and not path.startswith("/v1/"):
            sizes = dict(zip(("n_prompt_tokens", "n_ctx"), self.sizes or (), strict=False))
            body["error"] |= {"type": "exceed_context_size_error", **sizes}  # llama-server's
        return JSONResponse(body, self.status, _HEADERS.get(self.status))

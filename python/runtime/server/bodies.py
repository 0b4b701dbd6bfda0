"""Reads a request's body, within limits, into a checked model."""

import asyncio
import json
import math
import re
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request

from runtime.engine import ContextError
from runtime.server.errors import ApiError
from runtime.text.tokenizers.tokenizer import require_unicode

MAX_BODY_BYTES = 32 << 20
MAX_MESSAGES = 100_000  # pydantic holds the GIL while it checks them
MAX_SILENT_SECONDS = 60.0  # or half a body would hold its memory, and a shutdown, for ever

# In an error's location, pydantic names the member of a union that it tried.
_UNION_MEMBER = re.compile(r"(constrained-)?str|int|_?[A-Z]\w*|.*\[.*")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Fields(BaseModel):
    """Unknown fields are no error, since clients send those of many servers."""

    model_config = ConfigDict(strict=True)


Body = TypeVar("Body", bound=Fields)

_Item = TypeVar("_Item")
# A list that is checked up to its first fault: a report on each of millions would take gigabytes.
Items = Annotated[list[_Item], Field(fail_fast=True)]


async def read_body(request: Request) -> bytearray:
    too_large = ApiError(413, f"the body is past the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    if (packing := request.headers.get("content-encoding", "identity")).lower() != "identity":
        raise ApiError(415, f"the body is compressed with {packing:.40}; send it uncompressed")
    data = bytearray()
    try:
        async with asyncio.timeout(MAX_SILENT_SECONDS) as silence:
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
                silence.reschedule(asyncio.get_running_loop().time() + MAX_SILENT_SECONDS)
    except TimeoutError:
        raise ApiError(408, f"the body stopped for {MAX_SILENT_SECONDS:g} seconds") from None
    return data


def parse_body(data: bytearray, kind: type[Body]) -> Body:
    """Raises ValueError. A field that is null counts as absent."""
    try:
        value = json.loads(data, parse_float=_finite, parse_constant=_finite)
        text = json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise ValueError("the body is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("the body must be a JSON object")
    if isinstance(turns := _history(value), list) and len(turns) > MAX_MESSAGES:
        raise ContextError(f"the prompt has {len(turns)} messages; the limit is {MAX_MESSAGES}")
    try:
        text.encode()
    except UnicodeEncodeError:
        require_unicode(json.dumps(_just_written(value), ensure_ascii=False))
        value = json.loads(_SURROGATE.sub("\ufffd", text))
    try:
        return kind.model_validate({k: _whole(v) for k, v in value.items() if v is not None})
    except ValidationError as error:
        raise ValueError(_describe(error)) from None


def _history(body: dict[str, object]) -> object:
    return body.get("messages", body.get("input"))


def _just_written(body: dict[str, object]) -> object:
    """The part in which a lone surrogate is refused. Agents in JavaScript leave one wherever they
    shorten a text, and then send it with every request, so elsewhere it becomes U+FFFD."""
    match _history(body):
        case [*_, {"role": "user", "content": [{"type": "tool_result"}, *_]}]:
            return None
        case [*_, {"role": "user"} as newest]:
            return newest
        case list():
            return None
    return body


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def _whole(value: object) -> object:
    """Some languages write every number with a point, as in `"max_tokens": 64.0`."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


def _describe(error: ValidationError) -> str:
    """The deepest fault, which in a union is that of the member that came closest."""
    faults = error.errors(include_input=False)
    fault = max(faults, key=lambda one: (len(one["loc"]), not one["type"].endswith("_type")))
    place = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part:.40}"
        for part in fault["loc"]
        if not _UNION_MEMBER.fullmatch(str(part))
    )
    problem = re.sub(r" or instance of \w+", "", fault["msg"])
    return f"{place.lstrip('.')}: {problem[0].lower()}{problem[1:]:.200}"

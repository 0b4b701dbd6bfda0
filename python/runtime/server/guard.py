"""Who may call: the API key, and which web pages."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    key: str | None = None
    origins: tuple[str, ...] = ()  # of other sites whose pages may call; "*" is any
    loopback: bool = True  # whether the server listens on this machine alone


class Guard:
    """Refuses a request before its body is read."""

    def __init__(self, app: ASGIApp, access: Access, open_paths: Collection[str]) -> None:
        self._app = app
        self._access = access
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        refusal = None if scope["path"] in self._open_paths else self._refusal(request.headers)
        await (refusal.response(request) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if "origin" in headers and not self._admits_page(headers):
            return ApiError(403, f"pages from {headers['origin']} are not in --cors-origins")
        if self._access.key and not _has_key(headers, self._access.key):
            return ApiError(401, "the API key is missing or wrong", "invalid_api_key")
        return None

    def _admits_page(self, headers: Headers) -> bool:
        """Withholding CORS headers is not enough: a browser sends a plain POST without asking."""
        access, origin = self._access, headers["origin"]
        if origin in access.origins or "*" in access.origins:
            return True
        site = origin.partition("://")[2]
        if site != headers.get("host") and headers.get("sec-fetch-site") != "same-origin":
            return False
        # Any site can point its own name at 127.0.0.1, and so pass for our page.
        return bool(access.key) or not access.loopback or _is_local(site)


def _is_local(site: str) -> bool:
    name = re.sub(r":\d+$", "", site).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(_digest(offer), _digest(key)) for offer in offers)


def _digest(text: str) -> bytes:
    """Digests are compared, so that not even the key's length shows in the time taken."""
    return hashlib.sha256(text.encode()).digest()

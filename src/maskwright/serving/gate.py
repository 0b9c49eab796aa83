"""What a request must pass before its body is read: the token, or else its host and origin; its size; and room in the queue."""

import asyncio
import hmac
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_UPLOAD_BYTES = 256 << 20
MOST_WAITING = 32
_PATIENCE = 30
"""Seconds for the next piece of an upload, so that a client that stalls gives up its place."""
_OPEN_PATHS = ("/health", "/docs", "/openapi.json")
_TOO_LARGE = f"An upload may have {MOST_UPLOAD_BYTES >> 20} MiB. Cut the image, or use `maskwright predict`."


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Gate:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token
        self._waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        if refusal:
            return await refusal(scope, receive, send)
        is_work = scope.get("method") == "POST"
        self._waiting += is_work
        try:
            return await self._app(scope, _limited(receive), send)
        finally:
            self._waiting -= is_work

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if self._token is None and not _names_loopback(headers.get("host", "")):
            return _error(
                HTTPStatus.FORBIDDEN, "This server answers only on loopback. For other hosts, give it a token."
            )
        origin = headers.get("origin")
        if self._token is None and origin is not None and origin.partition("://")[2] != headers.get("host"):
            return _error(HTTPStatus.FORBIDDEN, "This request comes from another site's page. For those, set a token.")
        if self._token and scope["path"] not in _OPEN_PATHS:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), self._token.encode()):
                message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
                return _error(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > MOST_UPLOAD_BYTES:
            return _error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, _TOO_LARGE)
        if scope["method"] == "POST" and self._waiting >= MOST_WAITING:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "The queue is full. Try again soon.", {"Retry-After": "1"})
        return None


def _names_loopback(host: str) -> bool:
    """A web page can make its own name lead to loopback, but the header then has that name."""
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _error(status: HTTPStatus, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, headers)


def _limited(receive: Receive) -> Receive:
    """A body that comes in chunks states no size."""
    received, is_complete = 0, False

    async def limited() -> Message:
        nonlocal received, is_complete
        if is_complete:
            return await receive()
        try:
            message = await asyncio.wait_for(receive(), _PATIENCE)
        except TimeoutError:
            raise HTTPException(
                HTTPStatus.REQUEST_TIMEOUT, f"Nothing came for {_PATIENCE} seconds. Send it again."
            ) from None
        received += len(message.get("body", b""))
        is_complete = not message.get("more_body")
        if received > MOST_UPLOAD_BYTES:
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, _TOO_LARGE)
        return message

    return limited

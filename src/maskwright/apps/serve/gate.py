"""The checks of token, host, origin, size and queue before `serve`'s routes."""

import hmac
from functools import partial
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import FastAPI
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from maskwright.apps.web import Refused, add_guards, error_response

MAX_UPLOAD_BYTES = 256 << 20
MAX_WAITING = 32
_OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")


def add_gate(app: FastAPI, token: str | None) -> None:
    too_large = f"An upload may have {MAX_UPLOAD_BYTES >> 20} MiB. Cut the image, or use `maskwright predict`."
    app.add_middleware(_QueueLimit)
    add_guards(app, partial(_check_token, token) if token else _check_is_local, MAX_UPLOAD_BYTES, too_large)


def _check_token(token: str, request: HTTPConnection) -> None:
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    has_token = scheme.lower() == "bearer" and hmac.compare_digest(sent.encode(), token.encode())
    if not has_token and request.scope["path"] not in _OPEN_PATHS:
        message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
        raise Refused(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": "Bearer"})


def _check_is_local(request: HTTPConnection) -> None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not _names_loopback(host):
        raise Refused(HTTPStatus.FORBIDDEN, "This server answers only on loopback. For other hosts, give it a token.")
    if origin is not None and origin.partition("://")[2] != host:
        raise Refused(HTTPStatus.FORBIDDEN, "This request comes from another site's page. For those, set a token.")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _names_loopback(host: str) -> bool:
    """Whether a Host header is loopback. By DNS rebinding, a web page can reach this server under its own name."""
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


class _QueueLimit:
    """Middleware that answers 503 to a POST while too many are in progress. Other routes, such as /health, still answer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_work = scope.get("method") == "POST"
        if is_work and self._waiting >= MAX_WAITING:
            message = "The queue is full. Try again soon."
            refusal = error_response(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})
            return await refusal(scope, receive, send)
        self._waiting += is_work
        try:
            await self._app(scope, receive, send)
        finally:
            self._waiting -= is_work

"""What the servers of `paint` and `serve` share: the socket, uvicorn, and the guards before a request's body is read."""

import asyncio
import json
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.authentication import AuthenticationBackend, AuthenticationError
from starlette.exceptions import HTTPException
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maskwright.errors import MaskwrightError

_STALL_SECONDS = 30


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Unlike uvicorn's own, it has no SO_REUSEADDR on Windows, where that lets programs share a port."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise MaskwrightError(f"Cannot listen on {host} at port {port} ({error}). Choose another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def http_server(app: FastAPI, max_connections: int, **options: Any) -> uvicorn.Server:
    """A quiet uvicorn. After Ctrl+C or SIGTERM it finishes the requests that it has, and raises the signal again."""
    return uvicorn.Server(
        uvicorn.Config(app, log_level="warning", lifespan="off", limit_concurrency=max_connections, **options)
    )


def error_response(status: HTTPStatus, detail: str, headers: dict[str, str] | None = None) -> Response:
    """An error in FastAPI's own form. Unlike JSONResponse, this escapes a file name that is not Unicode."""
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")


class Refused(AuthenticationError):
    """A request that is answered with an error before its body is read."""

    def __init__(self, status: HTTPStatus, detail: str, headers: dict[str, str] | None = None) -> None:
        self.response = error_response(status, detail, headers)


def add_guards(app: FastAPI, check: Callable[[HTTPConnection], None], max_body_bytes: int, too_large: str) -> None:
    """Admit only requests that pass `check`, which raises Refused, and whose body is in the limit and keeps coming."""
    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE

    class Backend(AuthenticationBackend):
        async def authenticate(self, connection: HTTPConnection) -> None:
            check(connection)
            # Starlette's limit would answer a stated size in plain text, without the remedy.
            if int(connection.headers.get("content-length", 0)) > max_body_bytes:
                raise Refused(status, too_large)

    def on_refusal(_: HTTPConnection, refusal: Refused) -> Response:
        return refusal.response

    # The last one added is the first to see a request.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    app.add_middleware(_BodyTimeout)
    app.add_middleware(AuthenticationMiddleware, backend=Backend(), on_error=on_refusal)  # type: ignore[arg-type]
    app.add_exception_handler(status, lambda *_: error_response(status, too_large))


class _BodyTimeout:
    """Middleware that answers 408 when a body stalls, so that its client gives up its place. uvicorn would wait for ever."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_complete = False

        async def receive_in_time() -> Message:
            nonlocal is_complete
            try:
                async with asyncio.timeout(None if is_complete else _STALL_SECONDS):
                    message = await receive()
            except TimeoutError:
                detail = f"Nothing came for {_STALL_SECONDS} seconds. Send it again."
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail) from None
            is_complete = not message.get("more_body")
            return message

        await self._app(scope, receive_in_time, send)

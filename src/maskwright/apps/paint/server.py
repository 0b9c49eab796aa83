"""The painting page's server on loopback. Other sites that the browser has open, and the machine's other users, are refused."""

import hmac
import mimetypes
import secrets
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, HTTPConnection

from maskwright.apps.web import Refused, add_guards, error_response, http_server, listen
from maskwright.errors import MaskwrightError
from maskwright.schema.record import explain

LOOPBACK = "127.0.0.1"
_MAX_BODY_BYTES = 1 << 20
_MAX_CONNECTIONS = 64
_MAX_REQUESTS_A_SECOND = 1000
_IDLE_SECONDS = 60
_SHUTDOWN_SECONDS = 10
"""How long requests may go on after Ctrl+C. A download that nobody reads would never end."""
_OPEN_THE_ADDRESS = "Open the address that `maskwright paint` has printed, with its token."
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Server:
    """The page's files and the `routes` behind a token. It holds the port from the start."""

    def __init__(self, port: int, routes: APIRouter) -> None:
        self.socket = listen(LOOPBACK, port)
        self.port = self.socket.getsockname()[1]
        self.token = secrets.token_hex(24)
        """New at each start, since a page that is left open sends its cookie to whoever takes the port next."""
        self.cookie = f"maskwright-{self.port}"
        self.address = f"http://{LOOPBACK}:{self.port}/?token={self.token}"
        self._hosts = {f"{name}:{self.port}" for name in (LOOPBACK, "localhost")}
        self._second, self._requests = 0, 0
        self.http = http_server(
            self._app(routes),
            _MAX_CONNECTIONS,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )

    def serve_forever(self) -> None:
        self.http.run([self.socket])

    def _app(self, routes: APIRouter) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.include_router(routes)
        mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers do not run.
        app.mount("/", StaticFiles(packages=[(__package__, "page")], html=True))
        for kind in (ValidationError, MaskwrightError, ClientDisconnect, OSError, Exception):
            app.add_exception_handler(kind, _explain_error)
        add_guards(app, self._check, _MAX_BODY_BYTES, f"A request may have {_MAX_BODY_BYTES:,} bytes.")
        app.middleware("http")(self._add_headers)
        return app

    def _check(self, request: HTTPConnection) -> None:
        headers = request.headers
        host, origin = headers.get("host"), headers.get("origin")
        is_from_elsewhere = origin != f"http://{host}" and (origin is not None or request.scope.get("method") != "GET")
        is_embedded = headers.get("sec-fetch-site") in ("cross-site", "same-site") and request.scope["path"] != "/"
        if host not in self._hosts or is_from_elsewhere or is_embedded:
            raise Refused(HTTPStatus.FORBIDDEN, _OPEN_THE_ADDRESS)
        sent = (request.query_params.get("token", ""), request.cookies.get(self.cookie, ""))
        if not any(hmac.compare_digest(token.encode(), self.token.encode()) for token in sent):
            raise Refused(HTTPStatus.UNAUTHORIZED, _OPEN_THE_ADDRESS)
        second = int(time.monotonic())
        self._second, self._requests = second, self._requests + 1 if second == self._second else 1
        if self._requests > _MAX_REQUESTS_A_SECOND:
            raise Refused(HTTPStatus.TOO_MANY_REQUESTS, "There are too many requests. Try again in a second.")

    async def _add_headers(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        """Those that a route has not set itself, and the cookie for whoever was given the page."""
        response = await answer(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        if request.scope["path"] == "/" and response.status_code == HTTPStatus.OK:
            response.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
        return response


def _explain_error(_: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        return error_response(HTTPStatus.BAD_REQUEST, f"That is not possible: {explain(error)}.")
    if isinstance(error, MaskwrightError | ClientDisconnect):
        return error_response(HTTPStatus.BAD_REQUEST, str(error))
    if isinstance(error, OSError):
        return error_response(HTTPStatus.INSUFFICIENT_STORAGE, f"{error}. Check the free space and the permissions.")
    # Starlette sends this one from outside all middleware, and uvicorn prints the traceback.
    return error_response(HTTPStatus.INTERNAL_SERVER_ERROR, f"This is a fault in Maskwright: {error!r}", _HEADERS)

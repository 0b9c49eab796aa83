"""HTTP on loopback, for one page alone. Any other site that the browser has open is refused."""

import json
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from socketserver import TCPServer
from typing import IO, Any, NamedTuple
from urllib.parse import unquote_to_bytes

from pydantic import ValidationError

from maskwright.errors import MaskwrightError
from maskwright.schema.record import explain
from maskwright.support.console import say

LOOPBACK = "127.0.0.1"
_MOST_BODY_BYTES = 1 << 20
_MOST_CONNECTIONS = 64
_MOST_REQUESTS_A_SECOND = 1000
_IDLE_SECONDS = 60
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Reply(NamedTuple):
    content: bytes | IO[bytes]
    kind: str
    headers: Mapping[str, str] = {}
    status: HTTPStatus = HTTPStatus.OK

    @classmethod
    def json(cls, content: object, status: HTTPStatus = HTTPStatus.OK) -> "Reply":
        return cls(json.dumps(content).encode(), "application/json", status=status)


Route = Callable[[bytes], Reply]
"""From a request's JSON."""
"""It is given a POST's body or a GET's query, both of which are JSON."""


class _Refused(Exception):
    """With a status and a message."""


class Server(ThreadingHTTPServer):
    request_queue_size = _MOST_CONNECTIONS

    def __init__(self, port: int, routes: Mapping[str, Route]) -> None:
        """A route is named as in `GET /state`."""
        super().__init__((LOOPBACK, port), _Handler)
        self.routes = routes
        self.port = self.server_address[1]
        self.hosts = {f"{name}:{self.port}" for name in (LOOPBACK, "localhost")}
        self._connections = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        self._second, self._requests = 0, 0

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer would also ask a name server.

    def verify_request(self, *_: Any) -> bool:
        return self._connections.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(ConnectionError):
                super().finish_request(request, client_address)
        finally:
            self._connections.release()

    def is_overrun(self) -> bool:
        second = int(time.monotonic())
        self._second, self._requests = second, self._requests + 1 if second == self._second else 1
        return self._requests > _MOST_REQUESTS_A_SECOND


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = _IDLE_SECONDS
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._send(self._answer())

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self) -> Reply:
        try:
            return self._route()
        except _Refused as refusal:
            self.close_connection = True
            status, message = refusal.args
        except ValidationError as error:
            status, message = HTTPStatus.BAD_REQUEST, f"That is not possible: {explain(error)}."
        except MaskwrightError as error:
            status, message = HTTPStatus.BAD_REQUEST, str(error)
        except OSError as error:
            status, message = HTTPStatus.INSUFFICIENT_STORAGE, f"{error}. Check the free space and the permissions."
        except Exception as error:
            say(traceback.format_exc())
            status, message = HTTPStatus.INTERNAL_SERVER_ERROR, f"This is a fault in Maskwright: {error!r}"
        return Reply.json({"error": message}, status)

    def _route(self) -> Reply:
        host, origin = self.headers.get("Host"), self.headers.get("Origin")
        is_from_elsewhere = origin != f"http://{host}" and (origin is not None or self.command == "POST")
        path, _, query = self.path.partition("?")
        is_embedded = self.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and path != "/"
        if host not in self.server.hosts or is_from_elsewhere or is_embedded:
            raise _Refused(HTTPStatus.FORBIDDEN, f"Open the page at http://{LOOPBACK}:{self.server.port}/.")
        if self.server.is_overrun():
            raise _Refused(HTTPStatus.TOO_MANY_REQUESTS, "There are too many requests. Try again in a second.")
        route = self.server.routes.get(f"{self.command} {path}")
        if route is None:
            raise _Refused(HTTPStatus.NOT_FOUND, "There is no such page.")
        return route(self._body() if self.command == "POST" else unquote_to_bytes(query))

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or len(length) > len(str(_MOST_BODY_BYTES)) or int(length) > _MOST_BODY_BYTES:
            raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A request may have {_MOST_BODY_BYTES:,} bytes.")
        return self.rfile.read(int(length))

    def _send(self, reply: Reply) -> None:
        with BytesIO(reply.content) if isinstance(reply.content, bytes) else reply.content as stream:
            length = stream.seek(0, 2)
            stream.seek(0)
            self.send_response(reply.status)
            headers = {**_HEADERS, "Content-Type": reply.kind, "Content-Length": str(length), **reply.headers}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            shutil.copyfileobj(stream, self.wfile)
